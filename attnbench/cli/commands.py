"""The subcommands. Nothing heavy is imported until one of them runs."""

from collections.abc import Callable
from typing import Annotated

import typer

from attnbench.cli import mask
from attnbench.cli.check import check
from attnbench.cli.command import Command
from attnbench.cli.compare import compare
from attnbench.cli.kernels import kernels
from attnbench.cli.machine import machine
from attnbench.cli.report import report
from attnbench.cli.run import run
from attnbench.cli.sweep import sweep

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"attnbench {version('attnbench')}")
        raise typer.Exit


@app.callback()
def _attnbench(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """For this mask, on this machine: which attention kernel is right, and how fast is it?"""


_EXAMPLES: dict[Callable[..., None], tuple[str, str]] = {
    run: (
        "run masks/bigbird-1024.mtx --d 64 --d 128",
        "run causal:n=1024 --heads 8 --dtype fp32 --dtype int8 --kernel auto --kernel mine.py:attention",
    ),
    sweep: ("sweep smoke -o smoke.jsonl", "sweep --mask masks/ --d 32 --d 128 -o results.jsonl"),
    report: (
        "report results.jsonl -o report.html",
        "report results.jsonl --show speedup --where d=64 --best-tuning --name auto=Ours -o table.tex",
    ),
    compare: ("compare old/mine.py new/mine.py --mask causal:n=1024", "compare old.jsonl new.jsonl --threshold 20%"),
    check: ("check --kernel mine.py:attention", "check --kernel ./libmine.so --dtype fp32 --case 'causal*'"),
    kernels: ("kernels", "kernels --format json"),
    machine: ("machine --threads 1 --threads 8", "machine --format json > node.json"),
}
for _command, _examples in _EXAMPLES.items():
    app.command(epilog="\n".join(f"attnbench {example}" for example in _examples))(_command)
app.add_typer(mask.app, name="mask")
for _registered in (*app.registered_commands, *mask.app.registered_commands):
    _registered.cls = Command

"""The `attnbench` command. Nothing heavy is imported until a command runs."""

import os
import sys
from typing import Annotated

import typer

from attnbench.cli import check, compare, machine, mask, report
from attnbench.cli.kernels import kernels
from attnbench.cli.run import run
from attnbench.cli.sweep import sweep
from attnbench.errors import InputError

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


app.command()(run)
app.command()(kernels)
app.command()(sweep)
app.add_typer(mask.app, name="mask")
app.command()(check.check)
app.command()(report.report)
app.command()(compare.compare)
app.command()(machine.machine)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="attnbench")
    except (InputError, OSError) as error:
        from attnbench.results.exports import printable

        named = isinstance(error, OSError) and error.filename is not None
        message = f"{os.fsdecode(error.filename)}: {error.strerror}" if named else str(error)  # type: ignore[union-attr]
        print("attnbench:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
        sys.exit(2)

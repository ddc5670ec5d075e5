"""`attnbench check`."""

import shlex
from collections import Counter
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from attnbench.errors import InputError, naming

if TYPE_CHECKING:
    from attnbench.conformance import Outcome


def check(
    kernel: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="A name, mine.py:function, libmine.so or mine.cu.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="TYPE", help="fp64, fp32, fp16, bf16 or int8; all unless given.")
    ] = None,
    mode: Annotated[
        list[str] | None, typer.Option(metavar="PASS", help="forward or backward; both unless given.")
    ] = None,
    case: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A case or a glob; may repeat.")] = None,
    backend: Annotated[Literal["cpu", "gpu"] | None, typer.Option(help="For a name that both have; cpu.")] = None,
    kernel_arg: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A tuning value.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="One for each core unless given.")] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the masks and the inputs.")] = 0,
    timeout: Annotated[float, typer.Option(min=0.01, metavar="SECONDS", help="The longest one step may take.")] = 120,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases and stop.")] = False,
) -> None:
    """Run one kernel through the conformance suite."""
    from rich.console import Console
    from rich.progress import track

    from attnbench.bench.messages import WorkerError
    from attnbench.bench.runner import Runner
    from attnbench.conformance import ALL_CASES, Outcome
    from attnbench.cores import usable_cores
    from attnbench.problem.case import Case
    from attnbench.problem.dtypes import DTYPES
    from attnbench.problem.options import parse_option

    cases, dtypes = _chosen("--case", case, list(ALL_CASES)), _chosen("--dtype", dtype, list(DTYPES))
    if list_cases:
        print("\n".join(f"{name:24}{ALL_CASES[name].about}" for name in cases))
        return
    if kernel is None:
        raise InputError("--kernel is needed: a name, mine.py:function, libmine.so or mine.cu")
    with naming("--kernel-arg"):
        tuning = parse_option("kernel_arg", kernel_arg)
    threads, console = threads or usable_cores(), Console(stderr=True)
    shared = {"--kernel": kernel, "--backend": backend, "--threads": threads, "--seed": seed or None}
    repeat = [*shared.items(), *(("--kernel-arg", text) for text in kernel_arg or ())]
    statuses: Counter[str] = Counter()
    modes = _chosen("--mode", mode, ["forward", "backward"])
    passes: list[Any] = [
        (type_name, one) for one in modes for type_name in dtypes if (type_name, one) != ("int8", "backward")
    ]
    with Runner() as runner:
        for type_name, pass_name in passes:
            options = Case(
                dtype=type_name,
                mode=pass_name,
                backend=backend,
                threads=threads,
                seed=seed,
                kernel_arg=tuning,
                timeout=timeout,
            )
            title, outcomes = type_name if pass_name == "forward" else f"{type_name} backward", {}
            for name in track(cases, title, console=console, transient=True, disable=not console.is_terminal):
                try:
                    outcomes[name] = runner.check(options, kernel, name)
                except WorkerError as error:
                    outcomes[name] = Outcome("failed", f"{error.status}: {error.reason}")
            _print_type(title, outcomes, [*repeat, ("--dtype", type_name), ("--mode", pass_name)])
            statuses.update(outcome.status for outcome in outcomes.values())
    if not statuses["passed"] + statuses["failed"]:
        raise InputError(f"{kernel} could run none of the cases")
    raise typer.Exit(1 if statuses["failed"] else 0)


def _chosen(option: str, patterns: list[str] | None, names: list[str]) -> list[str]:
    from attnbench.problem.options import suggestion

    for pattern in patterns or ():
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"{option} {pattern} matches nothing; {suggestion(pattern, names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or "*")]


def _print_type(dtype: str, outcomes: dict[str, "Outcome"], options: list[tuple[str, Any]]) -> None:
    from attnbench.conformance import ALL_CASES
    from attnbench.results.exports import printable

    counts = Counter(outcome.status for outcome in outcomes.values())
    lines = [f"{dtype}: " + ", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "unsupported") if counts[s])]
    declined: dict[str, list[str]] = {}
    words = [str(word) for option in options if option[1] is not None for word in option]
    for name, outcome in outcomes.items():
        if outcome.status == "unsupported":
            declined.setdefault(outcome.reason, []).append(name)
        elif outcome.status == "failed":
            command = shlex.join(["attnbench", "check", *words, "--case", name])
            lines += [f"  FAILED {name}: {ALL_CASES[name].about}", f"    {outcome.reason}", f"    {command}"]
    for reason, names in declined.items():
        lines.append(f"  unsupported{'' if len(names) == len(outcomes) else ' ' + ', '.join(names)}: {reason}")
    print("\n".join(map(printable, lines)), flush=True)

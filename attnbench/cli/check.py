"""`attnbench check`."""

import shlex
import sys
from collections import Counter
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from attnbench.cli.case_options import refuse_commas
from attnbench.cli.display import terminal
from attnbench.errors import InputError, naming
from attnbench.printable import printable

if TYPE_CHECKING:
    from attnbench.conformance import Outcome

_NO_FEATURES = "it does not take these optional features"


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
    from rich.progress import track

    from attnbench.bench.messages import WorkerError
    from attnbench.bench.runner import Runner
    from attnbench.conformance import ALL_CASES, Outcome
    from attnbench.cores import usable_cores
    from attnbench.kernels.external.files import kernel_file
    from attnbench.problem.case import Case
    from attnbench.problem.dtypes import DTYPES
    from attnbench.problem.options import parse_option

    cases, dtypes = _chosen("--case", case, list(ALL_CASES)), _chosen("--dtype", dtype, list(DTYPES))
    if list_cases:
        print("\n".join(f"{name:24}{ALL_CASES[name].about}" for name in cases))
        return
    if kernel is None:
        raise InputError("--kernel is needed: a name, mine.py:function, libmine.so or mine.cu")
    if "," in kernel and not kernel_file(kernel):
        raise InputError(f"check takes one kernel: run it once for each of {kernel}")
    with naming("--kernel-arg"):
        tuning = parse_option("kernel_arg", kernel_arg)
    threads, console = threads or usable_cores(), terminal()
    shared = {"--kernel": kernel, "--backend": backend, "--threads": threads, "--seed": seed or None}
    repeat = [*shared.items(), *(("--kernel-arg", text) for text in kernel_arg or ())]
    found: dict[tuple[str, str], dict[str, Outcome]] = {}
    modes = _chosen("--mode", mode, ["forward", "backward"])
    passes: list[Any] = [
        (type_name, one) for one in modes for type_name in dtypes if (type_name, one) != ("int8", "backward")
    ]
    if not passes:
        raise InputError("--mode backward needs a float type: int8 has no backward pass")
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
            title, outcomes = _title(type_name, pass_name), found.setdefault((type_name, pass_name), {})
            for name in track(cases, title, console=console, transient=True, disable=not sys.stderr.isatty()):
                try:
                    outcomes[name] = runner.check(options, kernel, name)
                except WorkerError as error:
                    outcomes[name] = Outcome("failed", f"{error.status}: {error.reason}")
            if any(outcome.status != "unsupported" for outcome in outcomes.values()):
                _print_pass(title, outcomes, [*repeat, ("--dtype", type_name), ("--mode", pass_name)])
    _print_unsupported(found)
    statuses = {outcome.status for outcomes in found.values() for outcome in outcomes.values()}
    if statuses <= {"unsupported"}:
        raise InputError(f"{kernel} could run none of the cases")
    raise typer.Exit(1 if "failed" in statuses else 0)


def _chosen(option: str, patterns: list[str] | None, names: list[str]) -> list[str]:
    from attnbench.problem.options import suggestion

    for pattern in patterns or ():
        refuse_commas(option, pattern)
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"{option} {pattern} matches nothing; {suggestion(pattern, names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or "*")]


def _print_pass(title: str, outcomes: dict[str, "Outcome"], options: list[tuple[str, Any]]) -> None:
    from attnbench.conformance import ALL_CASES

    counts = Counter(outcome.status for outcome in outcomes.values())
    lines = [f"{title}: " + ", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "unsupported") if counts[s])]
    words = [str(word) for option in options if option[1] is not None for word in option]
    for name, outcome in outcomes.items():
        if outcome.status == "failed":
            command = shlex.join(["attnbench", "check", *words, "--case", name])
            lines += [f"  FAILED {name}: {ALL_CASES[name].about}", f"    {outcome.reason}", f"    {command}"]
    print("\n".join(map(printable, lines)), flush=True)


def _print_unsupported(passes: dict[tuple[str, str], dict[str, "Outcome"]]) -> None:
    """Once for all passes: a line for each reason, and one for all the optional features."""
    from attnbench.conformance.cases import FEATURE_CASES

    by_reason: dict[str, dict[str, None]] = {}
    for (dtype, mode), outcomes in passes.items():
        reasons = {name: outcome.reason for name, outcome in outcomes.items() if outcome.status == "unsupported"}
        if len(reasons) == len(outcomes):
            subjects = by_reason.setdefault(next(iter(reasons.values())), {})
            subjects[dtype if dtype in subjects else _title(dtype, mode)] = None
            continue
        for name, reason in reasons.items():
            by_reason.setdefault(_NO_FEATURES if name in FEATURE_CASES else reason, {})[name] = None
    for reason, subjects in by_reason.items():
        print(printable(f"unsupported {', '.join(subjects)}: {reason}"))


def _title(dtype: str, mode: str) -> str:
    return dtype if mode == "forward" else f"{dtype} {mode}"

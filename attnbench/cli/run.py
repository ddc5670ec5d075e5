"""`attnbench run`."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from attnbench.cli.case_options import with_case_options
from attnbench.errors import InputError
from attnbench.problem.case import Case
from attnbench.results.record import Result, exit_status

Format = Literal["table", "json", "csv", "markdown"]
_SUFFIXES: dict[str, Format] = {".json": "json", ".csv": "csv", ".md": "markdown", ".txt": "table"}


@with_case_options
def run(
    *,
    style: Annotated[Format | None, typer.Option("--format", help="How to print the results. [default: table]")] = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Add to a .jsonl file, or write .json, .csv, .md or .txt."),
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Call one kernel once, with no harness around it, for ncu or perf.")
    ] = False,
    **options: Any,
) -> None:
    """Check and time kernels on one mask."""
    from attnbench.cli.display import say
    from attnbench.problem.options import cases_of
    from attnbench.results.file import appending
    from attnbench.results.table import left_out_notes

    cases = cases_of(options)
    if profile:
        return _profile(cases)
    appends = output is not None and output.suffix.lower() == ".jsonl"
    with ExitStack() as stack:
        keep = stack.enter_context(appending(output)) if output and appends else lambda result: None
        if output and not appends:
            _check_output(output, style)
        results, left_out = _measure(cases, keep)
    if results:
        if output and not appends:
            output.write_text(_render(results, left_out, _SUFFIXES.get(output.suffix.lower(), style)), "utf-8")
        sys.stdout.write(_render(results, left_out, style))
    if not results or style in ("json", "csv"):
        failures = [f"{r['kernel']} {r['status']}: {r['reason']}" for r in results if r["status"] != "ok"]
        for note in (*failures, *dict.fromkeys(r["note"] for r in results if r["note"]), *left_out_notes(left_out)):
            say(note)
    if (status := exit_status(results)) == 2:
        refused = next((f"{r['kernel']}: {r['reason']}" for r in results if r["cause"] == "input"), None)
        raise InputError(refused or "no kernel could run" + "".join(f": {r['reason']}" for r in results[:1]))
    raise typer.Exit(status)


def _check_output(output: Path, style: Format | None) -> None:
    """Before the work, so that none is lost to a mistyped name."""
    if output.suffix.lower() not in _SUFFIXES and (style is None or output.exists()):
        raise InputError(f"-o {output}: the name should end in .jsonl, {', '.join(_SUFFIXES)}")
    output.parent.mkdir(parents=True, exist_ok=True)
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InputError(f"-o {output}: it cannot be written")


def _measure(cases: Sequence[Case], keep: Callable[[Result], None]) -> tuple[list[Result], list[Result]]:
    from attnbench.bench.messages import WorkerError
    from attnbench.bench.runner import Runner
    from attnbench.cli.display import showing_progress

    results: list[Result] = []
    left_out: list[Result] = []
    entries: list[list[Result]] = []
    with Runner() as runner, showing_progress():
        for case in reversed(cases):  # all are vetted before any runs, and the first is then the one in memory
            try:
                entries.insert(0, runner.entries(case))
            except WorkerError as error:
                raise InputError(f"{case.mask_label}: {error}") from None
            left_out[:0] = runner.left_out
        for case, listed in zip(cases, entries, strict=True):
            for result, _ in runner.results(case, listed):
                keep(result)
                results.append(result)
    return results, left_out


def _render(results: Sequence[Result], left_out: Sequence[Result], style: Format | None) -> str:
    from attnbench.results.exports import to_csv, to_json
    from attnbench.results.table import to_markdown, to_table

    if style in ("json", "csv"):
        return (to_json if style == "json" else to_csv)(results)
    if style == "markdown":
        return to_markdown(results, left_out)
    return to_table(results, left_out, shutil.get_terminal_size().columns)


def _profile(cases: Sequence[Case]) -> None:
    """In this process, where a profiler is looking."""
    from attnbench.cores import thread_environment

    case = cases[0]
    if len(cases) > 1 or len(case.kernel) != 1 or case.kernel == ("all",) or case.baseline:
        raise InputError("--profile runs one kernel in one type: name it with --kernel, such as --kernel auto")
    os.environ.update(thread_environment(case.thread_count))  # before NumPy loads

    from attnbench.bench.messages import WorkerError
    from attnbench.bench.runner import Runner
    from attnbench.cli.display import say

    runner = Runner(isolate=False)
    entry = runner.entries(case)[0]
    if entry["status"]:
        raise InputError(f"{entry['kernel']} cannot run: {entry['reason']}")
    try:
        detail = runner.profile(case, entry)
    except WorkerError as error:
        say(f"{entry['kernel']} crashed: {error}")
        raise typer.Exit(1) from None
    say(f"Ran {entry['kernel']} on the {entry['backend']}, unchecked and untimed" + f": {detail}" * bool(detail))

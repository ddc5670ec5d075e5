"""`attnbench run`."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal
from zipfile import BadZipFile, ZipFile

import typer

from attnbench.cli.case_options import axes_of, with_case_options
from attnbench.cli.display import say, showing_progress, text_width
from attnbench.errors import InputError
from attnbench.output_files import check_output, replacing
from attnbench.problem.case import Case
from attnbench.results.record import Result, exit_status

Format = Literal["table", "json", "csv", "markdown"]
_SUFFIXES: dict[str, Format] = {".json": "json", ".csv": "csv", ".md": "markdown", ".txt": "table"}


@with_case_options()
def run(
    masks: Annotated[
        list[str] | None,
        typer.Argument(metavar="MASK...", help="In place of --mask, or of --inputs for a file of q, k, v."),
    ] = None,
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
    """Check and time kernels on a mask.

    An option that is repeated makes a grid of cases. `attnbench mask patterns` lists the patterns.
    """
    from attnbench.results.file import appending

    for name in masks or ():
        option = "inputs" if name.lower().endswith(".npz") and _holds_inputs(name) else "mask"
        options[option] = [*(options[option] or ()), name]
    cases = _cases(options)
    if profile:
        return _profile(cases)
    appends = output is not None and output.suffix.lower() == ".jsonl"
    file_style = _vet_output(output, style) if output and not appends else None
    results: list[Result] = []
    left_out: list[Result] = []
    unsaved: InputError | None = None
    with appending(output) if output and appends else nullcontext(lambda result: None) as append:
        for result in _measure(cases, left_out):
            results.append(result)
            try:
                append(result)
            except InputError as error:  # a full disk: the results are still printed
                unsaved = error
    _print(results, left_out, style or "table")
    if unsaved:
        raise unsaved
    if output and file_style and results:
        with replacing(output) as file:
            file.write(_render(results, left_out, file_style, text_width(to_terminal=False)).encode())
    if (status := exit_status(results)) == 2:
        refused = next((f"{r['kernel']}: {r['reason']}" for r in results if r["cause"] == "input"), None)
        raise InputError(refused or "no kernel could run" + "".join(f": {r['reason']}" for r in results[:1]))
    raise typer.Exit(status)


def _holds_inputs(name: str) -> bool:
    with suppress(OSError, BadZipFile), ZipFile(name) as archive:
        return "q.npy" in archive.namelist()
    return False


def _cases(options: dict[str, Any]) -> list[Case]:
    """Those of one table are next to each other."""
    from attnbench.problem.options import cases_of

    tunings = axes_of(options).get("kernel_arg", [()])
    return [replace(case, kernel_arg=tuning) for case in cases_of(options | {"kernel_arg": None}) for tuning in tunings]


def _vet_output(output: Path, style: Format | None) -> Format:
    """Before the work, so that none is lost to a mistyped name. Returns the file's format."""
    from attnbench.results import exports, table

    if not (style := _SUFFIXES.get(output.suffix.lower(), style)):
        raise InputError(f"-o {output}: the name should end in .jsonl, {', '.join(_SUFFIXES)}")
    check_output(output, exports.SIGNATURES.get(style, table.SIGNATURE))
    return style


def _measure(cases: Sequence[Case], left_out: list[Result]) -> Iterator[Result]:
    """Adds to `left_out` the kernels that nobody named, and that do not suit a case."""
    from attnbench.bench.messages import WorkerError
    from attnbench.bench.runner import Runner

    entries: list[list[Result]] = []
    with Runner() as runner, showing_progress():
        for case in reversed(cases):  # all are vetted before any runs, and the first is then the one in memory
            try:
                entries.insert(0, runner.entries(case))
            except WorkerError as error:
                raise InputError(f"{case.mask_label}: {error}") from None
            left_out[:0] = runner.left_out
        for _, tunings in groupby(zip(cases, entries, strict=True), lambda pair: replace(pair[0], kernel_arg=())):
            done: dict[str, Result] = {}  # a kernel that takes none of the tuning values runs once
            for case, listed in tunings:
                for result, is_new in runner.results(case, listed, done):
                    if is_new:
                        done[result["key"]] = result
                        yield result


def _print(results: Sequence[Result], left_out: Sequence[Result], style: Format) -> None:
    """What a table would say in its notes goes to standard error, if there is no table."""
    from attnbench.results.outcomes import doubt_notes
    from attnbench.results.table import left_out_notes

    if results:
        print(_render(results, left_out, style, shutil.get_terminal_size().columns), end="", flush=True)
    if not results or style in ("json", "csv"):
        failures = [f"{r['kernel']} {r['status']}: {r['reason']}" for r in results if r["status"] != "ok"]
        remarks = dict.fromkeys(result["note"] for result in results if result["note"])
        for note in (*failures, *doubt_notes(results), *remarks, *left_out_notes(left_out)):
            say(note)


def _render(results: Sequence[Result], left_out: Sequence[Result], style: Format, width: int) -> str:
    from attnbench.results.exports import to_csv, to_json
    from attnbench.results.layout import as_markdown, as_text
    from attnbench.results.table import run_blocks

    if style in ("json", "csv"):
        return (to_json if style == "json" else to_csv)(results)
    blocks = run_blocks(results, left_out)
    return as_markdown(blocks) if style == "markdown" else as_text(blocks, width)


def _profile(cases: Sequence[Case]) -> None:
    """In this process, where a profiler is looking."""
    from attnbench.cores import thread_environment

    case = cases[0]
    if len(cases) > 1 or len(case.kernel) != 1 or case.kernel == ("all",) or case.baseline:
        raise InputError("--profile runs one kernel in one type: name it with --kernel, such as --kernel auto")
    os.environ.update(thread_environment(case.thread_count))  # before NumPy loads

    from attnbench.bench.messages import WorkerError
    from attnbench.bench.runner import Runner

    runner = Runner(isolate=False)
    entry = runner.entries(case)[0]
    if entry["status"]:
        raise InputError(f"{entry['kernel']} cannot run: {entry['reason']}")
    try:
        detail = runner.profile(case, entry)
    except WorkerError as error:
        say(f"{entry['kernel']} crashed: {error}")
        raise typer.Exit(1) from None
    say(f"Ran {entry['kernel']} on the {entry['backend']}, unchecked and untimed" + (f": {detail}" if detail else ""))

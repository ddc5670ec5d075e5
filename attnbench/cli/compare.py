"""`attnbench compare`."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from attnbench.cli.case_options import axes_of, with_case_options
from attnbench.cli.display import showing_progress, text_width
from attnbench.errors import InputError

if TYPE_CHECKING:
    from attnbench.reports.comparison import Comparison

_IN_TURNS, _OF_FILES = "Kernels in turns", "Files of results"
_MOST_ROUNDS = 20


@with_case_options(without=("kernel", "baseline", "repeats", "label"))
def compare(
    sides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="OLD NEW", help="Two kernels, with --mask or --config; or two files or folders of results."
        ),
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Time on a sweep's cases.", rich_help_panel=_IN_TURNS)
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=3, metavar="N", help="The most rounds for a case.", rich_help_panel=_IN_TURNS)
    ] = _MOST_ROUNDS,
    old: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="In place of OLD; may repeat.", rich_help_panel=_OF_FILES)
    ] = None,
    new: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="In place of NEW; may repeat.", rich_help_panel=_OF_FILES)
    ] = None,
    relative_to: Annotated[
        str | None,
        typer.Option(metavar="KERNEL", help="Compare times as multiples of this kernel's.", rich_help_panel=_OF_FILES),
    ] = None,
    *,
    threshold: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="The smallest change that counts: 5% in turns, 10% for files.")
    ] = None,
    fail_undecided: Annotated[
        bool, typer.Option("--fail-undecided", help="Fail also where two times get no verdict.")
    ] = False,
    style: Annotated[Literal["table", "markdown", "json"], typer.Option("--format", help="How to print.")] = "table",
    **options: Any,
) -> None:
    """Fail if the new kernel is slower than the old, or wrong."""
    from attnbench.reports.comparison import REGRESSIONS
    from attnbench.results.layout import as_markdown, as_text

    if sides and len(sides) == 2 and not (old or new):
        old, new = sides[:1], sides[1:]
    elif sides or not (old and new):
        raise InputError("give OLD and NEW: two kernels with --mask or --config, or two files or folders of results")
    if config is None and not any(options.values()):
        comparison = _of_files(old, new, _fraction(threshold or "10%"), relative_to)
    elif relative_to or len(old + new) > 2 or any(name.lower().endswith((".json", ".jsonl")) for name in old + new):
        raise InputError("--mask, --config and run's options time two kernels in turns; they do not go with results")
    else:
        comparison = _in_turns(old[0], new[0], config, options, _fraction(threshold or "5%"), rounds)
    if style == "json":
        print(json.dumps(comparison.as_rows(), indent=2))
    else:
        blocks = comparison.as_blocks()
        print(as_markdown(blocks) if style == "markdown" else as_text(blocks, text_width()), end="")
    undecided = [change for change in comparison.changes if change.undecided]
    if any(change.verdict in REGRESSIONS for change in comparison.changes) or (undecided and fail_undecided):
        raise typer.Exit(1)
    if undecided and not any(change.ratio for change in comparison.changes):
        raise InputError(f"no time was judged: {undecided[0].note}")


def _of_files(old: list[str], new: list[str], threshold: float, relative_to: str | None) -> "Comparison":
    from attnbench.kernels.external.files import kernel_file
    from attnbench.kernels.registry import is_built_in
    from attnbench.reports.comparison import compare_measurements
    from attnbench.reports.measurements import measurements_of, read_files

    if any(kernel_file(name) or (is_built_in(name) and not Path(name).exists()) for name in old + new):
        raise InputError("to time two kernels in turns, add --mask MASK or --config FILE")
    before, after = (measurements_of(read_files(map(Path, side))) for side in (old, new))
    return compare_measurements(before, after, threshold, relative_to)


def _in_turns(
    old: str, new: str, config: str | None, options: dict[str, Any], threshold: float, rounds: int
) -> "Comparison":
    from attnbench.bench.turns import time_in_turns
    from attnbench.reports.comparison import compare_turns, judge_rounds
    from attnbench.sweeps.config import load_cases

    if "all" in (old, new):
        raise InputError("compare takes one kernel a side, not all")
    cases = load_cases(config, axes_of(options | {"kernel": [old, new]}) | {"baseline": [None]})
    with showing_progress():
        matches = time_in_turns(cases, old, new, rounds, lambda one: judge_rounds(one.ratios, threshold) != "too noisy")
    news = [match.turns[1][-1] for match in matches]
    if all(turn["status"] == "skipped" for turn in news):
        raise InputError(f"{new} could run on no case: {news[0]['reason'] if news else 'every mask is empty'}")
    return compare_turns([(match.turns, match.ratios) for match in matches], threshold)


def _fraction(threshold: str) -> float:
    if not (found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", threshold)) or not (number := float(found[1])):
        raise InputError(f"--threshold should be a percentage above zero, such as 10%, not {threshold!r}")
    if number < 2 and not found[2]:
        other = number if number <= 1 else number - 1  # as a fraction, or as a ratio
        raise InputError(f"--threshold {number:g} is ambiguous: write {number:g}% or {100 * other:g}%")
    return number / 100

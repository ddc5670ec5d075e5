"""Summaries and comparisons as rows of plain text, for the terminal, Markdown and the web page alike."""

from collections import Counter
from typing import NamedTuple

from attnbench.reports.comparison import Change, Comparison
from attnbench.reports.measurements import Measurement
from attnbench.reports.summary import Summary
from attnbench.reports.verdict import ENOUGH
from attnbench.results.table import number


class Grid(NamedTuple):
    titles: list[str]
    rows: list[list[str]]
    numeric: range  # the columns to align right


def figure(value: float | None, suffix: str = "") -> str:
    return number(value) + suffix if value else "-"


def count(size: int, noun: str) -> str:
    return f"{size:,} {noun}{'s' * (size != 1)}"


def heading(summary: Summary) -> list[str]:
    statuses = Counter(one.status for one in summary.measurements)
    sizes = f"{count(len(summary.by_case), 'case')}, {count(len(summary.standings), 'kernel')}"
    lines = [f"{sizes}: {', '.join(f'{size:,} {status}' for status, size in statuses.most_common())}"]
    lines += dict.fromkeys(one.hardware for one in summary.measurements if one.hardware)
    if summary.common:
        lines.append(f"Every case: {summary.common}")
    if superseded := sum(one.superseded for one in summary.measurements):
        lines.append(f"Left out: {count(superseded, 'result')} of a kernel's earlier code")
    return lines


def times_table(summary: Summary) -> Grid:
    """A row for each case and a column for each kernel."""

    def cell(one: Measurement | None) -> str:
        if one is None or one.status == "skipped":
            return "-"
        return "*" * summary.won(one) + figure(one.median_ms) if one.status == "ok" else one.status

    kernels = [standing.kernel for standing in summary.standings if standing.passed or standing.failed]
    rows = [[case.name, *(cell(own.get(kernel)) for kernel in kernels)] for case, own in summary.by_case.items()]
    return Grid(["median ms, * fastest", *kernels], rows, range(1, len(kernels) + 1))


def standings_table(summary: Summary) -> Grid:
    rows = [
        [kernel, f"{passed:,}", f"{failed:,}", f"{wins:,}", figure(ms), figure(gflops), figure(speedup, "x")]
        for kernel, passed, failed, wins, ms, gflops, speedup in summary.standings
    ]
    return Grid(["kernel", "ok", "failed", "wins", "ms", "GFLOP/s", "speed-up"], rows, range(1, 7))


def notes(summary: Summary) -> list[str]:
    if not summary.timed:
        return []
    if not summary.shared_cases:
        return ["No case was passed by every kernel, so there are no means: choose kernels with --kernel."]
    shared, with_baseline = len(summary.shared_cases), len(summary.shared_cases & summary.baseline_ms.keys())
    return [
        f"Figures are geometric means over the {count(shared, 'case')} that every kernel passed.",
        f"Speed-up is over {summary.baseline}" + f", on {with_baseline:,} of them" * (with_baseline < shared) + ".",
    ]


def failures_table(summary: Summary) -> Grid:
    """Wrong or crashed kernels, and masks that could not be read."""
    failed = (one for one in summary.measurements if one.failed or not one.result["mask_hash"])
    rows = [[one.case.name, one.kernel, f"{one.status}: {one.reason}"] for one in failed]
    return Grid(["case", "kernel", "no result"], rows, range(0))


def changes_table(comparison: Comparison) -> Grid:
    def row(change: Change) -> list[str]:
        times = (figure(side.median_ms if side else None) for side in (change.old, change.new))
        verdict = f"{change.verdict} ({change.note})" if change.note else change.verdict
        shift = "-"
        if change.ratio:
            shift = f"{change.ratio.value - 1:+.0%}"
            verdict += f" ({change.ratio.low - 1:+.0%} to {change.ratio.high - 1:+.0%})" * (verdict != "same")
        return [change.subject.case.name, change.subject.kernel, *times, shift, verdict]

    return Grid(
        ["case", "kernel", "old ms", "new ms", "change", "verdict"], list(map(row, comparison.changes)), range(2, 5)
    )


def conclusion(comparison: Comparison, common: str) -> list[str]:
    counts = Counter(change.verdict for change in comparison.changes)
    basis = f", in times relative to {comparison.relative_to}" if comparison.relative_to else ""
    tally = ", ".join(f"{size:,} {verdict}" for verdict, size in counts.items())
    lines = [f"Every case: {common}"] * bool(common) + [f"{tally} (threshold {comparison.threshold * 100:g}%{basis})"]
    if comparison.across_machines:
        lines.append("Times from different machines get no verdict; --relative-to KERNEL compares ratios instead.")
    sides = (side for change in comparison.changes if change.ratio for side in (change.old, change.new) if side)
    if any(len(side.process_medians) < ENOUGH for side in sides):
        lines.append("One or two processes understate the noise: time both sides with --repeats 5.")
    if counts["too noisy"]:
        lines.append("For a verdict on noisy cases, time the two sides in turns, three or more runs each.")
    return lines

"""A summary as tables, for the terminal, Markdown, LaTeX and the web page alike."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from attnbench.errors import InputError
from attnbench.reports.measurements import Measurement, grouped
from attnbench.reports.summary import Summary, mean_of
from attnbench.results.formatting import cosine_loss, counted, format_error, format_number, format_ratio
from attnbench.results.layout import Block, Cell, Table
from attnbench.results.outcomes import mark_notes, outcome, tally, time_mark
from attnbench.results.table import LOSS_NOTE, left_out_notes, stages_table

# How a report starts, as text or as Markdown, and so what `-o` may replace.
SIGNATURE = rb"\A(- )?[\d,]+ cases?, [\d,]+ kernels?: "
ROWS_SIGNATURE = rb'\A(case,mask,kernel,|\[\n\{"case":)'  # and how `metric_rows` start, as CSV or JSON
_MOST_LISTED = 5
_LOSSES = itemgetter("error"), cosine_loss, itemgetter("relative_l1")


class Metric(NamedTuple):
    caption: str
    field: str  # its name in CSV and JSON
    value: Callable[[Summary, Measurement], float | None]
    text: Callable[[float | None], str] = format_number
    best: Callable[[list[float]], float] = min
    from_time: bool = True  # so noise and disturbance bear on it
    floor: float = 0  # what a smaller value counts as in a geometric mean, which cannot take a zero


def _format_calls(calls: float | None) -> str:
    return "-" if calls is None else "never" if calls == math.inf else f"{calls:,}"


METRICS = {
    "time": Metric("Median time in ms", "median_ms", lambda _, one: one.result["median_ms"]),
    "gflops": Metric("Useful GFLOP/s", "gflops", lambda _, one: one.result["gflops"], best=max),
    "speedup": Metric("Speed-up over {baseline}", "speedup", Summary.speedup, format_ratio, max),
    "memory": Metric(
        "Peak memory in MB, beyond Q, K, V and the output",
        "peak_mb",
        lambda _, one: one.peak_mb,
        from_time=False,
        floor=0.1,
    ),
    "setup": Metric("Set-up time in ms", "setup_ms", lambda _, one: one.setup_ms, from_time=False),
    "break-even": Metric(
        "Calls after which set-up has paid for itself, against {baseline}", "calls", Summary.break_even, _format_calls
    ),
    "loss": Metric(
        "Relative L1 loss against unrounded inputs",
        "relative_l1",
        lambda _, one: one.result["relative_l1"],
        format_error,
        from_time=False,
    ),
}


def report_blocks(summary: Summary, shown: Sequence[str], with_times: bool = True) -> list[Block]:
    """The tables that `--show` names, or else the usual ones."""
    whole = {"summary": _standings_table, "types": _types_table, "stages": _stages_table}
    tables = [whole[name](summary) if name in whole else _metric_table(summary, name) for name in shown]
    for name, table in zip(shown, tables, strict=True):
        if not table.rows:
            raise InputError(f"--show {name}: these results have nothing of the kind")
    if not shown:
        tables = [_metric_table(summary, "time", means=False)] if with_times else []
        tables.append(_standings_table(summary))
        if len({one.case.dtype for one in summary.timed}) > 1 or any(one.result["cosine"] for one in summary.timed):
            tables.append(_types_table(summary))
    return [_heading(summary), *tables, _failures_table(summary), _notes(summary)]


def _heading(summary: Summary) -> list[str]:
    kernels = {one.kernel for one in summary.measurements} - {""}
    outcomes = tally(outcome(one.result) for one in summary.measurements)
    lines = [f"{counted(len(summary.by_case), 'case')}, {counted(len(kernels), 'kernel')}: {outcomes}"]
    lines += dict.fromkeys(one.hardware for one in summary.measurements if one.hardware)
    if summary.labels.shared:
        lines.append(f"Every case: {summary.labels.shared}")
    if superseded := sum(one.superseded for one in summary.chosen):
        lines.append(f"Left out: {counted(superseded, 'result')} of a kernel's earlier code, target or BLAS")
    return lines + _equal_files(summary)


def _equal_files(summary: Summary) -> list[str]:
    equal = dict.fromkeys(
        tuple(sorted({str(result[name]) for one in own for result in one.results}))
        for own in grouped(summary.chosen, lambda one: one.case).values()
        for name in ("mask", "inputs")
    )
    lines = [f"Equal contents, so taken as one: {' = '.join(names)}" for names in equal if len(names) > 1]
    if more := lines[_MOST_LISTED:]:
        return [*lines[:_MOST_LISTED], f"The same goes for {counted(len(more), 'more group')}."]
    return lines


def _baseline_words(summary: Summary) -> str:
    pairs = dict.fromkeys((one.case.dtype, base.case.dtype) for one in summary.timed if (base := summary.baseline(one)))
    stand_ins = "; ".join(f"for {dtype}, its time in {other}" for dtype, other in pairs if dtype != other)
    return f"{summary.baseline_words} ({stand_ins})" if stand_ins else summary.baseline_words


def _metric_table(summary: Summary, name: str, means: bool = True) -> Table:
    """A row for each case and a column for each kernel, with another for its tuning where the best was chosen."""
    metric = METRICS[name]
    tuned = {one.kernel for one in summary.measurements if summary.best_tuning and one.result["kernel_arg"]}

    def row(label: str, values: dict[str, float | None], own: dict[str, Measurement]) -> list[str | Cell]:
        known = [value for value in values.values() if value is not None and value != math.inf]
        in_doubt = metric.from_time and any(one.disturbed for one in own.values())
        rivals = len(known) + sum(one.failed for one in own.values())
        best = metric.best(known) if known and rivals > 1 and not in_doubt else math.nan
        cells: list[str | Cell] = [label]
        for kernel in summary.kernels:
            one, value = own.get(kernel), values.get(kernel)
            mark = time_mark(one.result) if one and metric.from_time and (one.disturbed or value is not None) else ""
            cells.append(one.status if one and one.failed else Cell(metric.text(value), value == best, mark))
            if kernel in tuned:
                cells.append(one.result["kernel_arg"] or "" if one and one.status == "ok" else "")
        return cells

    def value(one: Measurement) -> float | None:
        return metric.value(summary, one) if one.status == "ok" else None

    def floored(one: Measurement) -> float | None:
        return None if (known := value(one)) is None else max(known, metric.floor)

    values = {case: {kernel: value(one) for kernel, one in own.items()} for case, own in summary.by_case.items()}
    rows = [row(summary.labels[case], values[case], own) for case, own in summary.by_case.items() if any(own)]
    if means and name != "break-even":
        for contest in summary.contests:
            if len(contest.shared_cases) > 1:
                label = " ".join(filter(None, (contest.name, f"geometric mean of {len(contest.shared_cases):,}")))
                rows.append(row(label, {k: contest.mean(own, floored) for k, own in contest.by_kernel.items()}, {}))
    if all(value is None for own in values.values() for value in own.values()):
        rows = []
    titles = ["case"]
    for kernel in summary.kernels:
        titles += [kernel, "its best tuning"] if kernel in tuned else [kernel]
    return Table(titles, rows, range(1, len(titles)), f"{metric.caption.format(baseline=_baseline_words(summary))}.")


def metric_rows(summary: Summary, shown: Sequence[str]) -> list[dict[str, Any]]:
    """For CSV and JSON: a row for each case and kernel, with plain numbers."""
    if refused := {"summary", "types"} & set(shown):
        raise InputError(f"--show {refused.pop()} is for people to read: use --format table, markdown or latex")
    stages = list(dict.fromkeys(stage for one in summary.measurements for stage in one.result["stages_ms"] or ()))

    def row(one: Measurement) -> dict[str, Any]:
        cells = {"case": summary.labels[one.case], "mask": one.result["mask"], "kernel": one.kernel}
        cells |= {name: one.result[name] for name in ("kernel_arg", "dtype", "status", "noisy", "disturbed")}
        for name in shown:
            if name == "stages":
                cells |= {f"{stage}_ms": (one.result["stages_ms"] or {}).get(stage) for stage in stages}
            else:
                value = METRICS[name].value(summary, one) if one.status == "ok" else None
                cells[METRICS[name].field] = "never" if value == math.inf else value
        return cells

    return list(map(row, summary.measurements))


def _stages_table(summary: Summary) -> Table:
    named = (([summary.labels[one.case], one.kernel], one.result) for one in summary.timed)
    return stages_table(["case", "kernel"], named, "Time in each stage, in ms.")


def _standings_table(summary: Summary) -> Table:
    counts: dict[str, Callable[[Measurement], bool]] = {
        "ok": lambda one: one.status == "ok",
        "failed": lambda one: one.failed,
        "noisy": lambda one: one.noisy,
        "disturbed": lambda one: one.disturbed,
        "wins": summary.winners.__contains__,
    }
    for title in ("noisy", "disturbed"):
        if not any(map(counts[title], summary.measurements)):
            del counts[title]
    names = ["kernel", "type"] if len(summary.contests) > 1 else ["kernel"]
    rows: list[list[str | Cell]] = []
    for contest in summary.contests:
        for rank, (kernel, own) in enumerate(contest.by_kernel.items()):
            ms = contest.mean(own, lambda one: one.ms)
            rows.append(
                [
                    *(kernel, contest.name)[: len(names)],
                    *(f"{sum(map(test, own)):,}" for test in counts.values()),
                    Cell(format_number(ms), best=bool(ms) and rank == 0 and len(contest.by_kernel) > 1),
                    format_number(contest.mean(own, lambda one: one.result["gflops"])),
                    format_ratio(contest.mean(own, summary.speedup)),
                ]
            )
    titles = [*names, *counts, "ms", "GFLOP/s", "speed-up"]
    return Table(titles, rows, range(len(names), len(titles)), _standings_caption(summary))


def _standings_caption(summary: Summary) -> str:
    shared = [one for contest in summary.contests for one in summary.timed if one.case in contest.shared_cases]
    if not shared:
        return "No case has an undisturbed time from every kernel, so there are no means. --kernel chooses fewer."
    sizes = {contest.name: len(contest.shared_cases) for contest in summary.contests}
    listed = ", ".join(f"{size:,} in {name}" for name, size in sizes.items())
    cases = counted(sizes[""], "case") if "" in sizes else f"cases ({listed})"
    caption = f"Geometric means over the {cases} that every kernel passed. Speed-up is over {_baseline_words(summary)}"
    if without := {one.case for one in shared if not summary.baseline(one)}:
        caption += f", which has no time for {len(without):,} of them"
    return f"{caption}."


def _types_table(summary: Summary) -> Table:
    """Each kernel's types side by side, over the problems that it passed in all of them."""
    first_type = summary.timed[0].case.dtype if summary.timed else ""
    modes = {one.result["mode"] for one in summary.timed}
    rows: list[list[str | Cell]] = []
    ranked = sorted(summary.timed, key=lambda one: summary.kernels.index(one.kernel))
    for (kernel, mode), own in grouped(ranked, lambda one: (one.kernel, one.result["mode"])).items():
        types = {one.case.dtype for one in own}
        problems = grouped(own, lambda one: one.case._replace(dtype="")).values()
        by_type = grouped((one for same in problems if len(same) == len(types) for one in same), lambda o: o.case.dtype)
        times = {dtype: mean_of(same, lambda one: one.ms) or 0 for dtype, same in by_type.items()}
        for dtype, same in by_type.items():
            losses = ([loss(one.result) for one in same] for loss in _LOSSES)
            rows.append(
                [
                    kernel,
                    f"{mode} {dtype}" if len(modes) > 1 else dtype,
                    f"{len(same):,}",
                    Cell(format_number(times[dtype]), best=len(times) > 1 and times[dtype] == min(times.values())),
                    format_number(mean_of(same, lambda one: one.result["gflops"])),
                    format_ratio(times[first_type] / times[dtype] if first_type in times else None),
                    *(format_error(max((x for x in values if x is not None), default=None)) for values in losses),
                ]
            )
    titles = ["kernel", "type", "cases", "ms", "GFLOP/s", f"vs {first_type}", "error", "1-cos", "L1"]
    caption = f"Types side by side: geometric means of speed, and the worst error and loss. {LOSS_NOTE}"
    return Table(titles, rows, range(2, len(titles)), caption)


def _failures_table(summary: Summary) -> Table:
    """Wrong or crashed kernels, in any tuning, and masks that could not be read."""
    failed = (one for one in summary.chosen if one.failed or not one.result["mask_hash"])
    rows = dict.fromkeys((summary.labels[x.case], x.kernel, f"{x.status}: {x.result['reason']}") for x in failed)
    return Table(["case", "kernel", "no result"], list(rows), range(0), "Failures.")


def _notes(summary: Summary) -> list[str]:
    lines = mark_notes(one.result for one in summary.measurements)
    if len({(one.case, one.ms) for one in summary.winners}) > len({one.case for one in summary.winners}):
        lines.append("auto and the kernel that it chose win together.")
    never_ran = [one for one in summary.measurements if one.kernel and one.kernel not in summary.kernels]
    lines += left_out_notes([one.result | {"kernel": one.kernel} for one in never_ran])[:_MOST_LISTED]
    remarks = dict.fromkeys(one.result["note"] for one in summary.measurements if one.result["note"])
    return lines + list(remarks)[:_MOST_LISTED]

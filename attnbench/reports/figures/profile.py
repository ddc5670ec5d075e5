"""The performance profile of Dolan and Moré: how often each kernel comes near the fastest."""

import numpy as np

from attnbench.reports.figures import drawing
from attnbench.reports.figures.canvas import Canvas, Plot, noise_remark
from attnbench.reports.measurements import grouped

_FEWEST_CASES = 8
_MARKERS_A_LINE = 4
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)))


def performance_profile(canvas: Canvas) -> Plot | None:
    in_doubt = {one.case for one in canvas.summary.measurements if one.disturbed}
    panels = {
        title: own
        for title, own in canvas.panels(one for one in canvas.timed if one.case not in in_doubt).items()
        if len({one.case for one in own}) >= _FEWEST_CASES and len(canvas.ranked(own)) > 1
    }
    if not panels:
        return None
    sheet = canvas.sheet(panels, 1 if canvas.columns == 1 else 3, 1.8)
    cases = grouped(sheet.measurements, lambda one: one.case)
    fastest = {case: min(one.ms for one in own) for case, own in cases.items()}
    worst = max(1.1, *(one.ms / fastest[one.case] for one in sheet.measurements))
    kernels = canvas.ranked(sheet.measurements)
    keys = canvas.kernel_keys(kernels)
    for axes, own in sheet.panels:
        case_count = len({one.case for one in own})
        for kernel, same in grouped(own, lambda one: one.kernel).items():
            factors, rank = np.sort([one.ms / fastest[one.case] for one in same]), kernels.index(kernel)
            # Each kernel has its markers at places of its own, so lines that run together can be told apart.
            marked = worst ** ((np.arange(_MARKERS_A_LINE) + (rank + 0.5) / len(kernels)) / _MARKERS_A_LINE)
            places = np.unique([1, *factors, *marked, 2 * worst])
            shares = 100 * np.searchsorted(factors, places, side="right") / case_count
            style = canvas.look(kernel)
            style.update(linestyle=_DASHES[rank % len(_DASHES)], linewidth=1.1)
            marks = np.searchsorted(places, marked).tolist()
            (keys[canvas.kernel_names[kernel]],) = axes.step(places, shares, where="post", markevery=marks, **style)
    first = sheet.first
    drawing.log_axis(first.xaxis, [1.0, worst], 0.8 * canvas.inches / sheet.across, drawing.ratio_text)
    first.set(xlim=(1, None), ylim=(-3, 103), yticks=range(0, 101, 25))
    remarks = f"{len(cases):,} cases", noise_remark(sheet.measurements)
    sheet.annotate("time relative to the fastest kernel", "share of cases (%)", keys, *remarks)
    caption = (
        "Performance profile: the share of cases on which a kernel is within a factor of the fastest. "
        "A kernel that failed or skipped cases never reaches 100%."
    )
    return Plot("profile", caption, sheet.figure)

"""Where the time goes, for kernels that mark their stages."""

import numpy as np
from matplotlib.artist import Artist

from attnbench.reports.figures import drawing
from attnbench.reports.figures.canvas import Canvas, Plot, noise_remark
from attnbench.reports.measurements import Measurement, grouped
from attnbench.results.formatting import format_number

_MOST_ROWS = 30  # down the whole figure; beyond that, a row is a kernel's mean
_COLOURS = ("#1f4e8c", "#f0a43a", "#6fb7a4", "#b9558f", "#c9ccd3", "#7a52c7", "#a6761d", "#4db3e6")  # apart in grey too


def stacked_stages(canvas: Canvas) -> Plot | None:
    if not (staged := [one for one in canvas.timed if sum((one.result["stages_ms"] or {}).values()) > 0]):
        return None
    panels, most_across = canvas.panels(staged), 1 if canvas.columns == 1 else 3
    down = canvas.grid(panels, most_across)[0]
    by_case = len({(canvas.labels[one.case], one.kernel) for one in staged}) * down <= _MOST_ROWS
    several_kernels = len(canvas.ranked(staged)) > 1

    def row_of(one: Measurement) -> str:
        kernel = canvas.kernel_names[one.kernel]
        if not by_case:
            return kernel
        return f"{canvas.labels[one.case]}, {kernel}" if several_kernels else canvas.labels[one.case]

    rows = list(dict.fromkeys(map(row_of, staged)))
    names = [drawing.fitted(row, 0.45 * canvas.inches) for row in rows]
    lines = max(name.count("\n") + 1 for name in names)
    sheet = canvas.sheet(panels, most_across, 0.3 + (0.05 + 0.12 * lines) * len(rows))
    stages = list(dict.fromkeys(stage for one in staged for stage in one.result["stages_ms"]))
    keys: dict[str, Artist] = {}
    for axes, own in sheet.panels:
        for row, same in grouped(own, row_of).items():
            times = np.array([[one.result["stages_ms"].get(stage, 0) for stage in stages] for one in same])
            shares, y = 100 * (times / times.sum(1, keepdims=True)).mean(0), rows.index(row)
            colours = [_COLOURS[index % len(_COLOURS)] for index in range(len(stages))]
            bars = axes.barh(y, shares, 0.72, shares.cumsum() - shares, color=colours, edgecolor="white", lw=0.4)
            keys |= dict(zip(stages, bars, strict=True))
            end = f"{format_number(times.sum())} ms" if len(same) == 1 else f"{len(same):,} cases"
            drawing.label_at(axes, end, 100, y)
        drawing.name_rows(axes, names, range(len(rows)))
        axes.set(xlim=(0, 100), ylim=(len(rows) - 0.4, -0.6), xticks=range(0, 101, 25 if sheet.across < 3 else 50))
    whose = "" if several_kernels or not by_case else f"{canvas.kernel_names[staged[0].kernel]}: "
    sheet.annotate(f"{whose}share of a call (%)", "", keys, noise_remark(staged))
    caption = "Each stage's share of a call, from calls apart from the timed ones."
    return Plot("stages", caption if by_case else f"{caption} A bar is the mean over a kernel's cases.", sheet.figure)

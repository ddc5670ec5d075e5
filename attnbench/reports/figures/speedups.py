"""Speed-up over the baseline: a row for each case, or with many cases a box for each kernel."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from numpy.typing import NDArray

from attnbench.reports.figures import drawing
from attnbench.reports.figures.canvas import Canvas, Panels, Plot, noise_remark
from attnbench.reports.figures.drawing import FAINT, INK, MARKER_POINTS, TINT, ratio_text
from attnbench.reports.measurements import Measurement, grouped
from attnbench.reports.summary import mean_of
from attnbench.reports.verdict import Estimate
from attnbench.results.formatting import format_number

_MOST_ROWS = 44  # down the whole figure
_MOST_BARS, _MOST_KERNELS_AS_BARS = 60, 3
_WIDEST_LINEAR_RANGE = 25
_MEAN = "geometric mean"
_NOISY_HATCH = "/////"
_LINE_POINTS = 8.5  # the height of a line of text, and of a bar


class _Point(NamedTuple):
    row: str
    kernel: str
    speedup: Estimate
    noisy: bool


def speedups(canvas: Canvas) -> Plot | None:
    summary = canvas.summary
    ratios = {one: ratio for one in canvas.timed if (ratio := summary.speedup(one))}
    not_only_baseline = {one.kernel for one, ratio in ratios.items() if ratio != 1}
    if not (shown := [one for one in ratios if one.kernel in not_only_baseline]):
        return None
    panels, label = canvas.panels(shown), f"speed-up over {summary.baseline_words}"
    rows = list(dict.fromkeys(canvas.labels[one.case] for one in shown))
    for title, own in list(panels.items()):
        others = {base.case.dtype for one in own if (base := summary.baseline(one))} - {own[0].case.dtype}
        panels[f"{title} (over {', '.join(sorted(others))})".strip() if others else title] = panels.pop(title)
    most_across = 4 if canvas.columns == 2 else 2 if len(panels) > 3 else 1
    if len(rows) * canvas.grid(panels, most_across)[0] > _MOST_ROWS:
        return _boxes(canvas, panels, ratios, label, most_across)
    return _rows(canvas, panels, rows, label, most_across)


def _points(canvas: Canvas, own: list[Measurement]) -> list[_Point]:
    """With each kernel's mean over the cases that they all have."""
    summary, points = canvas.summary, []
    by_kernel = grouped(sorted(own, key=lambda one: canvas.kernels.index(one.kernel)), lambda one: one.kernel)
    shared = {case for case, same in grouped(own, lambda one: one.case).items() if len(same) == len(by_kernel)}
    for kernel, same in by_kernel.items():
        for one in same:
            baseline, ratio = summary.baseline(one), summary.speedup(one)
            assert baseline
            assert ratio
            _, low, high = Estimate(1, 1, 1) if baseline.result is one.result else baseline.time.over(one.time)
            speedup = Estimate(ratio, min(low, ratio), max(high, ratio))
            points.append(_Point(canvas.labels[one.case], kernel, speedup, one.noisy or baseline.noisy))
        if len(shared) > 1 and (mean := mean_of((one for one in same if one.case in shared), summary.speedup)):
            points.append(_Point(_MEAN, kernel, Estimate(mean, mean, mean), noisy=False))
    return points


def _rows(canvas: Canvas, panels: Panels, rows: list[str], label: str, most_across: int) -> Plot:
    """Bars for a few kernels, and beyond that markers on a logarithmic axis."""
    sheet = canvas.sheet(panels, most_across, 0.6 + 0.25 * len(rows))
    points = {axes: _points(canvas, own) for axes, own in sheet.panels}
    everything, kernels = [point for own in points.values() for point in own], canvas.ranked(sheet.measurements)
    rows = list(dict.fromkeys([*rows, *(point.row for point in everything)]))  # the mean comes last
    names = [drawing.fitted(row, 0.4 * canvas.inches) for row in rows]
    drawing.name_rows(sheet.first, names, range(len(rows)))
    panel_inches = (canvas.inches - drawing.text_inches(names) - 0.2) / sheet.across
    ends = [1.0, *(end for point in everything for end in point.speedup)]
    few = len(kernels) <= _MOST_KERNELS_AS_BARS and len(everything) <= _MOST_BARS
    as_bars = few and max(ends) < _WIDEST_LINEAR_RANGE * min(ends) and panel_inches > 1
    keys: dict[str, Artist]
    if as_bars:
        sheet.first.set_xlim(0, max(ends) / max(0.5, 1 - 0.42 / panel_inches))  # with room for the last number
        sheet.first.xaxis.set_major_formatter(lambda value, _: ratio_text(value))
        sheet.first.locator_params("x", nbins=math.ceil(1.5 * panel_inches), steps=[1, 2, 5, 10])
        keys = {canvas.kernel_names[kernel]: Patch(color=canvas.look(kernel)["color"]) for kernel in kernels}
    else:
        drawing.log_axis(sheet.first.xaxis, ends, panel_inches, ratio_text)
        keys = canvas.kernel_keys(kernels)
    if noisy := sum(point.noisy for point in everything):
        key = Patch(facecolor=FAINT, edgecolor="white", hatch=_NOISY_HATCH) if as_bars else drawing.hollow_marker()
        keys["noisy"] = key
    sheet.annotate(label, "", keys, f"{noisy:,} of {len(sheet.measurements):,} ratios noisy" if noisy else "")

    # From here on y is in points. A row is as tall as its name, or as its bars or markers.
    heights = {row: _LINE_POINTS * (name.count("\n") + 1.3) for row, name in zip(rows, names, strict=True)}
    placed = []
    for axes, own in points.items():
        for row, same in grouped(own, lambda point: point.row).items():
            offsets = _bar_offsets(same, kernels) if as_bars else _marker_offsets(axes, same)
            heights[row] = max(heights[row], 2 * abs(offsets).max() + 4 + (_LINE_POINTS if as_bars else MARKER_POINTS))
            placed += [(axes, point, offset) for point, offset in zip(same, offsets, strict=True)]
    edges = np.cumsum([0, *heights.values()])
    middles = (edges[1:] + edges[:-1]) / 2
    sheet.set_panel_height(edges[-1] / 72)
    for axes in points:
        drawing.name_rows(axes, names, middles)
        axes.set_ylim(edges[-1], 0)
        axes.axvline(1, color=INK, linewidth=0.7, linestyle="--", zorder=1.8)
        for top, bottom in zip(edges[1::2], edges[2::2], strict=False) if not as_bars else ():
            axes.axhspan(top, bottom, color=TINT, linewidth=0, zorder=0)
        for name in axes.get_yticklabels()[-1:] if rows[-1] == _MEAN else ():
            name.set_fontweight("bold")
    for axes, point, offset in placed:
        (_draw_bar if as_bars else _draw_marker)(canvas, axes, point, middles[rows.index(point.row)] + offset)
    return Plot("speedup", f"S{label[1:]}, case by case. A line spans the spread of both times.", sheet.figure)


def _bar_offsets(points: list[_Point], kernels: list[str]) -> NDArray[np.float64]:
    return _LINE_POINTS * (np.array([kernels.index(point.kernel) for point in points]) - (len(kernels) - 1) / 2)


def _marker_offsets(axes: Axes, points: list[_Point]) -> NDArray[np.float64]:
    places = drawing.in_points(axes, [(point.speedup.value, 0) for point in points])
    moves = drawing.moves_apart(places, (0, 1))
    return moves - (moves.max() + moves.min()) / 2


def _draw_bar(canvas: Canvas, axes: Axes, point: _Point, y: float) -> None:
    (value, low, high), hatch = point.speedup, _NOISY_HATCH if point.noisy else None
    axes.barh(y, value, _LINE_POINTS - 0.5, color=canvas.look(point.kernel)["color"], ec="white", lw=0, hatch=hatch)
    axes.hlines(y, low, high, color=INK, linewidth=0.7)
    drawing.label_at(axes, format_number(value) + drawing.TIMES, high, y)


def _draw_marker(canvas: Canvas, axes: Axes, point: _Point, y: float) -> None:
    (value, low, high), style = point.speedup, canvas.look(point.kernel, point.noisy)
    axes.hlines(y, low, high, color=style["color"], linewidth=0.7, zorder=1.9)
    axes.plot(value, y, **style)


def _boxes(canvas: Canvas, panels: Panels, ratios: dict[Measurement, float], label: str, most_across: int) -> Plot:
    kernels = canvas.ranked(one for own in panels.values() for one in own)
    sheet = canvas.sheet(panels, most_across, 0.3 + 0.19 * len(kernels))
    names, ends = [drawing.fitted(canvas.kernel_names[kernel], 0.45 * canvas.inches) for kernel in kernels], [1.0]
    for axes, own in sheet.panels:
        for kernel, same in grouped(own, lambda one: one.kernel).items():
            low, first, middle, third, high = np.quantile([ratios[one] for one in same], [0.05, 0.25, 0.5, 0.75, 0.95])
            y, colour = kernels.index(kernel), canvas.look(kernel)["color"]
            axes.errorbar(middle, y, xerr=[[middle - low], [high - middle]], color=colour, lw=0.8, capsize=2)
            axes.barh(y, third - first, 0.6, first, color=colour, zorder=2.5)
            axes.vlines(middle, y - 0.38, y + 0.38, color=INK, linewidth=1.1, zorder=3)
            ends += [low, high]
        axes.axvline(1, color=INK, linewidth=0.7, linestyle="--")
        drawing.name_rows(axes, names, range(len(kernels)))
        axes.set_ylim(len(kernels) - 0.4, -0.6)
    drawing.log_axis(
        sheet.first.xaxis, ends, (canvas.inches - drawing.text_inches(names) - 0.2) / sheet.across, ratio_text
    )
    cases = f"{len({one.case for one in sheet.measurements}):,} cases"
    sheet.annotate(label, "", {}, cases, noise_remark(sheet.measurements))
    caption = f"S{label[1:]}. A box holds the median and the middle half of the cases, and its whiskers 90% of them."
    return Plot("speedup", caption, sheet.figure)

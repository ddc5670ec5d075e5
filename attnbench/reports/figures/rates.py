"""GFLOP/s against sparsity, length and head size, and under the roofline."""

from typing import NamedTuple

import numpy as np

from attnbench.measure.peaks import Peaks
from attnbench.reports.figures import drawing
from attnbench.reports.figures.canvas import PANEL_OPTIONS, Canvas, Panels, Plot, Sheet, noise_remark
from attnbench.reports.figures.series import HEAD_SIZE, LENGTH, SPARSITY, Place, Quantity, Series, series_of
from attnbench.reports.labels import Labels, shortened
from attnbench.reports.measurements import Measurement, grouped
from attnbench.reports.verdict import Estimate
from attnbench.results.speedup import CaseKey

QUANTITIES = SPARSITY, LENGTH, HEAD_SIZE
_MOST_SERIES_PANELS = 12
# A panel with more cases, in all or for each x, shows groups of them.
_MOST_CASES, _MOST_CASES_AT_ONE_X, _GROUPS = 24, 2, 10
_LINE_GAP_POINTS = 1.5
_SAME_X = 0.02  # values this near count as one


class _Point(NamedTuple):
    kernel: str
    x: float
    gflops: Estimate
    noisy: bool = False
    series: Series | None = None


def speed_against(canvas: Canvas, quantity: Quantity) -> Plot | None:
    series = series_of(canvas.timed, quantity)
    options = [name for name in PANEL_OPTIONS if name != quantity.name]
    panels = canvas.panels(canvas.timed, options)
    if all(one.case in series for one in canvas.timed):  # then a panel for each series says which line is which
        masks = shortened({own.mask for own in series.values()}, canvas.label_width)
        others = Labels(canvas.timed, without=PANEL_OPTIONS).options

        def name(one: Measurement) -> str:
            own = " ".join(word for word in others[one.case].split() if word in series[one.case].rest)
            return f"{masks[series[one.case].mask]} {own}".strip()

        if len(split := canvas.panels(canvas.timed, options, name)) <= _MOST_SERIES_PANELS:
            panels = split
    if not (panels := {title: own for title, own in panels.items() if _varies(own, quantity.of)}):
        return None
    sheet = _sheet(canvas, panels)
    points = [_points(own, quantity.of, series) for _, own in sheet.panels]
    places, first = [point.x for own in points for point in own], sheet.first
    if quantity is SPARSITY:
        drawing.log_axis(first.xaxis, places, _inches(canvas, sheet), _sparsity_text)
        first.invert_xaxis()
    else:
        drawing.log_axis(first.xaxis, places, _inches(canvas, sheet))
    caption = f"Useful GFLOP/s against {quantity.label}."
    if any(point.series for own in points for point in own):
        caption += " A line joins cases that differ in nothing else."
    return Plot(quantity.name, caption + _draw(canvas, sheet, points, quantity.label, []), sheet.figure)


def roofline(canvas: Canvas, known: list[Peaks]) -> Plot:
    def intensity(one: Measurement) -> float:
        return one.result["gflops"] / one.result["gbps"]

    sheet = _sheet(canvas, canvas.panels(canvas.timed, also=lambda one: one.result["device"] or ""))
    points = [_points(own, intensity, {}) for _, own in sheet.panels]
    places, heights = [point.x for own in points for point in own], []
    caption = "Useful work against the least traffic. A problem that fits in cache can pass the memory roof."
    roofs = [next((peaks for peaks in known if peaks.suits(own[0].result)), None) for _, own in sheet.panels]
    for (axes, own), peaks in zip(sheet.panels, roofs, strict=True):
        if peaks:
            gflops = peaks.gflops.get(own[0].case.dtype)
            ridge = gflops / peaks.gbps if gflops else max(places)
            line = np.array([1e-6, ridge, 1e9 if gflops else 2 * ridge])
            words = f"{peaks.gbps:,.0f} GB/s" + (f", {gflops:,.0f} GFLOP/s" if gflops else "")
            axes.plot(line, np.minimum(line * peaks.gbps, gflops or np.inf), color=drawing.INK, linewidth=1)
            axes.annotate(words, (1, 1), xycoords="axes fraction", ha="right", va="top", size=7)
            places += [ridge / 1.5, ridge * 1.5]
            heights.append(2 * ridge * peaks.gbps)  # room for the words
    if not all(roofs):
        caption += " A missing roof needs `attnbench machine --threads N` on that machine."
    drawing.log_axis(sheet.first.xaxis, places, _inches(canvas, sheet))
    caption += _draw(canvas, sheet, points, "arithmetic intensity (flop/byte)", heights)
    return Plot("roofline", caption, sheet.figure)


def _sparsity_text(density: float) -> str:
    return f"{100 - 100 * density:.8g}%" if density <= 1 else ""


def _varies(own: list[Measurement], place: Place) -> bool:
    return max(map(place, own)) > 1.01 * min(map(place, own))


def _sheet(canvas: Canvas, panels: Panels) -> Sheet:
    most_across = (1 if len(panels) <= 3 else 2) if canvas.columns == 1 else 4
    return canvas.sheet(panels, most_across, 2.3 if len(panels) <= most_across else 1.7)


def _inches(canvas: Canvas, sheet: Sheet) -> float:
    return (canvas.inches - 0.6) / sheet.across - 0.1


def _points(own: list[Measurement], place: Place, series: dict[CaseKey, Series]) -> list[_Point]:
    """Each measurement with the spread of its time, or groups of many with their quartiles."""
    cases, places = len({one.case for one in own}), np.unique([place(one) for one in own])
    places = places[np.diff(np.log(places), prepend=-np.inf) > _SAME_X] if cases <= _MOST_CASES else places
    if cases <= min(_MOST_CASES, _MOST_CASES_AT_ONE_X * len(places)):
        return [_Point(one.kernel, place(one), _rate(one), one.noisy, series.get(one.case)) for one in own]
    edges = places if len(places) <= _GROUPS else np.geomspace(places[0], places[-1], _GROUPS + 1)[:-1]
    points = []
    for group in grouped(own, lambda one: np.searchsorted(edges, place(one), side="right")).values():
        x = sorted(map(place, group))[len(group) // 2]
        for kernel, same in grouped(group, lambda one: one.kernel).items():
            quartiles = np.quantile([one.result["gflops"] for one in same], [0.5, 0.25, 0.75])
            points.append(_Point(kernel, x, Estimate(*quartiles)))
    return points


def _rate(one: Measurement) -> Estimate:
    gflops, (_, fastest, slowest) = one.result["gflops"], one.time
    return Estimate(gflops, gflops * min(1, one.ms / slowest), gflops * max(1, one.ms / fastest))


def _draw(canvas: Canvas, sheet: Sheet, points: list[list[_Point]], label: str, heights: list[float]) -> str:
    """Returns the end of the caption."""
    measurements = sheet.measurements
    in_groups = sum(map(len, points)) < len(measurements)
    heights = [*heights, *(float(end) for own in points for point in own for end in point.gflops)]
    drawing.log_axis(sheet.first.yaxis, heights, 1.4)
    keys = canvas.kernel_keys(canvas.ranked(measurements))
    if any(point.noisy for own in points for point in own):
        keys["noisy"] = drawing.hollow_marker()
    groups = f"medians and quartiles of {len({one.case for one in measurements}):,} cases" if in_groups else ""
    sheet.annotate(label, "useful GFLOP/s", keys, groups, noise_remark(measurements))
    for (axes, _), own in zip(sheet.panels, points, strict=True):
        own.sort(key=lambda point: (canvas.kernels.index(point.kernel), point.x))
        places = drawing.in_points(axes, [(point.x, point.gflops.value) for point in own])
        if in_groups:  # their long lines must not hide each other either
            ranks = np.array([canvas.kernels.index(point.kernel) for point in own])
            places[:, 0] += _LINE_GAP_POINTS * (ranks - ranks.mean())
        places[:, 0] += drawing.moves_apart(places, (1, 0))
        xs = axes.transData.inverted().transform(places * sheet.figure.dpi / 72)[:, 0]
        moved = [point._replace(x=x) for point, x in zip(own, xs, strict=True)]
        for (kernel, noisy), same in grouped(moved, lambda point: (point.kernel, point.noisy)).items():
            x, (values, lows, highs) = [point.x for point in same], np.transpose([point.gflops for point in same])
            style = canvas.look(kernel, noisy)
            axes.vlines(x, lows, highs, color=style["color"], linewidth=0.7)
            axes.plot(x, values, zorder=3, clip_on=False, in_layout=False, **style)
        for (kernel, series), same in grouped(moved, lambda point: (point.kernel, point.series)).items():
            if series:
                line = [point.x for point in same], [point.gflops.value for point in same]
                axes.plot(*line, color=canvas.look(kernel)["color"], linewidth=0.9)
    spread = "the quartiles of a group of cases" if in_groups else "the spread of a time"
    return f" A vertical line spans {spread}. Markers that would overlap are moved sideways."

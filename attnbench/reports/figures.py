"""The figures of a report."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import geometric_mean, median
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from attnbench.measure.peaks import Peaks
from attnbench.reports import canvas
from attnbench.reports.canvas import Plot
from attnbench.reports.measurements import Measurement
from attnbench.reports.summary import Summary

K = TypeVar("K")

_MOST_NAMED_CASES = 40
_MOST_BARS = 60
_MOST_PANELS = 12
_MOST_KERNELS = 16
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def draw_figures(summary: Summary, known: list[Peaks]) -> list[Plot]:
    if not summary.timed:
        return []
    drawer = _Drawer(summary)
    with canvas.house_style():
        plots = [
            drawer.speedups(),
            drawer.speed_against("sparsity", "sparsity", lambda one: one.density or 1),
            drawer.speed_against("length", "keys (n)", lambda one: one.result["n"]),
            drawer.speed_against("d", "head size (d)", lambda one: one.result["d"]),
            drawer.roofline(known),
        ]
    return [plot for plot in plots if plot]


def _grouped(measurements: Iterable[Measurement], key: Callable[[Measurement], K]) -> dict[K, list[Measurement]]:
    groups = defaultdict(list)
    for one in measurements:
        groups[key(one)].append(one)
    return groups


class _Drawer:
    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        ranked = [standing.kernel for standing in summary.standings if standing.passed]
        self._looks = {kernel: canvas.look_of(rank) for rank, kernel in enumerate(ranked[:_MOST_KERNELS])}
        self._timed = [one for one in summary.timed if one.kernel in self._looks and one.gflops]
        self._panels = _grouped(self._timed, lambda one: one.setting)
        self._cut = f" Only the best {_MOST_KERNELS} kernels are drawn." * (len(ranked) > _MOST_KERNELS)

    def speedups(self) -> Plot | None:
        ratios: dict[str, dict[Any, float]] = {kernel: {} for kernel in self._looks}
        for one in self._timed:
            if one.kernel != self._summary.baseline and (ratio := self._summary.speedup(one)):
                ratios[one.kernel][one.case] = ratio
        if not (ratios := {kernel: own for kernel, own in ratios.items() if own}):
            return None
        cases = list(dict.fromkeys(one.case for one in self._timed if one.case in ratios.get(one.kernel, ())))
        title = f"Speed-up over {canvas.shortened(self._summary.baseline)}"
        if len(cases) <= _MOST_NAMED_CASES:
            return Plot("speedup", f"{title}, case by case.{self._cut}", self._named_speedups(title, cases, ratios))
        figure, (axes,) = canvas.panels(title, [f"{len(cases):,} cases"])
        for kernel, own in ratios.items():
            shares = np.linspace(0, 100, len(own))
            axes.plot(shares, sorted(own.values(), reverse=True), markevery=0.1, markersize=4, **self._looks[kernel])
        axes.axhline(1, color=canvas.INK, linewidth=1)
        axes.set(yscale="log", xlim=(0, 100), xlabel="share of the kernel's cases with at least this speed-up (%)")
        canvas.plain_log_ticks(axes.yaxis, "\N{MULTIPLICATION SIGN}")
        self._add_legend(figure, ratios)
        return Plot("speedup", f"{title}, from each kernel's best case to its worst.{self._cut}", figure)

    def _named_speedups(self, title: str, cases: list[Any], ratios: dict[str, dict[Any, float]]) -> Figure:
        """Bars for a few kernels, and beyond that a dot for each on a logarithmic axis."""
        names = [canvas.shortened(case.name, 64) for case in cases]
        table = np.array([[own.get(case, np.nan) for case in cases] for own in ratios.values()])
        if len(cases) > 1 and (shared := ~np.isnan(table).any(axis=0)).any():
            names.append(f"geometric mean of {shared.sum()}")
            table = np.column_stack([table, [geometric_mean(row[shared]) for row in table]])
        as_bars, places = table.size <= _MOST_BARS and len(ratios) <= 3, np.arange(len(names))
        pitch = 0.08 + 0.18 * len(ratios) if as_bars else 0.26
        figure = Figure((5.5 + 0.062 * max(map(len, names)), 1.3 + pitch * len(names)), layout="constrained")
        axes = figure.add_subplot()
        figure.suptitle(title if len(ratios) > 1 else f"{canvas.shortened(next(iter(ratios)), 30)}: s{title[1:]}")
        for index, (kernel, row) in enumerate(zip(ratios, table, strict=True)):
            if as_bars:
                height = 0.72 / len(ratios)
                middles = places - 0.36 + (index + 0.5) * height
                bars = axes.barh(middles, row, height, color=self._looks[kernel]["color"])
                if len(ratios) == 1 and len(names) > len(cases):
                    bars[-1].set_color(canvas.INK)
                axes.bar_label(bars, fmt="{:.2f}\N{MULTIPLICATION SIGN}", padding=3, fontsize=8, bbox=_LABEL_BOX)
            else:
                axes.plot(row, places, linestyle="", markersize=5, alpha=0.85, **self._looks[kernel])
        axes.axvline(1, color=canvas.INK, linewidth=1, linestyle="--")
        axes.set_yticks(places, names)
        axes.set(ylim=(len(names) - 0.4, -0.6), xlabel=canvas.shortened("; ".join(self._panels), 70))
        axes.tick_params(axis="y", length=0)
        if len(names) > len(cases):
            axes.get_yticklabels()[-1].set_fontweight("bold")
        if as_bars:
            axes.margins(x=0.1)
            axes.grid(axis="y", visible=False)
            axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
        else:
            axes.set_xscale("log")
            canvas.plain_log_ticks(axes.xaxis, "\N{MULTIPLICATION SIGN}")
        if len(ratios) > 1:
            self._add_legend(figure, ratios)
        return figure

    def speed_against(self, name: str, label: str, place: Callable[[Measurement], float]) -> Plot | None:
        if len(set(map(place, self._timed))) < 2:
            return None

        def finish(axes: Axes, own: list[Measurement]) -> None:
            places = sorted(set(map(place, own)))
            if len(places) <= 24:
                for kernel, points in _grouped(own, lambda one: one.kernel).items():
                    middles = sorted((x, median(p.gflops for p in at)) for x, at in _grouped(points, place).items())
                    axes.plot(*zip(*middles, strict=True), color=self._looks[kernel]["color"], linewidth=1, alpha=0.7)
            if name == "sparsity":
                axes.invert_xaxis()
                axes.xaxis.set_major_formatter(
                    FuncFormatter(lambda density, _: f"{1 - density:.10g}" * int(density <= 1))
                )
            elif len(places) <= 8 and (np.diff(np.log(places)) > np.log(places[-1] / places[0]) / 12).all():
                axes.set_xticks(places)
                axes.xaxis.set_minor_locator(NullLocator())

        caption = f"Useful GFLOP/s against {label}. Lines, drawn when there are few values, join medians."
        return self._scatter(name, f"Speed against {name}", label, caption, place, finish)

    def roofline(self, known: list[Peaks]) -> Plot | None:
        def roof(one: Measurement) -> Peaks | None:
            return next((peaks for peaks in known if peaks.suits(one.result)), None)

        def finish(axes: Axes, own: list[Measurement]) -> None:
            if (peaks := roof(own[0])) is None:
                return
            gflops, gbps, (low, high) = peaks.gflops.get(own[0].result["dtype"]), peaks.gbps, axes.get_xlim()
            ridge = gflops / gbps if gflops else high
            places = np.array([min(low, ridge / 2), ridge, max(high, ridge * 2) if gflops else high])
            words = f"{gbps:,.0f} GB/s" + (f", {gflops:,.0f} GFLOP/s" if gflops else "")
            roof_line = axes.plot(places, np.minimum(places, ridge) * gbps, color=canvas.INK, linewidth=1.2)
            axes.legend(roof_line, [words], loc="lower right", fontsize=8)
            canvas.plain_log_ticks(axes.xaxis)

        caption = "Useful work against the least traffic. A problem that fits in cache can pass the memory roof."
        if not all(roof(own[0]) for own in self._panels.values()):
            caption += " A missing roof needs `attnbench machine --threads N` on that machine."
        return self._scatter(
            "roofline", "Roofline", "flops for each byte", caption, lambda one: one.gflops / one.gbps, finish
        )

    def _scatter(
        self,
        name: str,
        title: str,
        label: str,
        caption: str,
        place: Callable[[Measurement], float],
        finish: Callable[[Axes, list[Measurement]], None],
    ) -> Plot | None:
        """GFLOP/s in one panel for each machine, type and thread count."""
        if not (settings := list(self._panels)[:_MOST_PANELS]):
            return None
        figure, panels = canvas.panels(title, [canvas.shortened(setting) for setting in settings])
        for axes, own in zip(panels, self._panels.values(), strict=False):
            size, alpha = (4.5, 0.8) if len(own) < 400 else (2, 0.4)
            for kernel, points in _grouped(own, lambda one: one.kernel).items():
                style: dict[str, Any] = {
                    "linestyle": "",
                    "markersize": size,
                    "alpha": alpha,
                    "markeredgewidth": 0,
                } | self._looks[kernel]
                axes.plot(list(map(place, points)), [one.gflops for one in points], **style)
            axes.update_datalim(axes.dataLim.get_points() * [[0.95], [1.05]])  # a lone value needs a range too
            axes.set(xscale="log", yscale="log", xlabel=label, ylabel="GFLOP/s")
            canvas.plain_log_ticks(axes.xaxis)
            finish(axes, own)
        canvas.share_heights(panels)
        self._add_legend(figure, self._looks)
        cut = f" Only {_MOST_PANELS} of {len(self._panels)} panels are drawn." * (len(self._panels) > _MOST_PANELS)
        return Plot(name, caption + cut + self._cut, figure)

    def _add_legend(self, figure: Figure, kernels: Iterable[str]) -> None:
        canvas.add_legend(figure, {kernel: Line2D([], [], linestyle="", **self._looks[kernel]) for kernel in kernels})

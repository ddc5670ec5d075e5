"""The look, the panels and the legend that all figures share."""

import io
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from attnbench.printable import printable
from attnbench.reports.figures.drawing import FAINT, INK, MARKER_POINTS, fitted
from attnbench.reports.labels import Labels
from attnbench.reports.measurements import Measurement, grouped
from attnbench.reports.summary import Summary
from attnbench.results.formatting import counted, option_words

SIGNATURE = b"attnbench report"  # in each file's metadata, and so what `--figures` may replace
_COLOURS = ("#1f5fbf", "#e07b00", "#139a6b", "#c8378b", "#7a52c7", "#4db3e6", "#a6761d", "#d03a2f", "#6b7280")
PANEL_OPTIONS = ("mode", "dtype", "d", "threads", "label")

_INCHES = {1: 3.3, 2: 7.0}  # one and two columns of an ACM or IEEE page
_MARKERS = {"o": 1.0, "s": 0.88, "D": 0.8, "^": 1.1, "P": 1.1, "v": 1.1, "X": 1.1}  # with sizes that look equal
_MOST_PANELS, _MOST_KERNELS = 12, 16
_LONG_NAME = 20
_STYLE: Any = {
    "text.parse_math": False,  # a mask may be called $x$
    "font.size": 8,
    "text.color": INK,
    "axes.titlesize": 8,
    "axes.titlepad": 4,
    "axes.edgecolor": FAINT,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e0e4ea",
    "grid.linewidth": 0.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.3,
    "legend.borderpad": 0.1,
    "figure.labelsize": 8,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
}

Panels = dict[str, list[Measurement]]  # by title


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure

    def as_file(self, suffix: str, dots_per_inch: int = 300) -> bytes:
        file, metadata = io.BytesIO(), {"Software" if suffix == "png" else "Creator": SIGNATURE.decode()}
        with house_style():
            self.figure.savefig(file, format=suffix, dpi=dots_per_inch, metadata=metadata)
        self.figure.set_layout_engine("none")  # laying out costs as much as drawing, and once is enough
        return file.getvalue()


@contextmanager
def house_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class Canvas:
    def __init__(self, summary: Summary, columns: int) -> None:
        self.summary, self.columns, self.inches = summary, columns, _INCHES[columns]
        with_time = {one.kernel for one in summary.timed}
        self.kernels = [kernel for kernel in summary.kernels if kernel in with_time][:_MOST_KERNELS]
        self.timed = [one for one in summary.timed if one.kernel in self.kernels and one.result["gflops"]]
        self.label_width = 24 if columns == 1 else 40
        self.labels = Labels(self.timed, self.label_width, without=PANEL_OPTIONS)
        self.kernel_names = _kernel_names(self.kernels)
        self._omitted = []
        if disturbed := sum(one.disturbed for one in summary.measurements):
            self._omitted.append(f"{counted(disturbed, 'disturbed time')} left out")
        if slower := len(with_time) - len(self.kernels):
            self._omitted.append(f"{counted(slower, 'slower kernel')} left out")

    def look(self, kernel: str, noisy: bool = False) -> dict[str, Any]:
        """Markers differ too, for print and for readers who cannot tell the colours apart. A noisy one is hollow."""
        rank = self.kernels.index(kernel)
        colour, (marker, size) = _COLOURS[rank % len(_COLOURS)], list(_MARKERS.items())[rank % len(_MARKERS)]
        fill = {"markerfacecolor": "white" if noisy else colour, "markeredgewidth": 0.7}
        return {"color": colour, "marker": marker, "markersize": size * (MARKER_POINTS - 0.7), "linestyle": ""} | fill

    def panels(
        self,
        measurements: Iterable[Measurement],
        options: Collection[str] = PANEL_OPTIONS,
        also: Callable[[Measurement], str] = lambda one: "",
    ) -> Panels:
        """One for each machine, each value of these options, and each text that `also` gives."""

        def words(one: Measurement) -> tuple[str, ...]:
            own = option_words(one.result) | {"mode": one.result["mode"]}
            return also(one), *(own[name] for name in options), f"on {one.result['host']}"

        groups = grouped(measurements, words)
        varying = [len(set(values)) > 1 for values in zip(*groups, strict=True)]
        titles = ([word for word, varies in zip(key, varying, strict=True) if varies and word] for key in groups)
        return {", ".join(title): own for title, own in zip(titles, groups.values(), strict=True)}

    def grid(self, panels: Panels, most_across: int) -> tuple[int, int]:
        """The panels down and across, with the rows as full as they can be."""
        drawn = min(len(panels), _MOST_PANELS)
        down = math.ceil(drawn / most_across)
        return down, math.ceil(drawn / down)

    def sheet(self, panels: Panels, most_across: int, row_inches: float) -> "Sheet":
        drawn = dict(list(panels.items())[:_MOST_PANELS])
        down, across = self.grid(panels, most_across)
        figure = Figure((self.inches, 0.35 + down * row_inches), layout="constrained")
        body = figure.add_subfigure(figure.add_gridspec()[0])
        grid = body.subplots(down, across, squeeze=False, sharex=True, sharey=True).flatten()
        for index in range(len(drawn), len(grid)):
            grid[index].remove()
            grid[index - across].tick_params(labelbottom=True)
        for axes, title in zip(grid, drawn, strict=False):
            axes.set(label=title, title=fitted(title, 0.75 * self.inches / across))
        omitted = [f"{counted(len(panels) - len(drawn), 'panel')} left out"] if len(drawn) < len(panels) else []
        return Sheet(figure, body, list(zip(grid, drawn.values(), strict=False)), across, [*self._omitted, *omitted])

    def ranked(self, measurements: Iterable[Measurement]) -> list[str]:
        """Their kernels, the fastest first."""
        present = {one.kernel for one in measurements}
        return [kernel for kernel in self.kernels if kernel in present]

    def kernel_keys(self, kernels: Iterable[str]) -> dict[str, Artist]:
        return {self.kernel_names[kernel]: Line2D([], [], **self.look(kernel)) for kernel in kernels}


def _kernel_names(kernels: list[str]) -> dict[str, str]:
    """A long name loses its file's path, if that leaves all distinct."""
    short = {name: re.sub(r"^\S*(/|\.py:)", "", name) if len(name) > _LONG_NAME else name for name in kernels}
    return short if len(set(short.values())) == len(short) else {name: name for name in kernels}


def noise_remark(measurements: Sequence[Measurement]) -> str:
    noisy = sum(one.noisy for one in measurements)
    return f"{noisy:,} of {len(measurements):,} times noisy" if noisy else ""


class Sheet(NamedTuple):
    figure: Figure
    body: SubFigure  # all but the legend and the footnote
    panels: list[tuple[Axes, list[Measurement]]]
    across: int
    omitted: list[str]

    @property
    def first(self) -> Axes:
        """Its scales are those of all."""
        return self.panels[0][0]

    def set_panel_height(self, inches: float) -> None:
        growth = inches - self.first.bbox.height / self.figure.dpi
        self.figure.set_figheight(self.figure.get_figheight() + growth * math.ceil(len(self.panels) / self.across))

    @property
    def measurements(self) -> list[Measurement]:
        return [one for _, own in self.panels for one in own]

    def annotate(self, x_label: str, y_label: str, keys: Mapping[str, Artist], *remarks: str) -> None:
        """Add the axes' labels, a legend above and a footnote below, and lay the figure out."""
        figure, width = self.figure, self.figure.get_figwidth()
        if self.across > 1 or width == _INCHES[1]:
            self.body.supxlabel(fitted(x_label, 0.85 * width))
        else:
            self.panels[-1][0].set_xlabel(fitted(x_label, 0.6 * width))
        (self.first.set_ylabel if len(self.panels) == self.across else self.body.supylabel)(y_label)
        extras: list[Artist] = []
        for rows in range(1, len(keys) + 1):
            columns = math.ceil(len(keys) / rows)
            legend = figure.legend(keys.values(), map(printable, keys), loc="outside upper center", ncols=columns)
            if rows == len(keys) or legend.get_window_extent().width < 0.98 * figure.bbox.width:
                extras.append(legend)
                break
            legend.remove()
        if footnote := "; ".join(filter(None, (*remarks, *self.omitted))):
            extras.append(figure.supxlabel(fitted(footnote, 0.95 * width), x=0.99, ha="right", size=7, color=FAINT))
        figure.set_figheight(figure.get_figheight() + sum(x.get_window_extent().height for x in extras) / figure.dpi)
        engine = figure.get_layout_engine()
        assert engine
        engine.execute(figure)
        # Long row names can leave a panel narrower than its title.
        if crowded := [axes for axes, _ in self.panels if axes.title.get_window_extent().width > axes.bbox.width]:
            for axes in crowded:
                axes.set_title(fitted(str(axes.get_label()), 0.85 * axes.bbox.width / figure.dpi))
            engine.execute(figure)

"""The look that all figures share, and their files."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

INK, FAINT = "#1b2330", "#667085"
PIXELS_PER_INCH = 96
_COLOURS = ("#1f5fbf", "#e07b00", "#139a6b", "#c8378b", "#7a52c7", "#4db3e6", "#a6761d", "#d03a2f", "#6b7280")
_MARKERS = "osD^vPX"
_STYLE: Any = {
    "text.parse_math": False,  # a mask may be called $x$
    "font.size": 9,
    "text.color": INK,
    "axes.titlesize": 9,
    "axes.edgecolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebf0",
    "legend.frameon": False,
    "figure.titlesize": 11,
    "figure.titleweight": "bold",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
}


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure

    def as_file(self, suffix: str) -> bytes:
        file = io.BytesIO()
        with house_style():
            self.figure.savefig(file, format=suffix, dpi=2 * PIXELS_PER_INCH)
        self.figure.set_layout_engine("none")  # laying out costs as much as drawing, and once is enough
        return file.getvalue()


@contextmanager
def house_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def look_of(rank: int) -> dict[str, Any]:
    """Markers differ too, for print and for readers who cannot tell the colours apart."""
    return {"color": _COLOURS[rank % len(_COLOURS)], "marker": _MARKERS[rank % len(_MARKERS)]}


def shortened(text: str, most: int = 48) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def plain_log_ticks(axis: Axis, suffix: str = "") -> None:
    """Numbers in place of powers. Call it once the data is drawn."""
    low, high = sorted(axis.get_view_interval())
    decades = math.log10(high / low)
    steps = (1,) if decades > 3 else (1, 2, 5) if decades > 0.8 else (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}{suffix}"))
    axis.set_minor_formatter(NullFormatter())


def panels(title: str, names: list[str]) -> tuple[Figure, list[Axes]]:
    columns = min(len(names), 3 if len(names) != 4 else 2)
    rows = -(-len(names) // columns)
    figure = Figure((6.3 if columns == 1 else 4.2 * columns, 1.1 + 3 * rows), layout="constrained")
    figure.suptitle(title)
    return figure, [figure.add_subplot(rows, columns, at, title=name) for at, name in enumerate(names, 1)]


def share_heights(panels: list[Axes]) -> None:
    """One scale for all, so that panels compare at a glance."""
    lows, highs = zip(*(axes.get_ylim() for axes in panels), strict=True)
    for axes in panels:
        axes.set_ylim(min(lows), max(highs))
        plain_log_ticks(axes.yaxis)


def add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    labels = [shortened(label, 36) for label in handles]
    columns = max(1, int(figure.get_figwidth() * 13 / (max(map(len, labels)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(labels) // columns))
    figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns)

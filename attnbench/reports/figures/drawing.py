"""Axes, labels and markers that stay legible at a paper's size."""

import math
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator
from numpy.typing import ArrayLike, NDArray

from attnbench.printable import printable
from attnbench.results.layout import folded

INK, FAINT, TINT = "#1b2330", "#667085", "#f1f3f6"
TIMES = "\N{MULTIPLICATION SIGN}"
MARKER_POINTS = 4.6
_CHARACTER_INCHES = 0.058  # at 7 points


def ratio_text(value: float) -> str:
    return f"{value:,.10g}{TIMES}"


def text_inches(texts: Sequence[str]) -> float:
    return _CHARACTER_INCHES * max(len(line) for text in texts for line in text.split("\n"))


def hollow_marker() -> Line2D:
    return Line2D([], [], linestyle="", marker="o", markersize=4, color=FAINT, markerfacecolor="white", mew=0.7)


def label_at(axes: Axes, text: str, x: float, y: float) -> None:
    """Just right of the point."""
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.3}
    axes.annotate(text, (x, y), (3, 0), textcoords="offset points", va="center_baseline", size=7, bbox=box)


def fitted(text: str, inches: float) -> str:
    return "\n".join(folded(printable(text), max(8, int(inches / _CHARACTER_INCHES))))


def log_axis(axis: Axis, values: ArrayLike, inches: float, text: Callable[[float], str] = "{:,.10g}".format) -> None:
    """Fit a logarithmic axis of about this length to the values, with as many plain numbers as have room."""
    low, high = np.log10(np.min(values)), np.log10(np.max(values))
    margin = max(0.06 * (high - low), 0.1 * (high - low) / inches, 0.04)
    low, high = 10 ** (low - margin), 10 ** (high + margin)
    name = axis.axis_name  # type: ignore[attr-defined]
    axis.axes.set(**{f"{name}scale": "log", f"{name}lim": (low, high)})
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    fine_steps = (1, 1.1, 1.2, 1.3, 1.5, 1.7, 2, 2.5, 3, 4, 5, 6, 7, 8, 9), (1, 1.5, 2, 3, 5, 7)
    steps = [
        *(fine_steps if high < 10 * low else ()),
        (1, 2, 5),
        *([(1, 3)] if name == "y" or high < 100 * low else ()),
    ]
    choices = [np.unique(values)] if isinstance(np.max(values), np.integer) else []  # sizes, such as 512 and 1024
    choices += [np.array([step * 10.0**decade for decade in decades for step in own]) for own in steps]
    choices += [np.array([10.0**decade for decade in decades if decade % stride == 0]) for stride in (1, 2, 3, 6)]
    for choice in choices:
        ticks = choice[(low <= choice) & (choice <= high)]
        sizes = np.array([(len(text(tick)) + 1.5) * _CHARACTER_INCHES if name == "x" else 0.2 for tick in ticks])
        if (inches * np.diff(np.log(ticks)) / math.log(high / low) > (sizes[1:] + sizes[:-1]) / 2).all():
            break
    axis.set_major_locator(FixedLocator(ticks.tolist()))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))


def name_rows(axes: Axes, names: Sequence[str], middles: ArrayLike) -> None:
    axes.set_yticks(middles, names)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)


def moves_apart(places: NDArray[np.float64], direction: tuple[int, int]) -> NDArray[np.float64]:
    """How far each marker must move in this direction to clear those before it. All is in points."""
    placed, moves = np.array(places, float), np.zeros(len(places))
    for index in range(1, len(places)):
        for attempt in count():
            moves[index] = MARKER_POINTS / 4 * math.ceil(attempt / 2) * (-1) ** (attempt + 1)
            placed[index] = places[index] + moves[index] * np.array(direction)
            if np.hypot(*(placed[:index] - placed[index]).T).min() >= MARKER_POINTS - 1e-9:
                break
    return moves


def in_points(axes: Axes, places: ArrayLike) -> NDArray[np.float64]:
    return axes.transData.transform(places) * 72 / axes.figure.dpi

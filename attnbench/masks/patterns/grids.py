"""Patterns over the points of a 2-D or 3-D grid, numbered with the width running fastest."""

import math
from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.masks.mask import Mask
from attnbench.masks.patterns.frame import Frame, one_of


def neighborhood(
    frame: Frame, radius: int, side: int | None = None, height: int | None = None, width: int | None = None
) -> Mask:
    return _box(frame, _sides(frame, side, height=height, width=width), radius)


def stencil(
    frame: Frame,
    radius: int = 1,
    side: int | None = None,
    depth: int | None = None,
    height: int | None = None,
    width: int | None = None,
) -> Mask:
    return _box(frame, _sides(frame, side, depth=depth, height=height, width=width), radius)


def points(axes: tuple[str, ...], side: int | None = None, **keys: Any) -> int | None:
    """The n that these keys imply."""
    return math.prod(keys.get(axis, side or 0) for axis in axes) or None


def _sides(frame: Frame, side: int | None, **axes: int | None) -> tuple[int, ...]:
    """Sides that are not given are equal, and make up n."""
    for axis, length in axes.items():
        one_of(required=False, side=side, **{axis: length})
    given = [length or side for length in axes.values()]
    rest = round((frame.n / math.prod(filter(None, given))) ** (1 / max(given.count(None), 1)))
    sides = tuple(length or rest for length in given)
    if math.prod(sides) != frame.n:
        raise InputError(f"n={frame.n} does not fill a grid: give side=, or {', '.join(f'{x}=' for x in axes)}")
    return sides


def _box(frame: Frame, sides: tuple[int, ...], radius: int) -> Mask:
    frame.require_positions()
    *outer, width = sides
    spans = [min(2 * radius + 1, side) for side in outer]

    def runs(position: Any) -> tuple[Any, Any]:
        *centres, x = np.unravel_index(position, sides)
        line: Any = 0
        inside: Any = True
        for centre, side, step in zip(centres, outer, np.indices(spans).reshape(len(spans), -1), strict=True):
            at = np.maximum(centre - radius, 0) + step
            line, inside = line * side + at, inside & (at <= np.minimum(centre + radius, side - 1))
        starts = line * width + np.maximum(x - radius, 0)
        return starts, np.where(inside, line * width + np.minimum(x + radius + 1, width), starts)

    mask = frame.from_runs(math.prod(spans), runs)
    mask.rule = frame.rule(_near, sides, radius)
    return mask


def _near(position: Any, key: Any, sides: tuple[int, ...], radius: int) -> Any:
    near = abs(position % sides[-1] - key % sides[-1]) <= radius
    if len(sides) == 2:
        return near & (abs(position // sides[-1] - key // sides[-1]) <= radius)
    return near & _near(position // sides[-1], key // sides[-1], sides[:-1], radius)

"""Row orders that a glance at the mask suggests: as they come, long rows apart, and patches of a grid."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask

_LONG = 4  # times the median degree
_HUB = 4  # times the median degree of the row's other keys
_MOST_AXES = 4


def simple_orders(mask: Mask, height: int) -> Iterator[NDArray[np.int64]]:
    """Candidates, cheapest first. Any order is correct, so a wrong guess only loses to another candidate."""
    natural = np.arange(mask.shape[0])
    yield natural
    typical = mask.cached(_typical_row, lambda: _typical_row(mask))
    # One global row gives its whole window every key, and an empty row wastes a lane.
    apart = (mask.degrees > _LONG * mask.degrees[typical]) + 2 * (mask.degrees == 0).astype(np.int8)
    if apart.any():
        yield np.argsort(apart, kind="stable")
    axes = mask.cached(_grid_axes, lambda: _grid_axes(mask, typical))
    if axes and (len(axes) > 1 or axes[0][0] > 1):
        patches = _patch_order(natural, axes, height)
        yield patches[np.argsort(apart[patches], kind="stable")]


def _typical_row(mask: Mask) -> int:
    """A row of median degree, from the middle of those."""
    degrees = mask.degrees[mask.degrees > 0] if mask.nnz else mask.degrees
    alike = np.flatnonzero(mask.degrees == np.partition(degrees, len(degrees) // 2)[len(degrees) // 2])
    return int(alike[len(alike) // 2])


def _grid_axes(mask: Mask, row: int) -> list[tuple[int, int]]:
    """The (stride, extent) of each axis, if the row's keys are a box or a cross on a grid."""
    keys = mask.take_rows(np.array([row])).csr()[1]
    if len(keys) < 2:
        return []
    popularity = mask.key_degrees[keys]
    centres = keys[popularity <= _HUB * np.median(popularity)].astype(np.int64)
    axes: list[tuple[int, int]] = []
    while len(centres) > 1:
        gaps = np.diff(centres)
        stride = int(gaps.min())
        first = np.flatnonzero(np.concatenate(([True], gaps > stride)))
        last = np.append(first[1:], len(centres)) - 1
        if len(axes) == _MOST_AXES or (axes and stride <= axes[-1][0]):
            return []
        axes.append((stride, int((last - first).max()) + 1))
        centres = (centres[first] + centres[last]) // 2
    return axes


def _patch_order(rows: NDArray[np.int64], axes: list[tuple[int, int]], height: int) -> NDArray[np.int64]:
    """Walk the grid in strips along its first axis, so that any `height` rows in a row form a compact patch."""
    strides, extents = zip(*axes, strict=True)
    patch = [1] * len(axes)
    while math.prod(patch) < height:
        growth = [(extent + 2 * side - 1) / (extent + side - 1) for extent, side in zip(extents, patch, strict=True)]
        patch[growth.index(min(growth))] *= 2
    ends = (*strides[1:], len(rows) + strides[-1])
    place = [rows % end // stride for stride, end in zip(strides, ends, strict=True)]
    rank = rows % strides[0]  # a dilated mask is several grids, interleaved
    for axis in reversed(range(len(axes))):
        side = patch[axis] if axis else 1
        rank = rank * (ends[axis] // strides[axis] // side + 1) + place[axis] // side
    return np.argsort(rank, kind="stable")

"""A mask cut into a grid of cells: their counts of entries, and their bitmaps."""

from collections.abc import Callable
from fractions import Fraction
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask, concatenated_ranges
from attnbench.memory import require_memory

_RUNS_AT_ONCE = 1 << 18
_LARGEST_DENSE_TABLE = 1 << 28
_WORD = 32


def count_cells(mask: Mask, height: Fraction | int, width: Fraction | int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The entries, and the pairs, in each cell of this size. Time follows the runs, and memory the cells."""
    row_edges, key_edges = _edges(mask.shape[0], height), _edges(mask.shape[1], width)
    bands, pitch = len(row_edges) - 1, len(key_edges)
    require_memory(40 * bands * pitch, f"a grid of {bands:,} x {pitch - 1:,} cells")
    # A run is everything before its stop less everything before its start: whole cells, and part of one more.
    ending, partly = np.zeros((2, bands * pitch))
    for first in range(0, len(mask.starts), _RUNS_AT_ONCE):
        runs = slice(first, first + _RUNS_AT_ONCE)
        band = np.repeat(np.arange(bands), np.diff(mask.offsets[row_edges].clip(first, first + _RUNS_AT_ONCE)))
        cells = slice(band[0] * pitch, (band[-1] + 1) * pitch)
        for sign, keys in ((1, mask.stops[runs]), (-1, mask.starts[runs])):
            column = keys * np.int64(width.denominator) // width.numerator
            cell = (band - band[0]) * pitch + column
            ending[cells] += sign * np.bincount(cell, minlength=cells.stop - cells.start)
            partly[cells] += sign * np.bincount(cell, keys - key_edges[column], cells.stop - cells.start)
    whole = -np.cumsum(ending.reshape(bands, pitch), axis=1)[:, :-1]
    entries = whole * np.diff(key_edges) + partly.reshape(bands, pitch)[:, :-1]
    return entries.astype(np.int64), np.outer(np.diff(row_edges), np.diff(key_edges))


def _edges(length: int, step: Fraction | int) -> NDArray[np.int64]:
    multiples = np.arange(ceil(Fraction(length) / step) + 1) * step.numerator
    return np.minimum(-(-multiples // step.denominator), length)


def lookup_rule(mask: Mask, convert: Callable[[NDArray[Any]], Any]) -> Callable[[Any, Any], Any]:
    """The `Rule` of any mask: a dense table where that is small, or else a bitmap of each cell that has entries."""
    if mask.shape[0] * mask.shape[1] <= _LARGEST_DENSE_TABLE:
        table = convert(mask.to_dense())
        return lambda query, key: table[query, key]
    slots, words = map(convert, _bitmaps(mask))
    return lambda query, key: (words[slots[query // _WORD, key // _WORD], query % _WORD] >> (key % _WORD)) & 1 != 0


def _bitmaps(mask: Mask) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each cell's slot, and each slot's word for each row. Slot 0 is empty."""
    first = mask.starts // _WORD
    counts = (mask.stops - 1) // _WORD - first + 1
    shape = tuple(-(-side // _WORD) for side in mask.shape)
    require_memory(4 * shape[0] * shape[1] + 64 * int(counts.sum()), f"a lookup table of {mask.label}")
    rows, column = np.repeat(mask.run_rows(), counts), concatenated_ranges(first, counts)
    low, high = (np.clip(np.repeat(x, counts) - column * np.int64(_WORD), 0, _WORD) for x in (mask.starts, mask.stops))
    used, slot = np.unique(rows // _WORD * shape[1] + column, return_inverse=True)
    require_memory(4 * _WORD * len(used), f"a lookup table of {mask.label}")
    slots, words = np.zeros(shape, np.int32), np.zeros((len(used) + 1, _WORD), np.uint32)
    slots.flat[used] = np.arange(1, len(used) + 1)
    np.add.at(words, (slot + 1, rows % _WORD), ((1 << high) - (1 << low)).astype(np.uint32))
    return slots, words.view(np.int32)

"""Cutting long rows or windows into pieces that different workers take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Pieces(NamedTuple):
    """Piece p covers `first[p]:first[p] + length[p]` of item `item[p]`. An item's pieces are adjacent and in order."""

    item: NDArray[np.int64]
    first: NDArray[np.int64]
    length: NDArray[np.int64]
    counts: NDArray[np.int64]  # for each item; an empty item still has one piece


def cut(lengths: NDArray[Any], longest: int) -> Pieces:
    """Cut each item into the fewest near-equal pieces of at most `longest`."""
    lengths = lengths.astype(np.int64)
    counts = np.maximum(1, -(-lengths // longest))
    if counts.max(initial=1) == 1:
        return Pieces(np.arange(len(lengths)), np.zeros_like(lengths), lengths, counts)
    item = np.repeat(np.arange(len(lengths)), counts)
    place = np.arange(len(item)) - (np.cumsum(counts) - counts)[item]
    whole, parts = lengths[item], counts[item]
    first = place * whole // parts
    return Pieces(item, first, (place + 1) * whole // parts - first, counts)

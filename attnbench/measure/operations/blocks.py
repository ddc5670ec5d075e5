"""Cutting a mask into blocks that gold can hold in memory. Deliberately apart from the kernels' plans."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask, concatenated_ranges

_LEAST_FILL = 0.07  # below it, fetching each row's own keys costs less than one product over all the band's keys


class Chunk(NamedTuple):
    """Some keys for each group of a block."""

    keys: NDArray[Any]  # (groups, keys)
    dropped: NDArray[np.bool_] | None  # (groups, rows, keys); None where every pair is kept


class Band(NamedTuple):
    """One group of neighbouring rows, against every key that any of them uses."""

    rows: NDArray[Any]  # (1, rows)
    mask: Mask
    width: int

    def chunks(self) -> Iterator[Chunk]:
        starts, stops = _union(self.mask)
        keys, height = concatenated_ranges(starts, stops - starts), self.rows.size
        rows = self.mask.run_rows()
        first, end = np.searchsorted(keys, self.mask.starts), np.searchsorted(keys, self.mask.stops)
        for left in range(0, len(keys), self.width):
            width = min(self.width, len(keys) - left)
            inside = (first < left + width) & (end > left)
            begin, finish = (first[inside] - left).clip(0), (end[inside] - left).clip(max=width)
            dropped = None
            if (finish - begin).sum() < height * width:
                # Laid end to end, the rows are stretches that are dropped and kept by turns.
                edges = (np.stack([begin, finish], axis=1) + rows[inside, None] * width).ravel()
                stretches = np.diff(edges, prepend=0, append=height * width)
                dropped = np.repeat(np.arange(len(stretches)) % 2 == 0, stretches).reshape(1, height, width)
            yield Chunk(keys[None, left : left + width], dropped)


class Singles(NamedTuple):
    """Rows of about one length, each a group of its own with only its own keys."""

    rows: NDArray[Any]  # (rows, 1)
    mask: Mask
    width: int

    def chunks(self) -> Iterator[Chunk]:
        keys = concatenated_ranges(self.mask.starts, self.mask.stops - self.mask.starts)
        lengths = self.mask.degrees[:, None]
        firsts, longest = np.cumsum(lengths, axis=0) - lengths, int(lengths.max())
        for left in range(0, longest, self.width):
            places = np.arange(left, min(left + self.width, longest))
            yield Chunk(keys[firsts + np.minimum(places, lengths - 1)], (places >= lengths)[:, None])


def cut_into_blocks(mask: Mask, channels: int, room: int) -> Iterator[Band | Singles]:
    """Blocks that hold each row with a key once. No array of a chunk, for one head, has much over `room` elements."""
    height = max(128, int(room**0.5) // 4)
    scattered = [np.empty(0, np.int64)]
    for top in range(0, mask.shape[0], height):
        band = mask.slice_rows(top, min(top + height, mask.shape[0]))
        rows = np.arange(top, top + band.shape[0])
        starts, stops = _union(band)
        keys = int((stops - starts).sum())
        if band.nnz > _LEAST_FILL * len(rows) * keys:
            yield Band(rows[None], band, min(keys, max(1, room // max(len(rows), channels))))
        else:
            scattered.append(rows[band.degrees > 0])
    rows = np.concatenate(scattered)
    rows = rows[np.argsort(-mask.degrees[rows], kind="stable")]
    keys_at_once, done = max(1, room // channels), 0
    while done < len(rows):
        longest = int(mask.degrees[rows[done]])
        part = rows[done : done + max(1, keys_at_once // longest)]
        yield Singles(part[:, None], mask.take_rows(part), min(longest, keys_at_once))
        done += len(part)


def _union(mask: Mask) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ranges of keys that any row uses."""
    starts, stops = np.sort(mask.starts), np.sort(mask.stops)
    gap = np.ones(len(starts) + 1, bool)
    gap[1:-1] = starts[1:] > stops[:-1]
    return starts[gap[:-1]], stops[gap[1:]]

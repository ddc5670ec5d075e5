"""A window's spans as tiles of 64 keys.

Softmax does not care about the order of keys, so they are sorted by kind. First come the keys that only some of the
window's rows attend to, then the remainders of the spans that all rows attend to: these are listed, and only the tiles
with a key of the first kind have a bitmap. The rest of those spans are ranges, which cost four bytes a tile.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.plan_tables import KeptKeys, require_places
from attnbench.kernels.jit import jit
from attnbench.kernels.plan.windows import Windows
from attnbench.memory import require_memory

TILE_KEYS = 64
# The offsets, starts, stops and bits of `Windows`, the lanes that each window uses, and `KeptKeys.before`.
_Spans = tuple[NDArray[Any], ...]


class Tiles(NamedTuple):
    counts: NDArray[np.int64]  # tiles in each window
    masked: NDArray[np.int64]  # how many of them, the first ones, have a bitmap
    starts: NDArray[np.int32]  # for each tile, where its keys are in `keys`
    keys: NDArray[np.int32]  # the kept keys, which ranges point into, and then the lists
    bitmaps: NDArray[np.uint32]  # (masked tiles, 16-row strips x 32 lanes), as `is_kept` reads them


def cut_tiles(windows: Windows, kept: KeptKeys, label: str) -> Tiles:
    live = np.packbits(windows.rows >= 0, axis=1, bitorder="little").view(np.uint64)
    spans = windows.offsets, windows.starts, windows.stops, windows.bits, live, kept.before
    partial, listed, ranges = _count(spans)
    # A list is filled out at its front, where the bitmaps are.
    filler = -listed % TILE_KEYS
    masked, counts = -(-(filler + partial) // TILE_KEYS), (filler + listed) // TILE_KEYS + ranges
    tiles, keys = int(counts.sum()), len(kept.keys) + int((filler + listed).sum())
    bitmaps = int(masked.sum()), 2 * windows.rows.shape[1]
    require_places(max(tiles, keys))
    require_memory(8 * (tiles + keys + bitmaps[0] * bitmaps[1]), f"the tiles of {label}")
    found = Tiles(counts, masked, np.empty(tiles, np.int32), np.empty(keys, np.int32), np.empty(bitmaps, np.uint32))
    found.keys[: len(kept.keys)] = kept.keys
    _fill(spans, filler, partial, listed, found.starts, found.keys, found.bitmaps)
    return found


@jit
def _is_whole(bits: NDArray[np.uint64], span: int, live: NDArray[np.uint64], window: int) -> bool:
    return bits[span, 0] == live[window, 0] and bits[span, -1] == live[window, -1]  # there are one or two words


@jit
def _count(spans: _Spans) -> NDArray[np.int64]:
    """For each window: the keys that only some rows attend to, all listed keys, and the tiles that are ranges."""
    offsets, starts, stops, bits, live, kept_before = spans
    counts = np.zeros((3, len(live)), np.int64)
    for window in range(len(live)):
        for span in range(offsets[window], offsets[window + 1]):
            length = kept_before[stops[span]] - kept_before[starts[span]]
            if _is_whole(bits, span, live, window):
                counts[1, window] += length % TILE_KEYS
                counts[2, window] += length // TILE_KEYS
            else:
                counts[0, window] += length
                counts[1, window] += length
    return counts


@jit
def _fill(
    spans: _Spans,
    filler: NDArray[np.int64],
    partial: NDArray[np.int64],
    listed: NDArray[np.int64],
    tile_starts: NDArray[np.int32],
    keys: NDArray[np.int32],
    bitmaps: NDArray[np.uint32],
) -> None:
    offsets, starts, stops, bits, live, kept_before = spans
    words = bits.shape[1]
    lanes = np.empty((partial.max() + 2 * TILE_KEYS, words), np.uint64)  # the rows that attend to each listed key
    square = np.empty(16, np.uint64)
    tile, bitmap, base = 0, 0, np.int64(kept_before[-1])
    for window in range(len(live)):
        size, mixed = filler[window] + listed[window], filler[window] + partial[window]
        for start in range(base, base + size, TILE_KEYS):
            tile_starts[tile] = start
            tile += 1
        next_partial, next_whole = filler[window], mixed
        for span in range(offsets[window], offsets[window + 1]):
            first, end = np.int64(kept_before[starts[span]]), np.int64(kept_before[stops[span]])
            if _is_whole(bits, span, live, window):
                while end - first >= TILE_KEYS:
                    tile_starts[tile] = first
                    tile, first = tile + 1, first + TILE_KEYS
                for rank in range(first, end):
                    keys[base + next_whole] = keys[rank]
                    next_whole += 1
            else:
                for rank in range(first, end):
                    keys[base + next_partial] = keys[rank]
                    for word in range(words):
                        lanes[next_partial, word] = bits[span, word]
                    next_partial += 1
        # The filler repeats a key in use: a weight of zero would not hide the NaN that an unused key may hold.
        for place in range(filler[window]):
            keys[base + place] = keys[base + filler[window]]
        for word in range(words):
            for place in range(filler[window]):
                lanes[place, word] = 0
            for place in range(mixed, mixed + TILE_KEYS):
                lanes[place, word] = 0xFFFFFFFFFFFFFFFF
        for start in range(0, mixed, TILE_KEYS):
            _write_bitmap(lanes, start, square, bitmaps, bitmap)
            bitmap += 1
        base += size


@jit
def _write_bitmap(
    lanes: NDArray[np.uint64], first: int, square: NDArray[np.uint64], bitmaps: NDArray[np.uint32], bitmap: int
) -> None:
    """Bit 16h + 2j + i of the word of strip s, lane 4g + t: does row 16s + 8h + g attend to key 8j + 2t + i?"""
    for word in range(lanes.shape[1]):
        for t in range(4):
            for bit in range(16):
                square[bit] = lanes[first + bit // 2 * 8 + 2 * t + bit % 2, word]
            # Four squares of 16 keys x 16 rows lie side by side. Transpose them all by swapping ever smaller corners.
            size, corner = 8, np.uint64(0x00FF00FF00FF00FF)
            while size:
                for low in range(16):
                    if not low & size:
                        differ = (square[low] >> np.uint64(size) ^ square[low + size]) & corner
                        square[low] ^= differ << np.uint64(size)
                        square[low + size] ^= differ
                size //= 2
                corner ^= corner << np.uint64(size)
            for strip in range(4):
                shift, half = np.uint64(16 * strip), np.uint64(0xFFFF)
                for g in range(8):
                    both = square[g] >> shift & half | (square[g + 8] >> shift & half) << np.uint64(16)
                    bitmaps[bitmap, (4 * word + strip) * 32 + 4 * g + t] = both

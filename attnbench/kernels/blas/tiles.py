"""Blocks of consecutive rows, each with tiles over only the keys that its rows use."""

from typing import Any, NamedTuple

import numpy as np

from attnbench.kernels.blas.masking import Keys, Masking, as_keys, make_masking
from attnbench.masks.mask import Mask, concatenated_ranges


class Tile(NamedTuple):
    keys: Keys
    masking: Masking | None  # None for a full tile


class Block(NamedTuple):
    rows: slice
    tiles: list[Tile]
    scores: int


def keys_by_block(mask: Mask, height: int) -> Mask:
    """A mask with a row for each block: the union of the block's rows."""
    shape = -(-mask.shape[0] // height), mask.shape[1]
    return mask.cached_plan(
        ("keys by block", height), lambda: Mask.from_runs(shape, mask.run_rows() // height, mask.starts, mask.stops)
    )


def count_scores(mask: Mask, height: int) -> int:
    """How many scores the tiles hold, kept or not."""
    heights = np.minimum(height, mask.shape[0] - np.arange(0, mask.shape[0], height))
    return int(keys_by_block(mask, height).degrees @ heights)


def plan_blocks(mask: Mask, height: int, width: int, dtype: np.dtype[Any]) -> list[Block]:
    unions, blocks = keys_by_block(mask, height), []
    maskings: dict[str, Masking] = {}  # banded and causal masks repeat a few tiles, which then stay in cache
    for index, first_row in enumerate(range(0, mask.shape[0], height)):
        rows = slice(first_row, min(first_row + height, mask.shape[0]))
        block, union = mask.take_rows(np.arange(rows.start, rows.stop)), unions.take_rows(np.array([index]))
        keys = concatenated_ranges(union.starts, union.stops - union.starts)
        starts = np.searchsorted(keys, block.starts)
        block = Mask((block.shape[0], max(1, len(keys))), block.offsets, starts, starts + block.stops - block.starts)
        partly_kept, run_rows, tiles = block.key_degrees < block.shape[0], block.run_rows(), []
        count = -(-len(keys) // width)
        for first, end in ((len(keys) * i // count, len(keys) * (i + 1) // count) for i in range(count)):
            masking = None
            if partly_kept[first:end].any():
                part = Mask.from_runs((block.shape[0], end - first), run_rows, starts - first, block.stops - first)
                if part.digest not in maskings:
                    maskings[part.digest] = make_masking(part, dtype, np)
                masking = maskings[part.digest]
            tiles.append(Tile(as_keys(keys[first:end], np), masking))
        blocks.append(Block(rows, tiles, block.shape[0] * len(keys)))
    return blocks

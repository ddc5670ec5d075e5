"""Patterns made of square blocks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.masks.mask import Mask
from attnbench.masks.patterns.bands import dense, window
from attnbench.masks.patterns.frame import Frame, one_of
from attnbench.masks.patterns.global_tokens import global_tokens
from attnbench.masks.patterns.scattered import random as random_entries
from attnbench.masks.patterns.scattered import sample

_FIXED_SHARE = 5 / 8  # of BigBird's usual 8 blocks a row, the window and the global tokens take 5


def block(frame: Frame, size: int = 64, density: float | None = None, seed: int = 0) -> Mask:
    if density is None:
        first = frame.positions() // size * size
        mask = Mask.from_ranges(frame, first, first + size)
        mask.rule = frame.rule(_in_same_block, size)
        return mask
    chosen = random_entries(_coarse(frame, size), density, seed=seed)
    return _enlarged(frame, chosen, size, shift=0)


def bigbird(
    frame: Frame,
    block: int | None = None,
    radius: int | None = None,
    globals: int | None = None,
    random: int | None = None,
    sparsity: float | None = None,
    seed: int = 0,
) -> Mask:
    one_of(required=False, random=random, sparsity=sparsity)
    frame.require_positions()
    square = Frame(frame.n, frame.n)

    def fixed_blocks(size: int) -> Mask:
        coarse = _coarse(square, size)
        return window(coarse, 1 if radius is None else radius) | global_tokens(
            coarse, 1 if globals is None else globals
        )

    size = block or 64
    if sparsity is None:
        fixed = fixed_blocks(size)
        side = fixed.shape[0]
        drawn = sample(dense(Frame(side, side)), side * min(3 if random is None else random, side), seed)
    else:
        wanted = (1 - sparsity) * frame.n**2
        while not block and size > 1 and fixed_blocks(size).nnz * size**2 > _FIXED_SHARE * wanted:
            size //= 2
        fixed = fixed_blocks(size)
        total = fixed.shape[0] ** 2
        if (missing := round((1 - sparsity) * total) - fixed.nnz) < 0:
            raise InputError(
                f"the window and the global tokens alone bring the sparsity down to {1 - fixed.nnz / total:.4g}: "
                "lower sparsity=, block=, radius= or globals="
            )
        drawn = sample(~fixed, missing, seed)
    return _enlarged(frame, fixed | drawn, size, shift=frame.n - frame.m)


def _coarse(frame: Frame, size: int) -> Frame:
    return Frame(-(-frame.m // size), -(-frame.n // size))


def _enlarged(frame: Frame, blocks: Mask, size: int, shift: int) -> Mask:
    """Each entry of `blocks` as a square of this size, without the first `shift` rows."""
    frame.require_runs(len(blocks.starts) * min(size, frame.m))
    starts, stops = (np.minimum(x * np.int64(size), frame.n) for x in (blocks.starts, blocks.stops))
    mask = Mask((blocks.shape[0], frame.n), blocks.offsets, starts, stops).take_rows(
        (np.arange(frame.m) + shift) // size
    )
    mask.rule = frame.rule(_in_chosen_block, blocks, size, frame.n - frame.m - shift)
    return mask


def _in_same_block(position: Any, key: Any, size: int) -> Any:
    return position // size == key // size


def _in_chosen_block(position: Any, key: Any, chosen: Callable[[Any, Any], Any], size: int, origin: int) -> Any:
    return chosen((position - origin) // size, key // size)

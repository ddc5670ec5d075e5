"""Patterns in which a few tokens see, and are seen by, all the others."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.mask import Mask
from attnbench.masks.patterns.bands import window
from attnbench.masks.patterns.frame import Frame, one_of


def global_tokens(
    frame: Frame,
    count: int | None = None,
    every: int | None = None,
    tokens: tuple[int, ...] | None = None,
    sparsity: float | None = None,
) -> Mask:
    one_of(count=count, every=every, tokens=tokens, sparsity=sparsity)
    if sparsity is not None:
        return frame.nearest(sparsity, lambda count: global_tokens(frame, count))
    if count is not None:
        position = frame.positions()
        mask = Mask.from_ranges(frame, 0, np.where((position >= 0) & (position < count), frame.n, count))
        mask.rule = frame.rule(_either_is_early, count)
        return mask
    frame.require_positions()
    chosen = np.zeros(frame.n, bool)
    if tokens is None:
        chosen[::every] = True
    elif max(tokens) >= frame.n:
        raise InputError(f"tokens count from 0, so the last is {frame.n - 1}, not {max(tokens)}")
    else:
        chosen[list(tokens)] = True
    columns = Mask.from_dense(chosen[None])
    mask = frame.from_runs(
        len(columns.starts),
        lambda at: (np.where(chosen[at], 0, columns.starts), np.where(chosen[at], frame.n, columns.stops)),
    )
    mask.rule = frame.rule(_either_is_chosen, chosen) if every is None else frame.rule(_either_is_in_step, every)
    return mask


def longformer(
    frame: Frame,
    radius: int = 256,
    globals: int | None = None,
    every: int | None = None,
    tokens: tuple[int, ...] | None = None,
) -> Mask:
    one_of(required=False, globals=globals, every=every, tokens=tokens)
    count = 1 if globals is None and every is None and tokens is None else globals
    return window(frame, radius) | global_tokens(frame, count, every, tokens)


def _either_is_early(position: Any, key: Any, count: int) -> Any:
    return ((position >= 0) & (position < count)) | (key < count)


def _either_is_in_step(position: Any, key: Any, every: int) -> Any:
    return (position % every == 0) | (key % every == 0)


def _either_is_chosen(position: Any, key: Any, chosen: NDArray[np.bool_]) -> Any:
    return chosen[position] | chosen[key]

"""Patterns that follow the diagonal."""

from typing import Any

import numpy as np

from attnbench.masks.mask import Mask
from attnbench.masks.patterns.frame import Frame, one_of


def dense(frame: Frame) -> Mask:
    mask = Mask.from_ranges(frame, 0, frame.n)
    mask.rule = frame.rule(_anywhere)
    return mask


def causal(frame: Frame) -> Mask:
    mask = Mask.from_ranges(frame, 0, frame.positions() + 1)
    mask.rule = frame.rule(_not_later)
    return mask


def prefix(frame: Frame, length: int) -> Mask:
    mask = Mask.from_ranges(frame, 0, np.maximum(frame.positions() + 1, length))
    mask.rule = frame.rule(_in_prefix_or_not_later, length)
    return mask


def window(
    frame: Frame,
    radius: int | None = None,
    left: int | None = None,
    right: int | None = None,
    sparsity: float | None = None,
) -> Mask:
    one_of(radius=radius, **({"right": right} if left is None else {"left": left}), sparsity=sparsity)
    if sparsity is not None:
        return frame.nearest(sparsity, lambda radius: window(frame, radius))
    before, after = (left or 0, right or 0) if radius is None else (radius, radius)
    mask = Mask.from_ranges(frame, frame.positions() - before, frame.positions() + after + 1)
    mask.rule = frame.rule(_within, before, after)
    return mask


def dilated(frame: Frame, radius: int, dilation: int = 2) -> Mask:
    if dilation == 1:
        return window(frame, radius)
    reach = radius // dilation * dilation
    most = min(2 * reach, frame.n - 1) // dilation + 1

    def runs(position: Any) -> tuple[Any, Any]:
        keys = np.maximum(position - reach, position % dilation) + np.arange(most) * dilation
        return keys, keys + (keys <= position + reach)

    mask = frame.from_runs(most, runs)
    mask.rule = frame.rule(_within_and_in_step, radius, dilation)
    return mask


def _anywhere(position: Any, key: Any) -> Any:
    return key >= 0


def _not_later(position: Any, key: Any) -> Any:
    return key <= position


def _in_prefix_or_not_later(position: Any, key: Any, length: int) -> Any:
    return (key < length) | (key <= position)


def _within(position: Any, key: Any, before: int, after: int) -> Any:
    return abs(position - key) <= before if before == after else (position - key <= before) & (key - position <= after)


def _within_and_in_step(position: Any, key: Any, radius: int, dilation: int) -> Any:
    return (abs(position - key) <= radius) & ((position - key) % dilation == 0)

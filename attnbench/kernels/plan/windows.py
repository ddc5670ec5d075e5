"""The window plan: choosing which rows share a window, from samples, before paying for the whole plan."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.plan.growth import grown_order
from attnbench.kernels.plan.orders import simple_orders
from attnbench.kernels.plan.spans import Windows, find_spans, in_windows, sum_over_rows
from attnbench.masks.mask import Mask

__all__ = ["Sample", "Windows", "estimate_fill", "is_grown", "plan_windows", "sample_windows"]

_FULL_ENOUGH = 0.85  # no other order is tried
_WORTH_GROWING = 0.7
_GAIN = 1.04  # reordered rows are read and written out of order, so a new order must gain this much
_GROWTH_GAIN = 1.15  # the first windows to grow are the best ones
_LEAST_SHARING = 3  # rows for each key; below this single rows win anyway
_LEAST_SHORT_FILL = 0.6  # the same bound, for the row kernel's own windows
_GROWTH_STEPS = 24  # for each entry
_LEAST_SAMPLE = 24  # windows


class Sample(NamedTuple):
    """Some windows of a plan. `weights @ x` estimates the whole plan's sum of any number x for each window."""

    windows: Windows
    weights: NDArray[np.float64]
    fill: float


class _Grouping(NamedTuple):
    sample: Sample
    rows: NDArray[np.int32]  # the best simple order
    grow: bool  # whether the sample is of grown windows, which did better


def plan_windows(mask: Mask, height: int) -> Windows:
    """The whole plan for windows of `height` rows, 128 at most. It is kept with the mask."""

    def build() -> Windows:
        _, rows, grow = _grouping(mask, height)
        if grow:
            grown = grown_order(mask, height, mask.shape[0], _GROWTH_STEPS * mask.nnz)
            left = np.ones(mask.shape[0], bool)
            left[grown] = False
            grown_rows = in_windows(np.concatenate([grown, np.flatnonzero(left)]), height)
            rows = max(rows, grown_rows, key=lambda rows: _sample(mask, rows).fill)
        return find_spans(mask, rows)

    return mask.cached(("windows", height), build)


def sample_windows(mask: Mask, height: int) -> Sample:
    return _grouping(mask, height).sample


def is_grown(mask: Mask, height: int) -> bool:
    """Whether windows are grown from the keys that rows share, so that their rows come in no regular order."""
    return _grouping(mask, height).grow


def estimate_fill(mask: Mask, height: int) -> float:
    """About what `plan_windows(mask, height).fill` is, at a fraction of its cost."""
    return sample_windows(mask, height).fill


def _grouping(mask: Mask, height: int) -> _Grouping:
    return mask.cached(("grouping", height), lambda: _choose_grouping(mask, height))


def _choose_grouping(mask: Mask, height: int) -> _Grouping:
    best = None
    for order in simple_orders(mask, height):
        sample = _sample(mask, rows := in_windows(order, height))
        if best is None or sample.fill > _GAIN * best.sample.fill:
            best = _Grouping(sample, rows, grow=False)
        if best.sample.fill > _FULL_ENOUGH:
            break
    assert best is not None
    if 0 < best.sample.fill < _WORTH_GROWING and len(best.rows) > 1:
        count = height * max(2, min(len(best.rows) // 16, 4 * _LEAST_SAMPLE))
        trial = grown_order(mask, height, count, 2 * mask.nnz)
        windows = find_spans(mask, in_windows(trial, height))
        if (
            windows.fill > max(_GROWTH_GAIN * best.sample.fill, min(_LEAST_SHARING / height, _LEAST_SHORT_FILL))
            and len(trial) >= height
        ):
            weights = np.full(len(windows.rows), mask.nnz / mask.degrees[trial].sum())
            return _Grouping(Sample(windows, weights, windows.fill), best.rows, grow=True)
    return best


def _sample(mask: Mask, rows: NDArray[np.int32]) -> Sample:
    """Windows are drawn in proportion to their entries, so that the few heavy ones are never missed."""
    wanted = max(_LEAST_SAMPLE, len(rows) * mask.nnz // (32 * len(mask.starts) + 1))
    weights: NDArray[Any] = np.ones(len(rows))
    if wanted < len(rows) and mask.nnz:
        entries = sum_over_rows(mask.degrees, rows)
        draws = (np.arange(wanted) + np.random.default_rng(0).random(wanted)) * (mask.nnz / wanted)
        drawn, times = np.unique(np.searchsorted(np.cumsum(entries), draws, side="right"), return_counts=True)
        rows, weights = rows[drawn], times * (mask.nnz / wanted) / entries[drawn]
    windows = find_spans(mask, rows)
    return Sample(windows, weights, mask.nnz / max(1.0, float(weights @ windows.key_counts) * rows.shape[1]))

"""Choosing between tiles, rows, and tiles for a mask's dense part with rows for the rest."""

import math
from dataclasses import replace

import numpy as np

from attnbench.kernels.cpu.costs import (
    RowCosts,
    TileCosts,
    blocked_if_cheaper,
    heights,
    row_costs,
    short_heights,
    tile_costs,
)
from attnbench.kernels.cpu.schedule import Parts, Work
from attnbench.kernels.plan.division import divide, loose_entries
from attnbench.kernels.plan.locality import Locality, locality_of
from attnbench.kernels.plan.windows import is_grown, plan_windows, sample_windows
from attnbench.masks.mask import Mask

_MIXING_GAIN = 1.05  # a mix has more stages to wait for, so it must promise this much
_CLEAR_MIX = 0.7  # of the cost of either kernel alone: the mask then has both a dense part and a scattered one
_SCATTERED_AMONG_NEAR = 1.2  # short windows are priced by the dense part's locality, but wait for the scattered keys
_BACKWARD_CYCLES_A_BYTE = 0.008  # of dK and dV, to which each key adds; in the forward pass's cycles
# Windows cannot take two backward passes, as single rows do. They lose most where their rows are out of order.
_ONE_PASS, _ONE_PASS_IF_GROWN = 1.16, 1.35
_NARROWING_IN_USES = 8  # a key's sums that are wider than its gradients cost this many additions to clear and write out


def choose_rows(mask: Mask, work: Work, height: int | None = None) -> Parts:
    height = height or _best_for_rows(mask, work, math.inf)[1]
    if height > 1:
        return Parts(plan_windows(mask, height), None)
    return Parts(None, (np.arange(mask.shape[0]), *mask.csr()))


def choose_tiles(mask: Mask, work: Work, height: int | None = None) -> Parts:
    height = height or min(heights(work.variant), key=lambda height: _cost_of_tiles(mask, work, height))
    return Parts(plan_windows(mask, height), None)


def choose_best(mask: Mask, work: Work) -> Parts:
    # What tiles leave over is scattered, however local the whole mask is.
    leftover = max(_row_costs(work, 1, locality_of(mask)), _row_costs(work, 1, None))
    may_mix = not work.variant.edge_bias  # which is read in the order of a row's keys, so by one kernel
    cost, height, mix = _cost_of_rows(mask, work, 1), 0, False
    for tried in heights(work.variant):
        tile = _tile_costs(work, tried)
        if _cost_when_full(mask, tried, *tile) < cost:
            cost, height, mix = min((cost, height, mix), (_cost_of_tiles(mask, work, tried), tried, False))
            if may_mix:
                sample = sample_windows(mask, tried)
                mixed = _MIXING_GAIN * float(sample.weights @ divide(sample.windows, *tile, *leftover).costs)
                cost, height, mix = min((cost, height, mix), (_in_one_pass(mixed, mask, work, tried), tried, True))
    cost_of_rows, row_height = _best_for_rows(mask, work, cost)
    if mix and cost < _CLEAR_MIX * min(_cost_of_rows(mask, work, 1), _cost_of_tiles(mask, work, height)):
        cost_of_rows *= _SCATTERED_AMONG_NEAR
    if cost_of_rows <= cost:
        return choose_rows(mask, work, row_height)

    windows = plan_windows(mask, height)
    was_sampled_well = windows.fill > 0.9 * sample_windows(mask, height).fill
    if was_sampled_well and not mix:
        return Parts(windows, None)
    # A sample of grown windows can promise far too much, so the whole plan is priced again.
    tile = _tile_costs(work, height)
    division = divide(windows, *tile, *leftover) if may_mix else None
    cost = _MIXING_GAIN * division.costs.sum() if division else (tile.key * windows.key_counts + tile.window).sum()
    if _in_one_pass(cost, mask, work, height) > cost_of_rows:
        return choose_rows(mask, work, row_height)
    return Parts(division.tiled(windows), loose_entries(windows, division)) if division else Parts(windows, None)


def _best_for_rows(mask: Mask, work: Work, to_beat: float) -> tuple[float, int]:
    """The row kernel's lowest cost, and its height. A height is not sampled if it cannot get below `to_beat`."""
    best = _cost_of_rows(mask, work, 1), 1
    for height in short_heights(work.variant)[1:]:
        if _cost_when_full(mask, height, *_row_costs(work, height, locality_of(mask))[:2]) < min(best[0], to_beat):
            if (cost := _cost_of_rows(mask, work, height)) >= best[0]:
                break  # taller windows fill no better
            best = cost, height
    return best


def _row_costs(work: Work, height: int, locality: Locality | None) -> RowCosts:
    variant = replace(work.variant, lanes=height)
    if work.backward:  # where blocks of keys do not pay
        costs = row_costs(variant, work.d, work.dv, locality)
        return costs._replace(entry=costs.entry + _cost_of_sums(work))
    variant = blocked_if_cheaper(variant, work.d, work.dv, locality) if locality else variant
    return row_costs(variant, work.d, work.dv, locality)


def _tile_costs(work: Work, height: int) -> TileCosts:
    costs = tile_costs(replace(work.variant, lanes=height), work.d, work.dv)
    return costs._replace(key=costs.key + _cost_of_sums(work)) if work.backward else costs


def _cost_of_sums(work: Work) -> float:
    return _BACKWARD_CYCLES_A_BYTE * (work.d + work.dv) * work.variant.real_bytes


def _in_one_pass(cost: float, mask: Mask, work: Work, height: int) -> float:
    """The cost of windows of this height, as it compares with that of single rows."""
    if not work.backward:
        return cost
    narrowing = _NARROWING_IN_USES * mask.shape[1] * _cost_of_sums(work) if work.variant.stored_bytes < 4 else 0
    return cost * (_ONE_PASS_IF_GROWN if is_grown(mask, height) else _ONE_PASS) + narrowing


def _cost_of_rows(mask: Mask, work: Work, height: int) -> float:
    key, window, _ = _row_costs(work, height, locality_of(mask))
    if height == 1:
        return _cost_when_full(mask, height, key, window)
    if is_grown(mask, height):  # then fetching a row costs as much as one more key would
        window += height * _row_costs(work, 1, locality_of(mask)).entry
    return _in_one_pass(_sampled_cost(mask, height, key, window), mask, work, height)


def _cost_of_tiles(mask: Mask, work: Work, height: int) -> float:
    return _in_one_pass(_sampled_cost(mask, height, *_tile_costs(work, height)), mask, work, height)


def _cost_when_full(mask: Mask, height: int, key: float, window: float) -> float:
    return (key * mask.nnz + window * mask.shape[0]) / height


def _sampled_cost(mask: Mask, height: int, key: float, window: float) -> float:
    windows, weights, _ = sample_windows(mask, height)
    return float(key * (weights @ windows.key_counts) + window * -(-mask.shape[0] // height))

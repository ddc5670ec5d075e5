"""Choosing between tiles, rows, and tiles for a mask's dense part with rows for the rest."""

import math
from dataclasses import replace

import numpy as np

from attnbench.kernels.cpu.costs import RowCosts, TileCosts, heights, row_costs, tile_costs
from attnbench.kernels.cpu.schedule import Parts, Work
from attnbench.kernels.plan.division import divide, loose_entries
from attnbench.kernels.plan.locality import locality_of
from attnbench.kernels.plan.windows import plan_windows, sample_windows
from attnbench.masks.mask import Mask

_MIXING_GAIN = 1.15  # a mix has more stages to wait for, so it must promise this much
_BACKWARD_ENTRY = 1.2


def choose_rows(mask: Mask, work: Work, height: int | None = None) -> Parts:
    if height and height > 1:
        return Parts(plan_windows(mask, height), None)
    return Parts(None, (np.arange(mask.shape[0]), *mask.csr()))


def choose_tiles(mask: Mask, work: Work, height: int | None = None) -> Parts:
    height = height or min(heights(work.variant), key=lambda height: _cost_of_tiles(mask, work, height))
    return Parts(plan_windows(mask, height), None)


def choose_best(mask: Mask, work: Work) -> Parts:
    m = mask.shape[0]
    by_rows = row_costs(work.variant, work.d, work.dv, locality_of(mask))
    # What tiles leave over is scattered, however local the whole mask is.
    leftover: RowCosts = max(by_rows, row_costs(work.variant, work.d, work.dv))
    if work.backward:  # each entry also adds to rows of dK and dV, which leave no room in the first cache
        by_rows = leftover = leftover._replace(entry=_BACKWARD_ENTRY * leftover.entry)
    cost_of_rows = by_rows.entry * mask.nnz + by_rows.row * m

    cost, height, mix = cost_of_rows, 0, False
    for tried in heights(work.variant):
        tile = _tile_costs(work, tried)
        if (tile.key * mask.nnz + tile.window * m) / tried < cost:  # else not even a perfect fill could win
            sample = sample_windows(mask, tried)
            mixed = (
                math.inf
                if work.variant.edge_bias
                else _MIXING_GAIN * sample.weights @ divide(sample.windows, *tile, *leftover).costs
            )
            options = (_cost_of_tiles(mask, work, tried), tried, False), (float(mixed), tried, True)
            cost, height, mix = min((cost, height, mix), *options)
    if not height:
        return choose_rows(mask, work)

    windows = plan_windows(mask, height)
    # An edge bias is read in the order of a row's keys, so one kernel must have them all.
    if work.variant.edge_bias:
        return Parts(windows, None)
    if not mix and windows.fill > 0.9 * sample_windows(mask, height).fill:  # the sample was right
        return Parts(windows, None)
    division = divide(windows, *_tile_costs(work, height), *leftover)
    if _MIXING_GAIN * division.costs.sum() > cost_of_rows:
        return choose_rows(mask, work)
    return Parts(division.tiled(windows), loose_entries(windows, division))


def _tile_costs(work: Work, height: int) -> TileCosts:
    return tile_costs(replace(work.variant, lanes=height), work.d, work.dv)


def _cost_of_tiles(mask: Mask, work: Work, height: int) -> float:
    (windows, weights, _), costs = sample_windows(mask, height), _tile_costs(work, height)
    return float(costs.key * (weights @ windows.key_counts) + costs.window * -(-mask.shape[0] // height))

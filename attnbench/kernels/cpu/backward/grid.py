"""Dividing a unit's work into even jobs: its keys into bands, and each band's rows into parts.

More bands split more rows, whose dQ then goes through partials. More row parts need more copies of dK and dV.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.backward.items import Items, total_cost
from attnbench.kernels.cpu.schedule import Work

_MOST_JOBS_PER_THREAD = 4
_LAST_JOB_LATE = 0.25  # of a job's time: threads do not finish together
_NEARLY_AS_FAST = 1.02
_MEMORY_CYCLES = 0.5  # for each byte of a partial or a copy: writing it, and reading it back
_LONGEST_JOB = 1e9  # cycles; Ctrl-C is seen between jobs
_SAMPLED_ITEMS = 512


class Grid(NamedTuple):
    edges: NDArray[np.int64]  # band b is keys `edges[b]:edges[b + 1]`
    row_parts: int
    rounds: int = 1  # a long row part takes this many jobs, one after another

    @property
    def bands(self) -> int:
        return len(self.edges) - 1

    @property
    def cells(self) -> int:
        """The jobs of a unit that may run at once."""
        return self.bands * self.row_parts


class _Option(NamedTuple):
    grid: Grid
    cycles: float
    extra_bytes: float


def choose_grid(all_items: Sequence[Items], n: int, repeats: float, work: Work, may_cut_rows: bool) -> Grid:
    """The least memory among the fastest. A unit goes through `all_items` `repeats` times on average."""
    cost, grid = repeats * total_cost(all_items), Grid(np.array([0, n]), 1)
    most = _MOST_JOBS_PER_THREAD * work.threads // work.units
    if work.threads > 1 and most > 1:
        spent, options = np.cumsum(sum(_cost_by_key(items, n) for items in all_items)), []
        for bands in range(1, most + 1):
            edges = np.unique([0, *np.searchsorted(spent, spent[-1] * np.arange(1, bands) / bands) + 1, n])
            cuts = [(repeats * _cuts(items, edges), items) for items in all_items]
            cut_cost = sum(count * items.item_cost for count, items in cuts)
            partials = sum(count * items.rows.shape[1] for count, items in cuts)
            for row_parts in range(1, most // bands + 1 if may_cut_rows else 2):
                options.append(_price(Grid(edges, row_parts), cost + cut_cost, partials, work))
        enough = _NEARLY_AS_FAST * min(option.cycles for option in options)
        grid = min((option for option in options if option.cycles <= enough), key=lambda x: x.extra_bytes).grid
    return grid._replace(rounds=int(cost / grid.cells / _LONGEST_JOB) + 1)


def _price(grid: Grid, cost: float, partials: float, work: Work) -> _Option:
    copied_keys = int(grid.edges[-1]) * grid.row_parts if grid.row_parts > 1 else 0
    extra_bytes = (partials * work.d + copied_keys * (work.d + work.dv)) * work.variant.real_bytes
    turns = -(-work.units * grid.cells // work.threads) + _LAST_JOB_LATE
    return _Option(grid, turns * (cost + _MEMORY_CYCLES * extra_bytes) / grid.cells, extra_bytes)


def _cost_by_key(items: Items, n: int) -> NDArray[np.float64]:
    opened, closed = (np.bincount(ends, minlength=n + 1)[:n] for ends in (items.starts, items.stops))
    return items.key_cost * np.cumsum(opened - closed)


def _cuts(items: Items, edges: NDArray[np.int64]) -> float:
    """About how many times these edges cut an item."""
    sampled = np.arange(0, len(items.rows), -(-len(items.rows) // _SAMPLED_ITEMS))
    first, end = items.offsets[sampled], items.offsets[sampled + 1]
    first, end = first[first < end], end[first < end]
    cuts = np.searchsorted(edges, items.stops[end - 1]) - np.searchsorted(edges, items.starts[first], "right")
    if not items.are_tiles:
        cuts = np.minimum(cuts, end - first - 1)
    return float(cuts.sum()) * len(items.rows) / len(sampled)

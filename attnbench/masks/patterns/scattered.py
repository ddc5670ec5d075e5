"""Patterns whose entries are drawn at random."""

from copy import copy
from functools import partial

import numpy as np

from attnbench.masks.cells import lookup_rule
from attnbench.masks.mask import Mask
from attnbench.masks.patterns.bands import dense
from attnbench.masks.patterns.frame import Frame, one_of
from attnbench.memory import require_memory


def random(frame: Frame, density: float | None = None, sparsity: float | None = None, seed: int = 0) -> Mask:
    one_of(density=density, sparsity=sparsity)
    share = 1 - (sparsity or 0) if density is None else density
    return _with_lookup(sample(dense(frame), round(share * frame.m * frame.n), seed))


def powerlaw(frame: Frame, degree: int = 16, exponent: float = 0.7, seed: int = 0) -> Mask:
    frame.require_positions()
    edges = frame.n * degree // 2
    require_memory(56 * edges + 48 * frame.n, f"a graph of {edges:,} edges")
    rng = np.random.default_rng(seed)
    weights = rng.permutation(np.arange(1.0, frame.n + 1) ** -exponent)
    counts = rng.multinomial(edges, weights / weights.sum(), size=2)
    ends = np.repeat(np.tile(np.arange(frame.n, dtype=np.int32), 2), counts.ravel())
    rng.shuffle(ends[edges:])  # place i is joined to place -1 - i
    graph = Mask.from_entries((frame.n, frame.n), ends, ends[::-1])
    return _with_lookup(graph.slice_rows(frame.n - frame.m, frame.n))


def sample(allowed: Mask, count: int, seed: int) -> Mask:
    """Exactly `count` of the entries of `allowed`, each as likely as any other."""
    if 2 * count > allowed.nnz:
        return allowed & ~sample(allowed, allowed.nnz - count, seed)
    Frame(*allowed.shape).require_runs(count)
    rng = np.random.default_rng(seed)
    entries_before = np.concatenate(([0], np.cumsum(allowed.degrees)))

    def build(first: int, end: int) -> Mask:
        part = allowed.slice_rows(first, end)
        drawn_before, drawn_after = (count * int(entries_before[row]) // max(allowed.nnz, 1) for row in (first, end))
        ranks = np.sort(rng.choice(part.nnz, drawn_after - drawn_before, replace=False, shuffle=False))
        ends = np.cumsum(part.stops - part.starts, dtype=np.int64)
        run = np.searchsorted(ends, ranks, side="right")
        return Mask.from_entries(part.shape, part.run_rows()[run], part.stops[run] - (ends[run] - ranks))

    return Mask.from_row_blocks(allowed.shape, count, build)


def _with_lookup(mask: Mask) -> Mask:
    """So that the other terms of a composed pattern keep their formulas."""
    mask.rule = partial(lookup_rule, copy(mask))  # a copy shares the arrays, and makes no reference cycle
    return mask

"""SDPA's additive mask: the mask and the padding, with ALiBi, the bias and the edge bias added."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attnbench.kernels.peers.bridge import Bridge
from attnbench.kernels.peers.mask_forms import kept_table, table_bytes, table_shape
from attnbench.kernels.plan.head_slices import edge_entries
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_ALIGNMENT = 16  # keys in a row; otherwise the memory-efficient backend pads a copy of the mask in every call


def has_additive_terms(problem: Problem) -> bool:
    return bool(problem.bias or problem.edge_bias or problem.alibi)


def additive_bytes(problem: Problem) -> int:
    size = table_bytes(table_shape(problem), problem.dtype.summed.itemsize)
    copies = int(problem.alibi) + int(bool(problem.bias or problem.edge_bias))
    return size + copies * table_bytes(_sum_shape(problem), problem.dtype.summed.itemsize)


def _sum_shape(problem: Problem) -> tuple[int, ...]:
    shapes: list[tuple[int, ...]] = [table_shape(problem)]
    if problem.bias:
        shapes.append(problem.bias.shape)
    if problem.edge_bias:
        shapes.append((problem.edge_bias.heads, problem.m, 1))
    if problem.alibi:
        shapes.append((problem.heads, problem.m, 1))
    return np.broadcast_shapes(*shapes)


class AdditiveMask:
    def __init__(self, problem: Problem, bridge: Bridge) -> None:
        bridge.require_memory(additive_bytes(problem), f"a dense {problem.m:,} x {problem.n:,} mask")
        self._problem, self._bridge = problem, bridge
        # The CPU's kernel also takes a wider type than Q's, which keeps the terms' precision.
        self._dtype = bridge.summed if bridge.device == "cpu" and has_additive_terms(problem) else bridge.stored
        kept = kept_table(problem)
        self._fixed = self._zeros(kept.shape).masked_fill_(bridge.table(~kept), -np.inf)
        empty_rows = np.asarray(~kept.any(axis=3))
        self.empty_rows = bridge.table(empty_rows) if empty_rows.any() else None
        if problem.edge_bias:
            (group,) = problem.mask_groups
            self._entries = bridge.table(edge_entries(problem, group))
            rows, keys = np.repeat(np.arange(problem.m), group.mask.degrees), group.mask.csr()[1].astype(np.int64)
            self._places = Ellipsis, bridge.table(rows), bridge.table(keys)

    def _zeros(self, shape: tuple[int, ...]) -> Any:
        padded = (*shape[:3], -(-shape[3] // _ALIGNMENT) * _ALIGNMENT)
        return self._bridge.torch.zeros(padded, dtype=self._dtype, device=self._bridge.device)[..., : shape[3]]

    def bind(self, tensors: Tensors) -> tuple[Any, Callable[[], None]]:
        """The mask, and what brings it up to date with the terms in each call."""
        problem, torch, shape = self._problem, self._bridge.torch, _sum_shape(self._problem)
        base = self._zeros(shape) if problem.alibi else self._fixed.expand(shape)
        total = self._zeros(shape) if problem.bias or problem.edge_bias else base
        slopes_used = torch.full_like(tensors.slopes, np.nan) if problem.alibi else None

        def update() -> None:
            # A model builds its ALiBi table once, so it is built again only if the slopes change.
            if slopes_used is not None and not torch.equal(slopes_used, tensors.slopes):
                base.copy_(self._fixed - slopes_used.copy_(tensors.slopes)[:, None, None] * self._distances())
            if problem.bias:
                torch.add(base, tensors.bias, out=total)
            if problem.edge_bias:
                others = (total if problem.bias else base)[self._places]
                total[self._places] = (others + tensors.edge_bias.index_select(1, self._entries)).to(self._dtype)

        if problem.edge_bias:
            total.fill_(-np.inf)
        update()
        return total, update

    def _distances(self) -> Any:
        m, n, arange, device = self._problem.m, self._problem.n, self._bridge.torch.arange, self._bridge.device
        keys, diagonal = (arange(first, n, dtype=self._bridge.summed, device=device) for first in (0, n - m))
        return (keys - diagonal[:, None]).abs_()

"""Cutting a problem into stacks of heads that share one mask, with the keys that they never use left out.

A matrix product turns a weight of zero times NaN into NaN, so such keys are dropped and not merely masked. That also
makes padded keys free.
"""

from collections.abc import Iterator
from itertools import product
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors


class Stack(NamedTuple):
    """Views indexed (batch, KV head, head within the group, position, channel); K and V broadcast over the group."""

    q: Any
    k: Any
    v: Any
    out: Any

    @property
    def heads(self) -> int:
        return int(np.prod(self.q.shape[:3]))

    def split(self, most_heads: int) -> Iterator["Stack"]:
        """The same heads, in stacks of at most this many."""
        ranges: list[list[slice]] = []
        for size in self.q.shape[2::-1]:
            step = max(1, min(size, most_heads))
            ranges.insert(0, [slice(first, first + step) for first in range(0, size, step)])
            most_heads //= size
        return (self.select(*box) for box in product(*ranges))

    def select(self, items: slice, kv_heads: slice, members: slice) -> "Stack":
        box = items, kv_heads, members
        return Stack(self.q[box], self.k[box[:2]], self.v[box[:2]], self.out[box])

    def keys_and_values(self, keys: Any, dtype: np.dtype[Any]) -> tuple[Any, Any]:
        """K and V as BLAS needs them. This reads their values, so it belongs in the timed call."""
        k, v = (x if keys is None else x.take(keys, axis=3) for x in (self.k, self.v))
        return k.astype(dtype, copy=False), v.astype(dtype, copy=False)


class Part(NamedTuple):
    stack: Stack
    keys: Any  # the keys in use, or None for all
    mask: Mask | None  # over those keys; None when there are none


def split_problem(problem: Problem, tensors: Tensors, xp: ModuleType) -> Iterator[Part]:
    def grouped(x: Any) -> Any:
        return x.reshape(problem.batch, problem.kv_heads, -1, *x.shape[2:])  # splitting an axis never copies

    whole, everything = Stack(*map(grouped, tensors[:4])), slice(None)
    paddings: list[tuple[slice, NDArray[np.bool_] | None]] = [(everything, None)]
    if problem.key_padding is not None:
        paddings = [(slice(item, item + 1), padded) for item, padded in enumerate(problem.key_padding)]
    for (items, padded), (mask, heads) in product(paddings, problem.heads_by_mask.items()):
        keys, compact = _without_idle_keys(mask, padded)
        keys = None if keys is None else xp.asarray(keys)
        if len(heads) == problem.heads:
            yield Part(whole.select(items, everything, everything), keys, compact)
            continue
        for kv_head, member in (divmod(head, problem.group) for head in heads):
            yield Part(whole.select(items, slice(kv_head, kv_head + 1), slice(member, member + 1)), keys, compact)


def _without_idle_keys(mask: Mask, padded: NDArray[np.bool_] | None) -> tuple[NDArray[np.intp] | None, Mask | None]:
    used = mask.key_degrees > 0 if padded is None else (mask.key_degrees > 0) & ~padded
    if used.all():
        return None, mask
    if not used.any():
        return None, None

    def compact() -> Mask:
        before = np.concatenate(([0], np.cumsum(used)))
        return Mask.from_runs((mask.shape[0], before[-1]), mask.run_rows(), before[mask.starts], before[mask.stops])

    return np.flatnonzero(used), mask.cached("without idle keys", compact) if padded is None else compact()

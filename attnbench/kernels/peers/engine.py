"""What the CPU inference engines share. Their operators take whole contiguous arrays, and at most a dense mask."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.disturbance import wait_until_idle
from attnbench.kernels.impractical import too_large
from attnbench.kernels.peers.base import Bind, Call, Peer, Way
from attnbench.kernels.peers.mask_forms import (
    UnmaskedItems,
    causal_window,
    describe_unmasked,
    is_table_cheap,
    kept_table,
    table_bytes,
    table_shape,
    unmasked_items,
    uses_every_key,
)
from attnbench.memory import aligned_empty, require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.source_files import library_version
from attnbench.stages import stage

Array = NDArray[Any]
_SPIN_SECONDS = 0.1


class Masking(NamedTuple):
    """At most one of these is set."""

    is_causal: bool = False  # top-left
    window: int | None = None  # as `causal_window` gives it
    kept: NDArray[np.bool_] | None = None  # as `kept_table` gives it

    def additive(self, dtype: np.dtype[Any]) -> Array:
        """Finite, because an online softmax turns a tile that is all minus infinity into NaN."""
        assert self.kept is not None
        require_memory(self.kept.size * dtype.itemsize, "an additive mask")
        lowest = -65504 if dtype == np.float16 else -3e38
        return np.where(self.kept, np.zeros((), dtype), np.array(lowest, dtype))


class Operands:
    """Q, K and V as one call of an operator takes them. Any copies that this needs are made in every call."""

    def __init__(self, tensors: Tensors, keys: Array | None) -> None:
        self.tensors, self.copies = tensors, list[Call]()
        if keys is not None:
            self.tensors = replace(tensors, k=self._gathered(tensors.k, keys), v=self._gathered(tensors.v, keys))

    @property
    def is_by_token(self) -> bool:
        """Whether K's heads lie side by side for each token, as in bshd, and not one after another."""
        k = self.tensors.k
        return k.shape[1] > 1 and abs(k.strides[1]) < abs(k.strides[2])

    def contiguous(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        copy = aligned_empty(array.shape, array.dtype)
        self.copies.append(partial(np.copyto, copy, array))
        return copy

    def by_head(self) -> list[Array]:
        """Q, K and V as (batch, heads, length, channels)."""
        return [self.contiguous(x) for x in self.tensors[:3]]

    def by_token(self) -> list[Array]:
        """Q, K and V as (batch, length, heads, channels)."""
        return [self.contiguous(x.swapaxes(1, 2)) for x in self.tensors[:3]]

    def _gathered(self, array: Array, keys: Array) -> Array:
        axes = (0, 2, 1, 3) if self.is_by_token else (0, 1, 2, 3)
        source, axis = self.contiguous(array.transpose(axes)), axes.index(2)
        copy = aligned_empty((*source.shape[:axis], len(keys), *source.shape[axis + 1 :]), array.dtype)
        self.copies.append(partial(source.take, keys, axis, copy, "clip"))  # any other mode goes through a buffer
        return copy.transpose(axes)


# Set up for one masking, an operator binds operands. Its call gives (batch, heads, m, dv), in any layout.
Operator = Callable[[Masking], Callable[[Operands], Call]]


class Engine(Peer):
    features = ("item_masks",)
    dtypes = ("fp32", "fp16", "bf16")
    oldest_version: str  # earlier ones give other results for these models, or may not let usage events be stopped

    def unavailable(self) -> str | None:
        if reason := super().unavailable():
            return reason
        found = library_version(self.name)
        if found and _release(found) >= _release(self.oldest_version):
            return None
        return f'it needs {self.name} {self.oldest_version} or later, not {found}: pip install ".[{self.extra}]"'

    def seconds_a_call(self, call: Call) -> float:
        wait_until_idle(_SPIN_SECONDS)  # each way has threads of its own, which spin for a while after its last call
        return super().seconds_a_call(call)

    def operators(self, problem: Problem, masking: str) -> dict[str, Operator]:
        """By name, those worth trying with a masking of this kind: "none", "causal", "window" or "table"."""
        raise NotImplementedError

    def impractical(self, problem: Problem) -> str | None:
        if reason := self.too_slow(problem, problem.batch * problem.heads * problem.m * problem.n):
            return reason
        size = 0 if unmasked_items(problem) else table_bytes(table_shape(problem), problem.dtype.summed.itemsize)
        return too_large(lambda: require_memory(size, "a dense mask"))

    def ways(self, problem: Problem, **tuning: Any) -> list[Way]:
        ways = []
        if parts := unmasked_items(problem):
            kind, detail = "causal" if any(x.is_causal for x in parts) else "none", describe_unmasked(problem, parts)
            for name, operator in self.operators(problem, kind).items():
                ways.append(Way(f"{name}, {detail}", partial(_plan_unmasked, parts, operator)))
        elif window := causal_window(problem):
            for name, operator in self.operators(problem, "window").items():
                ways.append(Way(f"{name}, window of {window}", partial(_plan_window, window, operator)))
        is_fallback = bool(ways) and (not parts or uses_every_key(problem, parts) or not is_table_cheap(problem))
        kept = cache(partial(kept_table, problem))
        for name, operator in self.operators(problem, "table").items():
            ways.append(Way(f"{name}, additive mask", partial(_plan_table, kept, operator), is_fallback))
        return ways


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _bound(bind: Callable[[Operands], Call], tensors: Tensors, keys: Array | None = None) -> Call:
    operands = Operands(tensors, keys)
    with stage("compile"):
        run = bind(operands)

    def call() -> Any:
        for copy in operands.copies:
            copy()
        return run()

    call()
    return call


def _plan_window(window: int, operator: Operator) -> Bind:
    return partial(_bound, operator(Masking(window=window)))


def _plan_table(kept: Callable[[], NDArray[np.bool_]], operator: Operator) -> Bind:
    bind_operands, empty_rows = operator(Masking(kept=kept())), ~kept().any(axis=3)

    def bind(tensors: Tensors) -> Call:
        run, rows = _bound(bind_operands, tensors), np.nonzero(np.broadcast_to(empty_rows, tensors.out.shape[:3]))

        def call() -> Any:
            out = run()
            out[rows] = 0
            return out

        return call if empty_rows.any() else run

    return bind


def _plan_unmasked(parts: list[UnmaskedItems], operator: Operator) -> Bind:
    binders = {is_causal: operator(Masking(is_causal)) for is_causal in {part.is_causal for part in parts}}

    def bind_part(part: UnmaskedItems, tensors: Tensors) -> Call:
        if not len(part.keys):
            return partial(np.zeros_like, tensors.out)
        if part.span is None:
            return _bound(binders[part.is_causal], tensors, part.keys)
        kept = replace(tensors, k=tensors.k[:, :, part.span], v=tensors.v[:, :, part.span])
        return _bound(binders[part.is_causal], kept)

    def bind(tensors: Tensors) -> Call:
        calls = [bind_part(part, part.heads.of(tensors)) for part in parts]
        return calls[0] if len(calls) == 1 else lambda: np.concatenate([call() for call in calls], out=tensors.out)

    return bind

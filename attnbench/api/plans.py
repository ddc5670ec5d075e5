"""The plan of a request, from a bounded store, so that a call in a loop only binds its arrays."""

import os
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from attnbench.api.masks import either
from attnbench.api.request import Request
from attnbench.errors import InputError
from attnbench.kernels.protocol import Plan, Prepared, plan_of, why_unsupported
from attnbench.kernels.registry import find_kernel, is_built_in
from attnbench.kernels.tuning import require_tunable
from attnbench.problem.problem import Bias, EdgeBias, Problem
from attnbench.problem.tensors import Tensors

_MOST_PLANS = 64
# A stored plan keeps its masks alive, so their rows and runs are bounded too. A larger mask loses little by being left
# out: kernels keep what is costly with the mask itself.
_MOST_ROWS_AND_RUNS = 1 << 22


class _Store:
    """The plans made most recently, each with its size."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, tuple[Plan, int]] = {}
        self._lock = threading.Lock()

    def add(self, key: Hashable, plan: Plan, size: int) -> None:
        if size > _MOST_ROWS_AND_RUNS:
            return
        with self._lock:
            self.plans[key] = plan, size
            while len(self.plans) > _MOST_PLANS or sum(size for _, size in self.plans.values()) > _MOST_ROWS_AND_RUNS:
                del self.plans[next(iter(self.plans))]


_store = _Store()
os.register_at_fork(after_in_child=_store.__init__)  # type: ignore[misc]


def plan_for(request: Request, backward: bool = False, term_gradients: tuple[str, ...] = ()) -> Plan:
    if 0 in request.scores:
        return _no_entries
    (given, padding), tensors, kernel = request.masks(), request.tensors, request.kernel
    (batch, heads, m, d), (_, kv_heads, n, dv) = tensors.q.shape, tensors.v.shape
    sizes = batch, heads, kv_heads, d, dv, request.dtype, request.scale, request.threads
    features: dict[str, Any] = {
        "bias": None if tensors.bias is None else Bias(tensors.bias.shape, tensors.bias.dtype),
        "alibi": tensors.slopes is not None,
        "softcap": request.softcap,
        "sinks": tensors.sinks is not None,
        "lse": bool(request.return_lse) and not backward,
        "backward": backward,
        "term_gradients": term_gradients,
    }
    padding, edge_heads = either(padding, request.padding), 0 if tensors.edge_bias is None else len(tensors.edge_bias)
    name = kernel if isinstance(kernel, str) else None
    of_masks = given, request.causal, None if padding is None else padding.tobytes(), edge_heads
    key = name, repr(request.tuning), str(tensors.q.device), of_masks, sizes, *features.values()
    if stored := _store.plans.get(key):
        return stored[0]

    if not any(len(mask.starts) for mask in given.masks):
        return _no_entries
    if edge_heads:
        features["edge_bias"] = EdgeBias(edge_heads, np.append(0, np.cumsum(given.masks[0].degrees)))
    masks, features["item_masks"], *_ = given.causal() if request.causal else given
    plan = _new_plan(request, problem := Problem(masks, *sizes, padding, **features))
    if name and is_built_in(name):  # a caller's own kernel may change
        table = 0 if name.startswith(("auto", "numba-", "cuda-")) else m * n // 8  # others may keep all the scores
        _store.add(key, plan, sum(m + len(mask.starts) + table for mask in problem.distinct_masks))
    return plan


def _new_plan(request: Request, problem: Problem) -> Plan:
    on_cpu = request.library is np
    if (kernel := find_kernel(request.kernel, "cpu" if on_cpu else "gpu")) is None:
        raise InputError(f"{request.kernel} does not run on {'NumPy' if on_cpu else 'CuPy'} arrays")
    if reason := kernel.unavailable() or why_unsupported(kernel, problem):
        raise InputError(f"{kernel.name} cannot run: {reason}")
    require_tunable(kernel, request.tuning)
    return plan_of(kernel, problem, request.tuning)


def _no_entries(tensors: Tensors) -> Prepared:
    """The plan of a problem with nothing to attend to. No kernel need take one."""
    gradients = [getattr(tensors, f"grad_{name}") for name in ("q", "k", "v", "bias", "edge_bias", "sinks")]

    def call() -> None:
        for zeros in [tensors.out] if tensors.grad is None else [x for x in gradients if x is not None]:
            zeros[...] = 0
        if tensors.grad is None and tensors.lse is not None:
            tensors.lse[...] = -np.inf if tensors.sinks is None else tensors.sinks[:, None]

    return Prepared(call)

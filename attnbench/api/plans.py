"""A bounded store of plans, so that a call in a loop only binds its arrays."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from attnbench.errors import InputError
from attnbench.kernels.protocol import Backend, Plan, plan_of, why_unsupported
from attnbench.kernels.registry import KernelSpec, find_kernel
from attnbench.kernels.tuning import require_tunable
from attnbench.problem.problem import Problem

_MOST_PLANS = 64
# A stored plan keeps its masks alive, so their rows and runs are bounded too. A larger mask loses little by being left
# out: kernels keep what is costly with the mask itself.
_MOST_ROWS_AND_RUNS = 1 << 22


def new_plan(spec: KernelSpec, backend: Backend, problem: Problem, tuning: dict[str, Any]) -> Plan:
    if (kernel := find_kernel(spec, backend)) is None:
        raise InputError(f"{spec} does not run on {'NumPy' if backend == 'cpu' else 'CuPy'} arrays")
    if reason := kernel.unavailable() or why_unsupported(kernel, problem):
        raise InputError(f"{kernel.name} cannot run: {reason}")
    require_tunable(kernel, tuning)
    return plan_of(kernel, problem, tuning)


class PlanStore:
    """The plans made most recently."""

    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, tuple[Plan, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, kernel: str, make: Callable[[], tuple[Plan, Problem]]) -> Plan:
        if stored := self._plans.get(key):
            return stored[0]
        plan, problem = make()
        size = sum(mask.shape[0] + len(mask.starts) for mask in problem.distinct_masks)
        if not kernel.startswith(("auto", "numba-", "cuda-")):  # other kernels may keep a table of all the scores
            size += len(problem.distinct_masks) * problem.m * problem.n // 8
        if size <= _MOST_ROWS_AND_RUNS:
            with self._lock:
                self._plans[key] = plan, size
                while len(self._plans) > _MOST_PLANS or sum(x[1] for x in self._plans.values()) > _MOST_ROWS_AND_RUNS:
                    self._plans.popitem(last=False)
        return plan


PLANS = PlanStore()
os.register_at_fork(after_in_child=PLANS.__init__)  # type: ignore[misc]

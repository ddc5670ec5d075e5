"""What the peers share: each offers its ways to compute a problem, and the fastest that works is kept."""

from collections.abc import Callable
from importlib.util import find_spec
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from attnbench.errors import InputError, TooLargeError, UnsupportedError
from attnbench.kernels.impractical import too_slow
from attnbench.kernels.protocol import Kernel, Plan, Prepared
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

Call = Callable[[], Any]
Bind = Callable[[Tensors], Call]
_TRIAL_SECONDS = 0.02
_TRIAL_ROUNDS = 5


class Way(NamedTuple):
    """Planning or binding may raise UnsupportedError or TooLargeError, and then the way is passed over.

    Binding also makes one call, since a first call may compile, or be refused.
    """

    detail: str
    plan: Callable[[], Bind]  # the set-up that depends on the problem alone
    is_fallback: bool = False  # tried only while no earlier way has worked


class Peer(Kernel):
    extra: str  # what `pip install ".[...]"` names to get it
    needs: tuple[str, ...]  # the modules that it imports

    def ways(self, problem: Problem, **tuning: Any) -> list[Way]:
        raise NotImplementedError

    def wait(self) -> None:
        """Until the calls made so far are over. On a CPU they are when they return."""

    def unavailable(self) -> str | None:
        missing = [module for module in self.needs if find_spec(module) is None]
        return f'{missing[0]} is not installed: pip install ".[{self.extra}]"' if missing else None

    def too_slow(self, problem: Problem, scores: int, slowdown: float = 1) -> str | None:
        flops_per_second = 5e10 * problem.threads if self.backend == "cpu" else 2e13
        return too_slow(problem, scores, 2 * (problem.d + problem.dv + 32) * slowdown / flops_per_second)

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        """Trying the ways takes tensors, so the first ones that are bound decide for all."""
        ways = self.ways(problem, **tuning)
        chosen: list[tuple[str, Bind]] = []

        def bind(tensors: Tensors) -> Prepared:
            if chosen:
                detail, bind_way = chosen[0]
                return Prepared(bind_way(tensors), detail)
            with stage("plan"):
                detail, bind_way, call = self._best(ways, tensors)
            chosen.append((detail, bind_way))
            return Prepared(call, detail)

        return bind

    def _best(self, ways: list[Way], tensors: Tensors) -> tuple[str, Bind, Call]:
        working: list[tuple[str, Bind, Call]] = []
        refusals: list[InputError] = []
        for way in ways:
            if working and way.is_fallback:
                continue
            try:
                bind = way.plan()
                working.append((way.detail, bind, bind(tensors)))
            except (UnsupportedError, TooLargeError) as refusal:
                refusals.append(type(refusal)(str(refusal)))  # without its traceback, which holds the way's arrays
        if not working:
            raise refusals[0]
        return working[0 if len(working) == 1 else self.fastest([call for _, _, call in working])]

    def fastest(self, calls: list[Call]) -> int:
        """They take turns and each keeps its best time, so that a passing disturbance decides nothing."""
        best = np.full(len(calls), np.inf)
        for _ in range(_TRIAL_ROUNDS):
            close = np.flatnonzero(best <= 2 * best.min())
            if len(close) == 1:
                break
            for index in close:
                best[index] = min(best[index], self.seconds_a_call(calls[index]))
        return int(best.argmin())

    def seconds_a_call(self, call: Call) -> float:
        count, start = 0, perf_counter()
        while not count or perf_counter() - start < _TRIAL_SECONDS:
            call()
            self.wait()
            count += 1
        return (perf_counter() - start) / count

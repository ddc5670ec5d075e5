"""`auto`, `numba-tile` and `numba-rows`: the same machinery under three ways to divide a mask."""

from abc import abstractmethod
from functools import partial
from typing import Any

from attnbench.errors import InputError
from attnbench.kernels.cpu import choice
from attnbench.kernels.cpu.backward.launch import plan_backward
from attnbench.kernels.cpu.costs import BACKWARD_TIMES_FORWARD, heights, row_costs, short_heights
from attnbench.kernels.cpu.launch import plan_forward
from attnbench.kernels.cpu.schedule import Parts, Work
from attnbench.kernels.cpu.variant import variant_for
from attnbench.kernels.protocol import LONGEST_CALL_SECONDS, Kernel, Plan
from attnbench.masks.mask import Mask
from attnbench.memory import available_memory, format_bytes
from attnbench.problem.dtypes import INT8
from attnbench.problem.problem import Problem

_CYCLES_A_SECOND = 3e9


class _NumbaKernel(Kernel):
    features = ("item_masks", "bias", "edge_bias", "alibi", "softcap", "sinks", "lse", "backward", "term_gradients")
    libraries = ("numba", "llvmlite")

    @abstractmethod
    def choose(self, mask: Mask, work: Work, **tuning: Any) -> Parts: ...

    def unsupported(self, problem: Problem) -> str | None:
        beyond = [feature for feature in problem.features if feature != "item_masks"]
        return f"it does not take {', '.join(beyond)} in int8" if beyond and problem.dtype is INT8 else None

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        plan = plan_backward if problem.backward else plan_forward
        return plan(problem, partial(self.choose, **tuning), (self.name, repr(tuning)))


class _Auto(_NumbaKernel):
    name = "auto"
    summary = "picks tiles, rows or both from the mask's structure"

    def choose(self, mask: Mask, work: Work, **tuning: Any) -> Parts:
        return choice.choose_best(mask, work)


class _Tile(_NumbaKernel):
    name = "numba-tile"
    summary = "fused, over windows of similar rows"
    tunables = ("tile",)

    def choose(self, mask: Mask, work: Work, **tuning: Any) -> Parts:
        return choice.choose_tiles(mask, work, _height(tuning, "tile", heights(work.variant), work))


class _Rows(_NumbaKernel):
    name = "numba-rows"
    summary = "fused, one to eight rows at a time, for scattered and thin masks"
    tunables = ("rows",)

    def impractical(self, problem: Problem) -> str | None:
        size = 12 * sum(mask.nnz for mask in problem.distinct_masks)
        if size > available_memory() / 2:
            return f"listing every entry needs {format_bytes(size)}"
        cycles = problem.pairs * row_costs(variant_for(problem.dtype.name), problem.d, problem.dv).entry
        seconds = cycles * (BACKWARD_TIMES_FORWARD if problem.backward else 1) / (_CYCLES_A_SECOND * problem.threads)
        return "it would take minutes on this many entries" if seconds > LONGEST_CALL_SECONDS else None

    def choose(self, mask: Mask, work: Work, **tuning: Any) -> Parts:
        return choice.choose_rows(mask, work, _height(tuning, "rows", short_heights(work.variant), work))


def _height(tuning: dict[str, Any], name: str, allowed: list[int], work: Work) -> int | None:
    if (height := tuning.get(name)) is not None and height not in allowed:
        raise InputError(f"{name} must be one of {allowed} for {work.variant.dtype} on this CPU, not {height!r}")
    return height and int(height)


AUTO, TILE, ROWS = _Auto(), _Tile(), _Rows()

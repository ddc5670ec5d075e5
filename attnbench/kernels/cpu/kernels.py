"""`auto`, `numba-tile` and `numba-rows`: the same machinery under three schedules."""

from abc import abstractmethod
from functools import partial
from typing import Any

from attnbench.errors import InputError
from attnbench.kernels.cpu import choice
from attnbench.kernels.cpu.arguments import tensor_fields
from attnbench.kernels.cpu.costs import heights, row_costs
from attnbench.kernels.cpu.launch import Program
from attnbench.kernels.cpu.schedule import Schedule, Work
from attnbench.kernels.cpu.variant import variant_for
from attnbench.kernels.plan.groups import fold_groups
from attnbench.kernels.protocol import LONGEST_CALL_SECONDS, Kernel, Prepared
from attnbench.masks.mask import Mask
from attnbench.memory import available_memory, format_bytes
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

_CYCLES_A_SECOND = 3e9


class _NumbaKernel(Kernel):
    @abstractmethod
    def schedule(self, mask: Mask, work: Work, **tuning: Any) -> Schedule: ...

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        out = tensors.out
        problem, tensors = fold_groups(problem, tensors)
        sizes = (
            problem.dtype.name,
            problem.d,
            problem.dv,
            problem.batch,
            problem.heads,
            problem.kv_heads,
            problem.threads,
        )
        programs = [
            mask.cached(
                (self.name, sizes, *heads, *tuning.items()), partial(self._program, problem, mask, heads, tuning)
            )
            for mask, heads in problem.heads_by_mask.items()
        ]
        runs, addresses = [program.bind(problem, tensors) for program in programs], tensor_fields(*tensors[:4])

        def call(_keep_alive: Tensors = tensors) -> Any:
            for run in runs:
                run(addresses)
            return out

        if len(programs) > 1:
            return Prepared(call, "a plan for each mask")
        return Prepared(call, programs[0].detail)

    def _program(self, problem: Problem, mask: Mask, heads: list[int], tuning: dict[str, Any]) -> Program:
        work = Work(variant_for(problem.dtype.name), problem.d, problem.dv, problem.batch * len(heads), problem.threads)
        with stage("plan"):
            return Program(self.schedule(mask, work, **tuning), work, problem, heads)


class _Auto(_NumbaKernel):
    name = "auto"
    summary = "picks tiles, rows or both from the mask's structure"

    def schedule(self, mask: Mask, work: Work, **tuning: Any) -> Schedule:
        return choice.best_schedule(mask, work)


class _Tile(_NumbaKernel):
    name = "numba-tile"
    summary = "fused, over windows of similar rows"
    tunables = ("tile",)

    def schedule(self, mask: Mask, work: Work, **tuning: Any) -> Schedule:
        height, allowed = tuning.get("tile"), heights(work.variant)
        if height is not None and height not in allowed:
            raise InputError(f"tile must be one of {allowed} for {work.variant.dtype} on this CPU, not {height!r}")
        return choice.tile_schedule(mask, work, height and int(height))


class _Rows(_NumbaKernel):
    name = "numba-rows"
    summary = "fused, a row at a time, for scattered masks"

    def impractical(self, problem: Problem) -> str | None:
        size = 12 * sum(mask.nnz for mask in problem.distinct_masks)
        if size > available_memory() / 2:
            return f"listing every entry needs {format_bytes(size)}"
        cycles = problem.pairs * row_costs(variant_for(problem.dtype.name), problem.d, problem.dv).entry
        seconds = cycles / (_CYCLES_A_SECOND * problem.threads)
        return "it would take minutes on this many entries" if seconds > LONGEST_CALL_SECONDS else None

    def schedule(self, mask: Mask, work: Work, **tuning: Any) -> Schedule:
        return choice.row_schedule(mask, work)


AUTO, TILE, ROWS = _Auto(), _Tile(), _Rows()

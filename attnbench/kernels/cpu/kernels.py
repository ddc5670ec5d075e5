"""`auto`, `numba-tile` and `numba-rows`: the same machinery under three schedules."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from attnbench.errors import InputError
from attnbench.kernels.cpu import schedule
from attnbench.kernels.cpu.costs import heights, row_costs
from attnbench.kernels.cpu.launch import Program
from attnbench.kernels.cpu.schedule import Schedule, Work
from attnbench.kernels.cpu.variant import variant_for
from attnbench.kernels.protocol import Kernel, Prepared
from attnbench.masks.mask import Mask
from attnbench.memory import available_memory, format_bytes
from attnbench.problem.problem import Problem, Tensors
from attnbench.stages import stage

_PATIENCE = 3e10  # cycles of each thread: about ten seconds a call, so minutes to check and time


class _NumbaKernel(Kernel):
    @abstractmethod
    def schedule(self, mask: Mask, work: Work, **tuning: Any) -> Schedule: ...

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        calls: list[Callable[[], None]] = []
        details = {}
        for mask, heads in problem.heads_by_mask.items():
            sizes = problem.d, problem.dv, problem.batch * len(heads), problem.threads
            key = self.name, problem.dtype.name, sizes, *tuning.items()
            program = mask.cached(key, partial(self._program, mask, problem.dtype.name, sizes, tuning))
            calls += program.bind(problem, tensors, heads)
            details[program.detail] = None

        def call() -> Any:
            for launch in calls:
                launch()
            return tensors.out

        return Prepared(call, next(iter(details)) if len(details) == 1 else "a plan for each head")

    def _program(self, mask: Mask, dtype: str, sizes: tuple[int, ...], tuning: dict[str, Any]) -> Program:
        work = Work(variant_for(dtype), *sizes)
        with stage("plan"):
            return Program(self.schedule(mask, work, **tuning), work)


class _Auto(_NumbaKernel):
    name = "auto"
    summary = "picks tiles, rows or both from the mask's structure"

    def schedule(self, mask: Mask, work: Work, **tuning: Any) -> Schedule:
        return schedule.best_schedule(mask, work)


class _Tile(_NumbaKernel):
    name = "numba-tile"
    summary = "fused, over windows of similar rows"
    tunables = ("tile",)

    def schedule(self, mask: Mask, work: Work, **tuning: Any) -> Schedule:
        height, allowed = tuning.get("tile"), heights(work.variant)
        if height is not None and height not in allowed:
            raise InputError(f"tile must be one of {allowed} for {work.variant.dtype} on this CPU, not {height!r}")
        return schedule.tile_schedule(mask, work, height and int(height))


class _Rows(_NumbaKernel):
    name = "numba-rows"
    summary = "fused, a row at a time, for scattered masks"

    def impractical(self, problem: Problem) -> str | None:
        size = 12 * sum(mask.nnz for mask in problem.heads_by_mask)
        if size > available_memory() / 2:
            return f"listing every entry needs {format_bytes(size)}"
        cycles = problem.pairs * row_costs(variant_for(problem.dtype.name), problem.d, problem.dv).entry
        return "it would take minutes on this many entries" if cycles > _PATIENCE * problem.threads else None

    def schedule(self, mask: Mask, work: Work, **tuning: Any) -> Schedule:
        return schedule.row_schedule(mask, work)


AUTO, TILE, ROWS = _Auto(), _Tile(), _Rows()

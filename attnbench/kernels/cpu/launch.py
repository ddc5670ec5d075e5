"""Binding a schedule to tensors, and running it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from attnbench.kernels.cpu.arguments import ARGUMENTS, PLAN_FIELDS
from attnbench.kernels.cpu.partials import partial_size
from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.schedule import Schedule, Stage, Work, job_bounds
from attnbench.kernels.cpu.simd import CACHE_LINE
from attnbench.kernels.cpu.variant import compile_job
from attnbench.memory import aligned_empty, require_memory
from attnbench.problem.problem import Problem, Tensors

_LEAST_SHARED = 30_000  # cycles of work for each thread; waking one for less loses time
_CACHED_BYTES = 1 << 20  # a problem whose K and V are smaller is never prefetched


class _Launch(NamedTuple):
    function: int
    plan: tuple[int, ...]  # PLAN_FIELDS
    parts: int
    threads: int
    scratch_size: int
    arrays: dict[str, Any]  # keeps the plan's memory alive


class Program:
    """A schedule with its jobs compiled. It holds no tensors, so it is kept with the mask."""

    def __init__(self, schedule: Schedule, work: Work) -> None:
        self.detail = schedule.detail
        self._partial_count, self._partial_size = schedule.partial_count, partial_size(work.variant, work.dv)
        self._launches = [_compile(stage, work) for stage in schedule.stages]

    def bind(self, problem: Problem, tensors: Tensors, heads: list[int]) -> list[Callable[[], None]]:
        """The calls, to be made in order, that compute these heads."""
        units, scales = problem.batch * len(heads), tensors.scales
        size = units * self._partial_count * self._partial_size
        require_memory(size, "joining the pieces of long rows")
        borrowed = [problem.key_padding, aligned_empty((size,), np.uint8) if size else None, np.array(heads, np.int64)]
        together = problem.group if len(heads) == problem.heads else 1
        prefetch = units * problem.n * (problem.d + problem.dv) * problem.dtype.stored.itemsize > _CACHED_BYTES
        common = (
            *(field for x in tensors[:4] for field in (x.ctypes.data, *x.strides[:3])),  # type: ignore[attr-defined]
            *(0 if array is None else array.ctypes.data for array in borrowed),
            *(problem.n, problem.d, problem.dv, problem.group, len(heads), together),
            *(self._partial_count, self._partial_size, prefetch),
        )
        factors = problem.scale * scales.q * scales.k * math.log2(math.e), scales.v / scales.out
        calls: list[Callable[[], None]] = []
        for launch in self._launches:
            block = np.array((*common, *launch.plan, launch.parts, *factors), ARGUMENTS)
            jobs = units * launch.parts
            call = partial(run_jobs, launch.function, block.ctypes.data, jobs, launch.threads, launch.scratch_size)
            call.memory = block, borrowed, tensors, launch  # type: ignore[attr-defined]  # the job has only addresses
            calls.append(call)
        return calls


def _compile(stage: Stage, work: Work) -> _Launch:
    places = np.cumsum([0, *(-(-size // CACHE_LINE) * CACHE_LINE for size in stage.buffers)])
    arrays = stage.arrays | {"bounds": job_bounds(stage.costs, work), "buffers": places}
    plan = tuple(arrays[name].ctypes.data if name in arrays else 0 for name in PLAN_FIELDS)
    threads = int(np.clip(stage.costs.sum() * work.units // _LEAST_SHARED, 1, work.threads))
    function = compile_job(stage.job, stage.variant).address
    return _Launch(function, plan, len(arrays["bounds"]) - 1, threads, int(places[-1]), arrays)

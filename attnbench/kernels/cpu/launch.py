"""Compiling a schedule, and running it on tensors."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnbench.kernels.cpu.arguments import call_fields, plan_fields
from attnbench.kernels.cpu.partials import partial_size
from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.schedule import Schedule, Stage, Work, job_bounds
from attnbench.kernels.cpu.simd import CACHE_LINE
from attnbench.kernels.cpu.variant import compile_job
from attnbench.memory import aligned_empty, require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_LEAST_SHARED = 30_000  # cycles of work for each thread; waking one for less loses time
_CACHED_BYTES = 1 << 20  # a problem whose K and V are smaller is never prefetched


class _Launch(NamedTuple):
    function: int
    fields: bytes
    jobs: int
    threads: int
    scratch_size: int
    arrays: dict[str, Any]  # `fields` holds only their addresses


class Program:
    """A compiled schedule for some heads of a problem. It holds no tensors, so it is kept with the mask."""

    def __init__(self, schedule: Schedule, work: Work, problem: Problem, heads: list[int]) -> None:
        sizes = {
            "n": problem.n,
            "d": work.d,
            "dv": work.dv,
            "group": problem.group,
            "head_count": len(heads),
            "together": problem.group if len(heads) == problem.heads else 1,
            "partial_count": schedule.partial_count,
            "partial_size": partial_size(work.variant, work.dv),
            "prefetch": work.units * problem.n * (work.d + work.dv) * work.variant.stored_bytes > _CACHED_BYTES,
        }
        self.detail = schedule.detail
        self.partial_bytes = work.units * sizes["partial_count"] * sizes["partial_size"]
        self._launches = [_compile(stage, work, heads, sizes) for stage in schedule.stages]

    def bind(self, problem: Problem, tensors: Tensors) -> Callable[[bytes], None]:
        """A function that runs the program on the `tensor_fields` of any tensors with these strides."""
        require_memory(self.partial_bytes, "joining the pieces of rows")
        partials = aligned_empty((self.partial_bytes,), np.uint8) if self.partial_bytes else None
        fields = call_fields(tensors, problem.key_padding, partials, problem.scale)
        launches = [(launch, fields + launch.fields) for launch in self._launches]

        def run(addresses: bytes, _keep_alive: Any = (problem.key_padding, partials)) -> None:
            for launch, rest in launches:
                block = array("q", addresses + rest)
                run_jobs(launch.function, block.buffer_info()[0], launch.jobs, launch.threads, launch.scratch_size)

        return run


def _compile(stage: Stage, work: Work, heads: list[int], sizes: dict[str, int]) -> _Launch:
    bounds = job_bounds(stage.costs, work)
    places = np.cumsum([0, *(-(-size // CACHE_LINE) * CACHE_LINE for size in stage.buffers)])
    arrays = stage.arrays | {"heads": np.array(heads, np.int64), "bounds": bounds, "buffers": places}
    parts, threads = len(bounds) - 1, int(np.clip(stage.costs.sum() * work.units // _LEAST_SHARED, 1, work.threads))
    function, fields = compile_job(stage.job, stage.variant).address, plan_fields(arrays, parts=parts, **sizes)
    return _Launch(function, fields, work.units * parts, threads, int(places[-1]), arrays)

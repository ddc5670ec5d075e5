"""Compiling a schedule for each mask of a problem, and binding them to tensors."""

from array import array
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.arguments import SPOILED, address_of, call_fields, fold_bits, plan_fields
from attnbench.kernels.cpu.costs import threads_worth_waking
from attnbench.kernels.cpu.partials import partial_size
from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.range_copies import wastes_cache
from attnbench.kernels.cpu.schedule import Parts, Schedule, Stage, Work, assemble, job_bounds
from attnbench.kernels.cpu.simd import CACHE_LINE
from attnbench.kernels.cpu.terms import term_fields
from attnbench.kernels.cpu.variant import careful_job, compile_job, variant_of
from attnbench.kernels.plan.groups import FEW_ROWS
from attnbench.kernels.protocol import Plan, Prepared
from attnbench.masks.mask import Mask
from attnbench.memory import aligned_empty, require_memory
from attnbench.problem.problem import HeadGroup, Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

_CACHED_BYTES = 1 << 20  # a problem whose K and V are smaller is never prefetched

Choose = Callable[[Mask, Work], Parts]


class _Launch(NamedTuple):
    stage: Stage
    function: int
    fields: bytes
    jobs: int
    threads: int
    scratch_size: int
    arrays: dict[str, Any]  # `fields` holds only their addresses


class _Program(NamedTuple):
    """The compiled schedule of one mask. It holds no tensors, so it is kept with the mask."""

    launches: list[_Launch]
    partial_bytes: int
    fold: int
    detail: str


def plan_forward(problem: Problem, choose: Choose, choice: Hashable) -> Plan:
    """`choice` tells this `choose` from others, among the plans that a mask keeps."""
    variant = variant_of(problem)
    sizes = choice, variant, problem.d, problem.dv, problem.heads, problem.kv_heads, problem.threads

    def programs_for(may_copy: bool) -> list[_Program]:
        programs = []
        for group in problem.mask_groups:
            build = partial(_program, problem, group, choose, choice, may_copy)
            programs.append(group.mask.cached_plan((sizes, may_copy, tuple(group.items), *group.heads), build))
        return programs

    programs, copying_programs = programs_for(False), cache(partial(programs_for, True))
    key_bytes = max(problem.d * variant.stored_bytes, CACHE_LINE)
    has_terms = variant.has_biases or variant.softcap or variant.closes_rows
    partial_bytes = max(program.partial_bytes for program in programs)
    require_memory(partial_bytes, "joining the pieces of rows")
    detail = programs[0].detail if len(programs) == 1 else "a plan for each mask"

    def bind(tensors: Tensors) -> Prepared:
        partials = aligned_empty((partial_bytes,), np.uint8) if partial_bytes else None
        addresses, blocks = (address_of(problem.key_padding), address_of(partials)), []
        kept: list[Any] = [problem, partials]
        for program in copying_programs() if wastes_cache(tensors.k.strides[2], key_bytes) else programs:
            terms = 0
            if has_terms:
                kept.append(record := array("q", term_fields(problem, tensors, program.fold)))
                terms = record.buffer_info()[0]
            fields = call_fields(tensors, *addresses, terms, problem.scale)
            blocks += [(launch, array("q", fields + launch.fields)) for launch in program.launches]

        def call(_keep_alive: Any = kept) -> Any:
            for launch, block in blocks:
                run_jobs(launch.function, block.buffer_info()[0], launch.jobs, launch.threads, launch.scratch_size)
                if block[SPOILED]:  # only if some input is not finite
                    careful = careful_job(launch.stage.job, launch.stage.variant)
                    run_jobs(careful, block.buffer_info()[0], launch.jobs, launch.threads, launch.scratch_size)
                    block[SPOILED] = 0
            return tensors.out

        return Prepared(call, detail)

    return bind


def _program(problem: Problem, group: HeadGroup, choose: Choose, choice: Hashable, may_copy: bool) -> _Program:
    mask, heads, folded = group.mask, group.heads, 1
    together = problem.group if len(heads) == problem.heads else 1
    if together > 1 and problem.m < FEW_ROWS:  # as in decoding: the heads that share K and V become rows of one
        heads, folded, together = heads[::together], together, 1
        mask = mask.cached(("folded", folded), partial(mask.take_rows, np.repeat(np.arange(problem.m), folded)))
    variant, units = variant_of(problem), len(group.items) * len(heads)
    work = Work(variant, problem.d, problem.dv, units, problem.threads, folded)
    alike = work.rounded()  # so that most batch sizes share one schedule, which is what takes time and memory
    schedule = mask.cached_plan((choice, alike), partial(_schedule, mask, alike, choose))
    sizes = {
        "n": problem.n,
        "d": work.d,
        "dv": work.dv,
        "group": problem.group,
        "fold": fold_bits(folded),
        "head_count": len(heads),
        "together": together,
        "partial_count": schedule.partial_count,
        "partial_size": partial_size(variant, work.dv),
        "prefetch": units * problem.n * (work.d + work.dv) * variant.stored_bytes > _CACHED_BYTES,
    }
    whose = {"items": np.array(group.items, np.int64), "heads": np.array(heads, np.int64)}
    launches = [_compile(stage, work, job_bounds(stage, work, may_copy), whose, sizes) for stage in schedule.stages]
    return _Program(launches, units * sizes["partial_count"] * sizes["partial_size"], sizes["fold"], schedule.detail)


def _schedule(mask: Mask, work: Work, choose: Choose) -> Schedule:
    with stage("plan"):
        return assemble(mask, work, choose(mask, work))


def _compile(
    stage: Stage, work: Work, bounds: NDArray[np.int64], whose: dict[str, Any], sizes: dict[str, int]
) -> _Launch:
    places = np.cumsum([0, *(-(-size // CACHE_LINE) * CACHE_LINE for size in stage.buffers)])
    arrays = stage.arrays | whose | {"bounds": bounds, "buffers": places}
    parts, threads = len(bounds) - 1, threads_worth_waking(stage.costs.sum() * work.units, work.threads)
    function = compile_job(stage.job, stage.variant).address
    fields = plan_fields(arrays, parts=parts, **sizes, **stage.sizes)
    return _Launch(stage, function, fields, work.units * parts, threads, int(places[-1]), arrays)

"""Planning and compiling a backward pass, and binding it to tensors."""

import struct
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.arguments import LOG2_E, address_of
from attnbench.kernels.cpu.backward.arguments import CALL, PLAN, TASK, TENSORS
from attnbench.kernels.cpu.backward.grid import Grid, choose_grid
from attnbench.kernels.cpu.backward.items import items_of, total_cost
from attnbench.kernels.cpu.backward.jobs import gradient_job, join_job
from attnbench.kernels.cpu.backward.schedule import Schedule, make_schedule
from attnbench.kernels.cpu.backward.term_gradients import (
    gradient_fields,
    independent_units,
    summed_by_entry,
    write_row_gradients,
)
from attnbench.kernels.cpu.costs import threads_worth_waking
from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.schedule import Parts, Work
from attnbench.kernels.cpu.simd import CACHE_LINE
from attnbench.kernels.cpu.terms import term_fields
from attnbench.kernels.cpu.variant import Variant, compile_job, variant_for, variant_of
from attnbench.kernels.protocol import Plan, Prepared
from attnbench.masks.mask import Mask
from attnbench.memory import aligned_empty, require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

_MOST_SCRATCH_SUMS = 16 << 20  # bytes; the thread pool never gives its scratch memory back
_MOST_WAVE_SUMS = 256 << 20  # bytes
_pack_tensors = struct.Struct(f"{(CALL.names or ()).index('scale')}qdd").pack_into


class _Program(NamedTuple):
    """The compiled jobs and their plans. It holds no tensors, so it is kept with the mask."""

    record: NDArray[Any]  # a CALL, with the plan's fields set
    waves: list[NDArray[np.int64]]
    grid: Grid
    threads: int
    gradient_job: int
    join_job: int  # 0 if nothing is to be joined
    scratch_size: int
    partial_bytes: int
    copy_bytes: int
    detail: str
    arrays: Any  # the records hold only their addresses


def plan_backward(problem: Problem, choose: Callable[[Mask, Work], Parts], choice: Hashable) -> Plan:
    """`choice` tells this `choose` from others, among the plans that a mask keeps."""
    variant, build = replace(variant_of(problem), sinks=False, lse=False), partial(_program, problem, choose)
    sizes = problem.batch, problem.heads, problem.kv_heads, problem.d, problem.dv, problem.threads
    key = plan_backward, choice, variant, sizes, *summed_by_entry(problem).items()
    with stage("plan"):
        program = (
            problem.masks[0].cached_plan(key, partial(build, variant)) if len(problem.masks) == 1 else build(variant)
        )
    require_memory(program.partial_bytes + program.copy_bytes, "joining the pieces of gradients")
    return partial(_bind, program, problem)


def _bind(program: _Program, problem: Problem, tensors: Tensors) -> Prepared:
    strided = [getattr(tensors, name) for name in TENSORS]
    summed = [getattr(tensors, f"grad_{term}") for term in summed_by_entry(problem)]
    deltas = np.empty_like(tensors.lse) if len(problem.term_gradients) > len(summed) else None
    buffers = [
        aligned_empty((size,), np.uint8) if size else None for size in (program.partial_bytes, program.copy_bytes)
    ]
    terms = [
        np.frombuffer(x, np.int64) if x else None
        for x in (term_fields(problem, tensors), gradient_fields(problem, tensors))
    ]
    arrays, record = (*strided, tensors.lse, problem.key_padding, deltas, *buffers, *terms), program.record.copy()
    strides = (stride for array in strided for stride in array.strides[:3])
    _pack_tensors(record.data, 0, *map(address_of, arrays), *strides, problem.scale, problem.scale * LOG2_E)

    def call(_keep_alive: Any = arrays) -> None:
        for gradient in summed:
            gradient.fill(0)
        for units in program.waves:
            launch = address_of(record), len(units) * program.grid.cells, program.threads, program.scratch_size
            record["units"] = address_of(units)
            for record["round"] in range(program.grid.rounds):
                run_jobs(program.gradient_job, *launch)
            if program.join_job:
                run_jobs(program.join_job, *launch)
        if deltas is not None:
            write_row_gradients(problem, tensors, deltas)

    return Prepared(call, program.detail)


def _whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def _waves(problem: Problem, sums_bytes: int) -> list[NDArray[np.int64]]:
    """The units that run at once. No wave is larger than the first."""
    groups = independent_units(problem)
    count = min(groups.shape[1], groups.shape[1] * sums_bytes // _MOST_WAVE_SUMS + 1)
    return [wave for units in groups for wave in np.array_split(units, count)]


def _program(problem: Problem, choose: Callable[[Mask, Work], Parts], variant: Variant) -> _Program:
    masks, n = problem.distinct_masks, problem.n
    is_narrow, partial_size = variant.stored_bytes < variant.real_bytes, _whole_lines(problem.d * variant.real_bytes)
    sums_size = partial_size + _whole_lines(problem.dv * variant.real_bytes)
    waves = _waves(problem, n * sums_size if is_narrow else 0)

    work = Work(variant, problem.d, problem.dv, len(waves[0]), problem.threads, backward=True)
    parts = [choose(mask, work) for mask in masks]
    items = [items_of(mask, of_mask, work) for mask, of_mask in zip(masks, parts, strict=True)]
    all_items, repeats = [x for of_mask in items for x in of_mask], problem.group / len(masks)
    threads = threads_worth_waking(total_cost(all_items) * repeats * work.units, work.threads)
    may_cut_rows = "bias" not in summed_by_entry(problem)  # two row parts might share a row of its gradient
    grid = choose_grid(all_items, n, repeats, work._replace(threads=threads), may_cut_rows)
    schedules = [make_schedule(of_mask, grid, work) for of_mask in items]
    plans, scratch_size = _describe(schedules)

    # dK and dV are summed in place if they can be, else in a job's scratch memory, else in copies that are then joined.
    band_size = int(np.diff(grid.edges).max()) * sums_size if is_narrow else 0
    has_copies = grid.row_parts > 1 or band_size > _MOST_SCRATCH_SUMS or (is_narrow and grid.rounds > 1)
    partial_count = max(int(schedule.split_offsets[-1]) for schedule in schedules)
    index = {mask: i for i, mask in enumerate(masks)}
    plan_of = np.array([index[mask] for mask in problem.masks]).reshape(problem.batch if problem.item_masks else 1, -1)
    arrays = {
        "plans": plans,
        "plan_of": np.broadcast_to(plan_of, (problem.batch, problem.heads)).copy(),
        "edges": grid.edges,
    }
    record = np.zeros(1, CALL)
    _fill(record, arrays | {name: getattr(problem, name) for name in ("heads", "group", "m", "n", "d", "dv")})
    _fill(record, {name: getattr(grid, name) for name in ("bands", "row_parts", "rounds")})
    record["partial_count"], record["partial_size"] = partial_count, partial_size
    record["sums_size"], record["sums_offset"] = sums_size if is_narrow or has_copies else 0, scratch_size
    return _Program(
        record,
        waves,
        grid,
        threads,
        compile_job(gradient_job, variant_for(variant.dtype)).address,
        compile_job(join_job, variant_for(variant.dtype)).address if partial_count or has_copies else 0,
        scratch_size if has_copies else scratch_size + band_size,
        work.units * problem.group * partial_count * partial_size,
        work.units * grid.row_parts * n * sums_size if has_copies else 0,
        parts[0].describe(variant) if len(parts) == 1 else "a plan for each mask",
        (arrays, schedules),
    )


def _fill(record: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        record[name] = address_of(value) if isinstance(value, np.ndarray) else value


def _describe(schedules: list[Schedule]) -> tuple[NDArray[Any], int]:
    """A PLAN for each schedule, and the scratch memory that their jobs need."""
    plans, scratch_size = np.zeros(len(schedules), PLAN), 0
    for plan, (stages, rows, offsets) in zip(plans, schedules, strict=True):
        _fill(plan, {"split_rows": rows, "split_offsets": offsets, "split_count": len(rows)})
        for record, (job, variant, fields, buffers) in zip((plan["first"], plan["second"]), stages, strict=False):
            fields["buffers"] = np.cumsum([_whole_lines(size) for size in (TASK.itemsize, *buffers)])
            _fill(record, fields | {"job": compile_job(job, variant).address})
            scratch_size = max(scratch_size, int(fields["buffers"][-1]))
    return plans, scratch_size

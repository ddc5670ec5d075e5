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
from attnbench.kernels.cpu.key_copies import FAR_APART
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
    join_job: int  # 0 if there can be nothing to join
    scratch_size: int
    partial_bytes: int
    copy_bytes: int  # for dK and dV if they are not summed in place; 0 if each job's scratch memory can hold them
    detail: str
    arrays: Any  # the records hold only their addresses


def plan_backward(problem: Problem, choose: Callable[[Mask, Work], Parts], choice: Hashable) -> Plan:
    """`choice` tells this `choose` from others, among the plans that a mask keeps."""
    variant = replace(variant_of(problem), sinks=False, lse=False)
    sizes = problem.batch, problem.heads, problem.kv_heads, problem.d, problem.dv, problem.threads
    key = plan_backward, choice, variant, sizes, *summed_by_entry(problem).items()
    build = partial(_program, problem, choose, variant)
    with stage("plan"):
        program = problem.masks[0].cached_plan(key, build) if len(problem.masks) == 1 else build()
    return partial(_bind, program, problem)


def _sums_in_place(program: _Program, problem: Problem, tensors: Tensors) -> bool:
    """Rows that lie far apart evict each other from the caches, and each is added to many times."""
    are_far_apart = any(
        abs(x.strides[2]) >= max(FAR_APART, 2 * x.shape[3] * x.itemsize) for x in (tensors.grad_k, tensors.grad_v)
    )
    return problem.dtype.stored == problem.dtype.summed and program.grid.row_parts == 1 and not are_far_apart


def _bind(program: _Program, problem: Problem, tensors: Tensors) -> Prepared:
    in_place = _sums_in_place(program, problem, tensors)
    sizes = program.partial_bytes, 0 if in_place else program.copy_bytes
    require_memory(sum(sizes), "joining the pieces of gradients")
    buffers = [aligned_empty((size,), np.uint8) if size else None for size in sizes]
    summed = [getattr(tensors, f"grad_{term}") for term in summed_by_entry(problem)]
    deltas = np.empty_like(tensors.lse) if len(problem.term_gradients) > len(summed) else None
    records = term_fields(problem, tensors), gradient_fields(problem, tensors)
    terms = [np.frombuffer(fields, np.int64) if fields else None for fields in records]
    strided, record = [getattr(tensors, name) for name in TENSORS], program.record.copy()
    arrays = *strided, tensors.lse, problem.key_padding, deltas, *buffers, *terms
    strides = (stride for array in strided for stride in array.strides[:3])
    _pack_tensors(record.data, 0, *map(address_of, arrays), *strides, in_place, problem.scale, problem.scale * LOG2_E)

    def call(_keep_alive: Any = arrays) -> None:
        for gradient in summed:
            gradient.fill(0)
        for units in program.waves:
            launch = address_of(record), len(units) * program.grid.cells, program.threads, program.scratch_size
            record["units"] = address_of(units)
            for record["round"] in range(program.grid.rounds):
                run_jobs(program.gradient_job, *launch)
            if any(sizes):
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


def _mask_numbers(problem: Problem) -> NDArray[np.int64]:
    """The place among the distinct masks of each batch item's and head's."""
    number = {mask: i for i, mask in enumerate(problem.distinct_masks)}
    numbers = np.array([number[mask] for mask in problem.masks]).reshape(problem.batch if problem.item_masks else 1, -1)
    return np.broadcast_to(numbers, (problem.batch, problem.heads)).copy()


def _program(problem: Problem, choose: Callable[[Mask, Work], Parts], variant: Variant) -> _Program:
    masks, n, partial_size = problem.distinct_masks, problem.n, _whole_lines(problem.d * variant.real_bytes)
    sums_size = partial_size + _whole_lines(problem.dv * variant.real_bytes)
    waves = _waves(problem, n * sums_size)

    work = Work(variant, problem.d, problem.dv, len(waves[0]), problem.threads, backward=True)
    parts = [choose(mask, work) for mask in masks]
    items = [items_of(mask, of_mask, work) for mask, of_mask in zip(masks, parts, strict=True)]
    all_items, repeats = [x for of_mask in items for x in of_mask], problem.group / len(masks)
    threads = threads_worth_waking(total_cost(all_items) * repeats * work.units, work.threads)
    may_cut_rows = "bias" not in summed_by_entry(problem)  # two row parts might share a row of its gradient
    grid = choose_grid(all_items, n, repeats, work._replace(threads=threads), may_cut_rows)
    schedules = [make_schedule(of_mask, grid, work) for of_mask in items]
    plans, scratch_size = _describe(schedules)

    band_size = int(np.diff(grid.edges).max()) * sums_size
    fits_scratch = grid.row_parts == grid.rounds == 1 and band_size <= _MOST_SCRATCH_SUMS
    partial_count = max(int(schedule.split_offsets[-1]) for schedule in schedules)
    fields = {"plans": plans, "plan_of": _mask_numbers(problem), "bands": grid.bands, **grid._asdict()}
    fields |= {name: getattr(problem, name) for name in ("heads", "group", "m", "n", "d", "dv")}
    fields |= {"partial_count": partial_count, "partial_size": partial_size, "sums_size": sums_size}
    _fill(record := np.zeros(1, CALL), fields | {"sums_offset": scratch_size})
    without_terms = variant_for(variant.dtype)
    return _Program(
        record,
        waves,
        grid,
        threads,
        compile_job(gradient_job, without_terms).address,
        0 if fits_scratch and not partial_count else compile_job(join_job, without_terms).address,
        scratch_size + band_size if fits_scratch else scratch_size,
        work.units * problem.group * partial_count * partial_size,
        0 if fits_scratch else work.units * grid.row_parts * n * sums_size,
        parts[0].describe(variant) if len(parts) == 1 else "a plan for each mask",
        (fields, schedules),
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

"""Planning and compiling a backward pass, and binding it to tensors."""

import struct
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.arguments import address_of
from attnbench.kernels.cpu.backward.arguments import CALL, HEAD, PLAN, TENSORS
from attnbench.kernels.cpu.backward.grid import Grid, choose_grid
from attnbench.kernels.cpu.backward.items import items_of, total_cost
from attnbench.kernels.cpu.backward.jobs import gradient_job, join_job
from attnbench.kernels.cpu.backward.schedule import Schedule, make_schedule
from attnbench.kernels.cpu.costs import threads_worth_waking
from attnbench.kernels.cpu.fetching import is_scattered
from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.schedule import Parts, Work
from attnbench.kernels.cpu.simd import CACHE_LINE
from attnbench.kernels.cpu.variant import compile_job, variant_for
from attnbench.kernels.protocol import Plan, Prepared
from attnbench.masks.mask import Mask
from attnbench.memory import aligned_empty, require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

_MOST_SCRATCH_SUMS = 16 << 20  # bytes; the thread pool never gives its scratch memory back
_MOST_WAVE_SUMS = 256 << 20  # bytes
_FAR = 1 << 20  # bytes of one head's K and V; below this, prefetching every key costs more than it saves
_pack_tensors = struct.Struct(f"{(CALL.names or ()).index('scale')}qd").pack_into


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
    sizes = problem.dtype.name, problem.batch, problem.heads, problem.kv_heads, problem.d, problem.dv, problem.threads
    build = partial(_program, problem, choose)
    with stage("plan"):
        program = (
            problem.masks[0].cached_plan((plan_backward, choice, sizes), build) if len(problem.masks) == 1 else build()
        )
    require_memory(program.partial_bytes + program.copy_bytes, "joining the pieces of gradients")
    return partial(_bind, program, problem)


def _bind(program: _Program, problem: Problem, tensors: Tensors) -> Prepared:
    strided = [getattr(tensors, name) for name in TENSORS]
    buffers = [
        aligned_empty((size,), np.uint8) if size else None for size in (program.partial_bytes, program.copy_bytes)
    ]
    arrays, record = (*strided, tensors.lse, problem.key_padding, None, *buffers), program.record.copy()
    _pack_tensors(
        record.data, 0, *map(address_of, arrays), *(x for array in strided for x in array.strides[:3]), problem.scale
    )

    def call(_keep_alive: Any = arrays) -> None:
        for units in program.waves:
            launch = address_of(record), len(units) * program.grid.cells, program.threads, program.scratch_size
            record["units"] = address_of(units)
            for record["round"] in range(program.grid.rounds):
                run_jobs(program.gradient_job, *launch)
            if program.join_job:
                run_jobs(program.join_job, *launch)

    return Prepared(call, program.detail)


def _whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def _waves(problem: Problem, sums_bytes: int) -> list[NDArray[np.int64]]:
    """The units that run at once, largest wave first."""
    units = np.array(list(np.ndindex(problem.batch, problem.kv_heads)))
    return np.array_split(units, min(len(units), len(units) * sums_bytes // _MOST_WAVE_SUMS + 1))


def _program(problem: Problem, choose: Callable[[Mask, Work], Parts]) -> _Program:
    variant, masks, n = variant_for(problem.dtype.name), problem.distinct_masks, problem.n
    is_narrow, partial_size = variant.stored_bytes < variant.real_bytes, _whole_lines(problem.d * variant.real_bytes)
    sums_size = partial_size + _whole_lines(problem.dv * variant.real_bytes)
    waves = _waves(problem, n * sums_size if is_narrow else 0)

    work = Work(variant, problem.d, problem.dv, len(waves[0]), problem.threads, backward=True)
    parts = [choose(mask, work) for mask in masks]
    items = [items_of(of_mask, work) for of_mask in parts]
    all_items, repeats = [x for of_mask in items for x in of_mask], problem.group / len(masks)
    threads = threads_worth_waking(total_cost(all_items) * repeats * work.units, work.threads)
    grid = choose_grid(all_items, n, repeats, work._replace(threads=threads), may_cut_rows=True)
    schedules = [make_schedule(of_mask, grid, work) for of_mask in items]
    plans, scratch_size = _describe(schedules, n * (problem.d + problem.dv) * variant.stored_bytes > _FAR)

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
        compile_job(gradient_job, variant).address,
        compile_job(join_job, variant).address if partial_count or has_copies else 0,
        scratch_size if has_copies else scratch_size + band_size,
        work.units * problem.group * partial_count * partial_size,
        work.units * grid.row_parts * n * sums_size if has_copies else 0,
        parts[0].describe(variant) if len(parts) == 1 else "a plan for each mask",
        (arrays, schedules),
    )


def _fill(record: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        record[name] = address_of(value) if isinstance(value, np.ndarray) else value


def _describe(schedules: list[Schedule], is_large: bool) -> tuple[NDArray[Any], int]:
    """A PLAN for each schedule, and the scratch memory that their jobs need."""
    plans, scratch_size = np.zeros(len(schedules), PLAN), 0
    for plan, (stages, rows, offsets) in zip(plans, schedules, strict=True):
        _fill(plan, {"split_rows": rows, "split_offsets": offsets, "split_count": len(rows)})
        for record, (job, variant, arrays, buffers) in zip((plan["first"], plan["second"]), stages, strict=False):
            arrays["buffers"] = np.cumsum([_whole_lines(size) for size in (HEAD.itemsize, *buffers)])
            _fill(record, arrays | {"job": compile_job(job, variant).address})
            record["far"] = is_large and "keys" in arrays and is_scattered(arrays["keys"])
            scratch_size = max(scratch_size, int(arrays["buffers"][-1]))
    return plans, scratch_size

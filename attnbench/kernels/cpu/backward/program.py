"""Planning and compiling a backward pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.arguments import address_of
from attnbench.kernels.cpu.backward.arguments import CALL, PLAN, TASK
from attnbench.kernels.cpu.backward.grid import Grid, choose_grid
from attnbench.kernels.cpu.backward.items import Items, items_of, total_cost
from attnbench.kernels.cpu.backward.jobs import gradient_job, join_job
from attnbench.kernels.cpu.backward.keys import key_fields, key_variant, keys_job
from attnbench.kernels.cpu.backward.schedule import Schedule, make_schedule
from attnbench.kernels.cpu.backward.term_gradients import (
    independent_units,
    summed_by_entry,
)
from attnbench.kernels.cpu.costs import threads_worth_waking
from attnbench.kernels.cpu.schedule import Parts, Work
from attnbench.kernels.cpu.simd import CACHE_LINE
from attnbench.kernels.cpu.variant import Variant, compile_job, variant_for
from attnbench.masks.mask import Mask
from attnbench.problem.problem import Problem

_MOST_SCRATCH_SUMS = 16 << 20  # bytes; the thread pool never gives its scratch memory back
_MOST_WAVE_SUMS = 256 << 20  # bytes

# For two passes.
_ALWAYS_KEPT_ENTRIES = 32 << 20  # bytes
_CACHED_WAVE = 4 << 20  # bytes for each thread; the second pass then finds in a cache what the first one used
_JOBS_PER_THREAD = 6
_LONGEST_JOB = 50_000_000  # cycles; Ctrl-C is seen between jobs


class Program(NamedTuple):
    """The compiled jobs and their plans. It holds no tensors, so it is kept with the mask."""

    record: NDArray[Any]  # a CALL, with the plan's fields set
    arrays: Any  # the records hold only their addresses
    waves: list[NDArray[np.int64]]
    grid: Grid
    threads: int
    detail: str
    scratch_size: int
    gradient_job: int
    closing_job: int = 0  # joins the pieces of gradients, or is the second pass
    partial_bytes: int = 0
    copy_bytes: int = 0  # for dK and dV if they are not summed in place; 0 if each job's scratch memory can hold them
    entry_bytes: int = 0  # for dS and P, between two passes


def _whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def _row_of_sums(problem: Problem, channels: int) -> int:
    return _whole_lines(channels * problem.dtype.summed.itemsize)


def _sums_size(problem: Problem) -> int:
    """The bytes of one key's sums for dK and dV."""
    return _row_of_sums(problem, problem.d) + _row_of_sums(problem, problem.dv)


def _waves(problem: Problem, unit_bytes: int, most_bytes: int) -> list[NDArray[np.int64]]:
    """The units that run at once. No wave is larger than the first."""
    groups = independent_units(problem)
    count = min(groups.shape[1], groups.shape[1] * unit_bytes // most_bytes + 1)
    return [wave for units in groups for wave in np.array_split(units, count)]


def _mask_numbers(problem: Problem) -> NDArray[np.int64]:
    """The place among the distinct masks of each batch item's and head's."""
    number = {mask: i for i, mask in enumerate(problem.distinct_masks)}
    numbers = np.array([number[mask] for mask in problem.masks]).reshape(problem.batch if problem.item_masks else 1, -1)
    return np.broadcast_to(numbers, (problem.batch, problem.heads)).copy()


def make_program(problem: Problem, choose: Callable[[Mask, Work], Parts], variant: Variant) -> Program:
    masks, waves = problem.distinct_masks, _waves(problem, problem.n * _sums_size(problem), _MOST_WAVE_SUMS)
    work = Work(variant, problem.d, problem.dv, len(waves[0]), problem.threads, backward=True)
    parts = [choose(mask, work) for mask in masks]
    items = [items_of(mask, of_mask, work) for mask, of_mask in zip(masks, parts, strict=True)]
    all_items, repeats = [x for of_mask in items for x in of_mask], problem.group / len(masks)
    work = work._replace(threads=threads_worth_waking(total_cost(all_items) * repeats * work.units, work.threads))
    detail = parts[0].describe(variant) if len(parts) == 1 else "a plan for each mask"
    may_cut_rows = "bias" not in summed_by_entry(problem)  # two row parts might share a row of its gradient
    if may_cut_rows and len(all_items) == 1 and _suits_two_passes(problem, all_items[0], work):
        return _in_two_passes(problem, all_items[0], work, detail)
    grid = choose_grid(all_items, problem.n, repeats, work, may_cut_rows)
    return _in_one_pass(problem, [make_schedule(of_mask, grid, work) for of_mask in items], waves, grid, work, detail)


def _entry_bytes(problem: Problem, items: Items) -> int:
    """For a unit's dS and P."""
    return problem.group * len(items.starts) * 2 * items.variant.real_bytes


def _row_bytes(problem: Problem) -> int:
    """Of a unit's Q and gradient."""
    return problem.group * problem.m * (problem.d + problem.dv) * problem.dtype.stored.itemsize


def _suits_two_passes(problem: Problem, items: Items, work: Work) -> bool:
    """Single rows, whose entries take no more memory than the tensors do. No row or key is cut, so none may be long."""
    entries = len(items.starts)
    if items.variant.lanes > 1 or entries >= 1 << 31:
        return False
    if _entry_bytes(problem, items) > max(_ALWAYS_KEPT_ENTRIES, 4 * _row_bytes(problem)):
        return False
    longest = max(np.diff(items.offsets).max(), np.bincount(items.starts, minlength=1).max())
    return work.threads == 1 or 2 * work.threads * longest <= entries


def _in_two_passes(problem: Problem, items: Items, work: Work, detail: str) -> Program:
    items = items._replace(variant=replace(items.variant, keeps_entries=True))
    entry_bytes, cost = _entry_bytes(problem, items), problem.group * total_cost([items])
    waves = _waves(problem, entry_bytes + _row_bytes(problem), work.threads * _CACHED_WAVE)
    parts = -(-work.threads * _JOBS_PER_THREAD // len(waves[0])) if work.threads > 1 else 1
    grid = Grid(np.array([0, problem.n]), max(parts, int(cost // _LONGEST_JOB)))
    schedule, fields = make_schedule([items], grid, work), key_fields(items, grid.row_parts)
    program = _compiled(problem, [schedule], waves, grid, work, f"{detail}, in two passes", fields)
    closing_job = compile_job(keys_job, key_variant(items.variant)).address
    return program._replace(closing_job=closing_job, entry_bytes=len(waves[0]) * entry_bytes)


def _in_one_pass(
    problem: Problem, schedules: list[Schedule], waves: list[NDArray[np.int64]], grid: Grid, work: Work, detail: str
) -> Program:
    partial_count = max(int(schedule.split_offsets[-1]) for schedule in schedules)
    program = _compiled(problem, schedules, waves, grid, work, detail, {"partial_count": partial_count})
    band_size = int(np.diff(grid.edges).max()) * _sums_size(problem)
    fits_scratch = grid.row_parts == grid.rounds == 1 and band_size <= _MOST_SCRATCH_SUMS
    joins = partial_count or not fits_scratch
    return program._replace(
        closing_job=compile_job(join_job, variant_for(work.variant.dtype)).address if joins else 0,
        scratch_size=program.scratch_size + (band_size if fits_scratch else 0),
        partial_bytes=work.units * problem.group * partial_count * _row_of_sums(problem, problem.d),
        copy_bytes=0 if fits_scratch else work.units * grid.row_parts * problem.n * _sums_size(problem),
    )


def _compiled(
    problem: Problem,
    schedules: list[Schedule],
    waves: list[NDArray[np.int64]],
    grid: Grid,
    work: Work,
    detail: str,
    own_fields: dict[str, Any],
) -> Program:
    """What both kinds of program have."""
    plans, scratch_size = _describe(schedules)
    fields = {"plans": plans, "plan_of": _mask_numbers(problem), "bands": grid.bands, **grid._asdict(), **own_fields}
    fields |= {name: getattr(problem, name) for name in ("heads", "group", "m", "n", "d", "dv")}
    fields |= {"partial_size": _row_of_sums(problem, problem.d), "sums_size": _sums_size(problem)}
    _fill(record := np.zeros(1, CALL), fields | {"sums_offset": scratch_size})
    job = compile_job(gradient_job, variant_for(work.variant.dtype)).address
    return Program(record, (fields, schedules), waves, grid, work.threads, detail, scratch_size, job)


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

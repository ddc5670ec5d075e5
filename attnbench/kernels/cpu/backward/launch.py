"""Binding a planned backward pass to tensors."""

import struct
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from attnbench.kernels.cpu.arguments import LOG2_E, address_of
from attnbench.kernels.cpu.backward.arguments import CALL, TENSORS
from attnbench.kernels.cpu.backward.program import Program, make_program
from attnbench.kernels.cpu.backward.term_gradients import (
    gradient_fields,
    summed_by_entry,
    write_row_gradients,
)
from attnbench.kernels.cpu.key_copies import FAR_APART
from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.schedule import Parts, Work
from attnbench.kernels.cpu.terms import term_fields
from attnbench.kernels.cpu.variant import variant_of
from attnbench.kernels.protocol import Plan, Prepared
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.spare_memory import reused_empty
from attnbench.stages import stage

_pack_tensors = struct.Struct(f"{(CALL.names or ()).index('scale')}qdd").pack_into


def plan_backward(problem: Problem, choose: Callable[[Mask, Work], Parts], choice: Hashable) -> Plan:
    """`choice` tells this `choose` from others, among the plans that a mask keeps."""
    variant = replace(variant_of(problem), sinks=False, lse=False)
    sizes = problem.batch, problem.heads, problem.kv_heads, problem.d, problem.dv, problem.threads
    key = plan_backward, choice, variant, sizes, *summed_by_entry(problem).items()
    build = partial(make_program, problem, choose, variant)
    with stage("plan"):
        program = problem.masks[0].cached_plan(key, build) if len(problem.masks) == 1 else build()
    return partial(_bind, program, problem)


def _sums_in_place(program: Program, problem: Problem, tensors: Tensors) -> bool:
    """Rows that lie far apart evict each other from the caches, and each is added to many times."""
    are_far_apart = any(
        abs(x.strides[2]) >= max(FAR_APART, 2 * x.shape[3] * x.itemsize) for x in (tensors.grad_k, tensors.grad_v)
    )
    return problem.dtype.stored == problem.dtype.summed and program.grid.row_parts == 1 and not are_far_apart


def _bind(program: Program, problem: Problem, tensors: Tensors) -> Prepared:
    in_place = _sums_in_place(program, problem, tensors)
    sizes = program.partial_bytes, 0 if in_place else program.copy_bytes, program.entry_bytes
    require_memory(sum(sizes), "joining the pieces of gradients")
    buffers = [reused_empty((size,), np.uint8) if size else None for size in sizes]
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
                run_jobs(program.closing_job, *launch)
        if deltas is not None:
            write_row_gradients(problem, tensors, deltas)

    return Prepared(call, program.detail)

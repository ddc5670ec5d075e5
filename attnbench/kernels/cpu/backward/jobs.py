"""The jobs that the thread pool runs.

A unit is one KV head of one batch item. Its keys are cut into bands, and each band's work into row parts. One job is
the only writer of its sums for dK and dV, so it needs no lock and adds in the same order every time.
"""

from typing import Any

import numpy as np

from attnbench.kernels.cpu.backward.arguments import PLAN, STAGE, call_at, plan_at, stage_at, task_at
from attnbench.kernels.cpu.backward.steps import clear_rows, fetch_row, write_sum
from attnbench.kernels.cpu.pool import call_job
from attnbench.kernels.cpu.variant import inline, pointer

_KEYS_AHEAD = 16
_PLAN_SIZE, _STAGE_SIZE = PLAN.itemsize, STAGE.itemsize


@inline
def _plan_address(args: Any, item: int, head: int) -> int:
    return args.plans + _PLAN_SIZE * pointer(args.plan_of, np.int64)[item * args.heads + head]


@inline
def _partials(args: Any, unit: int, member: int) -> int:
    return args.partials + (unit * args.group + member) * args.partial_count * args.partial_size


@inline
def _write_key_gradients(
    variant: Any, args: Any, item: int, kv_head: int, first: int, end: int, sums: int, copies: int
) -> None:
    grad_k = args.grad_k + item * args.grad_k_batch + kv_head * args.grad_k_head
    grad_v = args.grad_v + item * args.grad_v_batch + kv_head * args.grad_v_head
    copy_size = args.n * args.sums_size
    for key in range(first, end):
        row = sums + key * args.sums_size
        fetch_row(variant, grad_k + (key + _KEYS_AHEAD) * args.grad_k_row, args.d)
        fetch_row(variant, grad_v + (key + _KEYS_AHEAD) * args.grad_v_row, args.dv)
        write_sum(variant, grad_k + key * args.grad_k_row, True, row, copy_size, copies, args.d)
        write_sum(variant, grad_v + key * args.grad_v_row, True, row + args.partial_size, copy_size, copies, args.dv)


def gradient_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """One row part of one band, for each query head of a unit."""
    args, task = call_at(address), task_at(scratch)
    unit, cell = divmod(job, args.bands * args.row_parts)
    band, row_part = divmod(cell, args.row_parts)
    part = cell * args.rounds + args.round
    item, kv_head = pointer(args.units, np.int64)[2 * unit], pointer(args.units, np.int64)[2 * unit + 1]
    first, end = pointer(args.edges, np.int64)[band], pointer(args.edges, np.int64)[band + 1]

    if args.in_place:
        task.k_sums = args.grad_k + item * args.grad_k_batch + kv_head * args.grad_k_head
        task.v_sums = args.grad_v + item * args.grad_v_batch + kv_head * args.grad_v_head
        task.k_sums_row, task.v_sums_row = args.grad_k_row, args.grad_v_row
    else:
        if args.copies:
            task.k_sums = args.copies + (unit * args.row_parts + row_part) * args.n * args.sums_size
        else:
            task.k_sums = scratch + args.sums_offset - first * args.sums_size
        task.v_sums = task.k_sums + args.partial_size
        task.k_sums_row = task.v_sums_row = args.sums_size
    if args.round == 0 and not args.entries:
        clear_rows(variant, task.k_sums + first * task.k_sums_row, task.k_sums_row, end - first, args.d)
        clear_rows(variant, task.v_sums + first * task.v_sums_row, task.v_sums_row, end - first, args.dv)

    task.k = args.k + item * args.k_batch + kv_head * args.k_head
    task.v = args.v + item * args.v_batch + kv_head * args.v_head
    task.padding = args.padding + item * args.n if args.padding else 0
    for member in range(args.group):
        head = kv_head * args.group + member
        task.item, task.head = item, head
        task.q = args.q + item * args.q_batch + head * args.q_head
        task.out = args.out + item * args.out_batch + head * args.out_head
        task.grad = args.grad + item * args.grad_batch + head * args.grad_head
        task.grad_q = args.grad_q + item * args.grad_q_batch + head * args.grad_q_head
        by_row = (item * args.heads + head) * args.m * variant.real_bytes
        task.lse, task.deltas = args.lse + by_row, args.deltas + by_row
        task.partials = _partials(args, unit, member)
        task.entries = args.entries + (unit * args.group + member) * args.entry_count * 2 * variant.real_bytes
        plan = _plan_address(args, item, head)
        for stage in (plan, plan + _STAGE_SIZE):
            if stage_at(stage).job:
                bounds = pointer(stage_at(stage).bounds, np.int64)
                task.first, task.end = bounds[part], bounds[part + 1]
                call_job(stage_at(stage).job, address, stage, scratch)

    if not (args.in_place or args.copies or args.entries):
        _write_key_gradients(variant, args, item, kv_head, first, end, task.k_sums, 1)


def join_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """Add up one slice of a unit's partials of dQ, and of its copies of dK and dV."""
    args = call_at(address)
    slices = args.bands * args.row_parts
    unit, part = divmod(job, slices)
    item, kv_head = pointer(args.units, np.int64)[2 * unit], pointer(args.units, np.int64)[2 * unit + 1]
    for member in range(args.group):
        head = kv_head * args.group + member
        plan, partials = plan_at(_plan_address(args, item, head)), _partials(args, unit, member)
        rows, offsets = pointer(plan.split_rows, np.int64), pointer(plan.split_offsets, np.int64)
        grad_q, size = args.grad_q + item * args.grad_q_batch + head * args.grad_q_head, args.partial_size
        for i in range(plan.split_count * part // slices, plan.split_count * (part + 1) // slices):
            to, count = grad_q + rows[i] * args.grad_q_row, offsets[i + 1] - offsets[i]
            write_sum(variant, to, True, partials + offsets[i] * size, size, count, args.d)
    if args.copies:
        first, end = args.n * part // slices, args.n * (part + 1) // slices
        copies = args.copies + unit * args.row_parts * args.n * args.sums_size
        _write_key_gradients(variant, args, item, kv_head, first, end, copies, args.row_parts)

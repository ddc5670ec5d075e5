"""Choosing kernels and cutting the work into jobs from a call's sizes alone, in a microsecond or two."""

import struct
from array import array
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.arguments import SPOILED, address_of, call_fields, fold_bits, plan_fields
from attnbench.kernels.cpu.costs import row_costs, short_heights, threads_worth_waking, tile_costs
from attnbench.kernels.cpu.direct.job import MOST_KEYS, OF_CALL, OF_LAUNCH, PLAN_BYTES, direct_job
from attnbench.kernels.cpu.partials import merge_job, partial_size
from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.rows import row_buffers, row_variant, rows_job
from attnbench.kernels.cpu.simd import CACHE_LINE
from attnbench.kernels.cpu.target import target
from attnbench.kernels.cpu.terms import term_fields
from attnbench.kernels.cpu.tile import tile_buffers, tile_job
from attnbench.kernels.cpu.variant import Variant, compile_job, variant_for
from attnbench.kernels.plan.groups import FEW_ROWS
from attnbench.kernels.protocol import Prepared
from attnbench.memory import aligned_empty
from attnbench.problem.tensors import Tensors

_JOBS_PER_THREAD = 24
_LEAST_JOB, _LEAST_KEY_PART, _LONGEST_JOB = 8_000, 200_000, 20_000_000  # cycles
_ROWS_A_JOB = 256  # with booleans to read: enough to reuse a head's keys, and then more heads share the reading
# A search for a better order of rows runs on one thread. It pays only if the call takes several times as long.
_WORTH_A_SEARCH, _SEARCH_CYCLES_AN_ENTRY = 100_000_000, 300
_NARROW_BAND = 48  # keys
_CACHED_BYTES = 1 << 20
_pack_call = struct.Struct(f"{len(OF_CALL)}q").pack
_NO_BOOLEANS = 0, 0, 0, 0


class DirectCall(NamedTuple):
    """What `Problem` would say of a call. Row i attends to those of the keys `i + low <= key < i + high` in `keep`."""

    heads: int
    m: int
    n: int
    low: int
    high: int
    keep: NDArray[np.bool_] | None  # four axes, each 1 or whole, and the last whole and contiguous
    key_padding: NDArray[np.bool_] | None
    softcap: float | None
    scale: float
    threads: int
    dtype: str
    edge_bias: None = None


class _Form(NamedTuple):
    """All that a launch depends on. Lengths are rounded, so that a growing cache rarely needs a new one."""

    dtype: str
    terms: tuple[tuple[str, int], ...]  # fields of the variant
    q_shape: tuple[int, int, int, int]
    kv_heads: int
    dv: int
    row_keys: int  # the most that the band gives a row
    keep_items: int  # 0 with no booleans
    keep_heads: int
    threads: int


class _Launch(NamedTuple):
    function: int
    plan_fields: bytes
    fields: bytes
    jobs: int
    threads: int
    scratch_size: int
    fold: int
    partial_bytes: int
    merge: tuple[int, bytes, int] | None  # the function, plan and job count that join the parts of the keys
    arrays: list[Any]  # the fields hold only their addresses


def bind_directly(call: DirectCall, tensors: Tensors) -> Prepared | None:
    """None if a plan made beforehand would be worth its cost."""
    _, m, n, low, high, keep, padding, softcap, scale, threads, dtype, _ = call
    terms: tuple[tuple[str, int], ...] = ()
    if softcap or not (tensors.bias is tensors.slopes is tensors.sinks is tensors.lse is None):
        given = {"alibi": tensors.slopes, "softcap": softcap, "sinks": tensors.sinks, "lse": tensors.lse}
        terms = (("bias", 0 if tensors.bias is None else tensors.bias.itemsize),)
        terms += tuple((name, True) for name, x in given.items() if x is not None)
    row_keys = min(n, high - low)
    row_keys |= (1 << row_keys.bit_length() >> 3) - 1 if row_keys > 8 else 0  # up to three significant bits
    _, kv_heads, _, dv = tensors.v.shape
    keep_items, keep_heads, keep_rows, _ = _NO_BOOLEANS if keep is None else keep.shape
    form = dtype, terms, tensors.q.shape, kv_heads, dv, row_keys, keep_items, keep_heads, threads
    if (launch := _launch(form, False)) is None:
        return None

    booleans: tuple[int, ...] = _NO_BOOLEANS
    if keep is not None:
        by_item, by_head, by_row, _ = keep.strides
        booleans = address_of(keep), by_item * (keep_items > 1), by_head * (keep_heads > 1), by_row * (keep_rows > 1)
    partials = aligned_empty((launch.partial_bytes,), np.uint8) if launch.merge else None
    record = array("q", term_fields(call, tensors, launch.fold)) if terms else None  # type: ignore[arg-type]
    fields = call_fields(
        tensors, address_of(padding), address_of(partials), record.buffer_info()[0] if record else 0, scale
    )
    sizes = _pack_call(m, n, low, high, *booleans)

    def run(_keep_alive: Any = (call, tensors, partials, record)) -> None:
        if _attend(launch, fields, sizes):
            _attend(_launch(form, True), fields, sizes)
        if launch.merge:
            function, plan, jobs = launch.merge
            block = array("q", fields + plan)
            run_jobs(function, block.buffer_info()[0], jobs, 1, 0)

    return Prepared(run)


def _attend(launch: Any, fields: bytes, sizes: bytes) -> int:
    """Returns whether the careful kernels must do it again."""
    block = array("q", fields + launch.plan_fields + sizes + launch.fields)
    run_jobs(launch.function, block.buffer_info()[0], launch.jobs, launch.threads, launch.scratch_size)
    return block[SPOILED]


@lru_cache(maxsize=256)
def _launch(fields: tuple[Any, ...], careful: bool) -> _Launch | None:
    form = _Form(*fields)
    (batch, heads, m, d), dv = form.q_shape, form.dv
    group = heads // form.kv_heads
    folded = group if m < FEW_ROWS else 1
    rows, head_count = m * folded, heads // folded
    variant = Variant(form.dtype, target(), careful=careful, **dict(form.terms))  # type: ignore[arg-type]
    height = _height(variant, rows, form.row_keys)
    kernels = _kernels(variant, d, dv, height, form.keep_heads > 0)

    blocks, block_keys = -(-rows // height), form.row_keys + (height - 1) // folded
    cycles = int(batch * head_count * blocks * (kernels.block_cycles + kernels.key_cycles * block_keys))
    threads = threads_worth_waking(cycles, form.threads)
    if form.keep_items and rows > _ROWS_A_JOB and cycles > _WORTH_A_SEARCH * threads:
        heads_a_mask = batch * heads // (form.keep_items * form.keep_heads)
        if heads_a_mask * kernels.key_cycles / height > _SEARCH_CYCLES_AN_ENTRY * threads:
            return None
    wanted = max(1, min(threads * _JOBS_PER_THREAD * (threads > 1), cycles // _LEAST_JOB), cycles // _LONGEST_JOB)
    row_parts = -(-rows // _ROWS_A_JOB) if form.keep_heads == 1 else 1
    head_parts = head_count if form.keep_heads > 1 else min(head_count, -(-wanted // (batch * row_parts)))
    row_parts = min(blocks, max(row_parts, -(-wanted // (batch * head_parts))))
    jobs = batch * head_parts * row_parts
    key_parts = max(1, min(wanted // (3 * jobs), cycles // (jobs * _LEAST_KEY_PART)))
    if kernels.list_lanes:
        key_parts = max(key_parts, -(-block_keys // MOST_KEYS))
    if key_parts > 1 and rows > _ROWS_A_JOB:
        return None  # the partials would outweigh the output

    arrays = {"heads": np.arange(0, heads, folded)}
    sizes = {
        "d": d,
        "dv": dv,
        "group": group,
        "fold": fold_bits(folded),
        "head_count": head_count,
        "together": 1,
        "parts": 1,
        "partial_count": key_parts * blocks * height,
        "partial_size": partial_size(variant, dv),
        "prefetch": batch * head_count * block_keys * (d + dv) * variant.stored_bytes > _CACHED_BYTES,
    }
    merge = None
    if key_parts > 1:
        row, head = np.divmod(np.arange(rows, dtype=np.int32), folded)
        slots = np.arange(rows)[:, None] + blocks * height * np.arange(key_parts)
        arrays["rows"], arrays["slots"] = row << sizes["fold"] | head, slots.astype(np.int32)
        arrays["offsets"], arrays["bounds"] = key_parts * np.arange(rows + 1), np.array([0, rows])
        function = compile_job(merge_job, replace(variant, careful=False)).address
        merge = function, plan_fields(arrays, **sizes), batch * head_count
    values = kernels.fields | {
        "folded": folded,
        "height": height,
        "head_parts": head_parts,
        "row_parts": row_parts,
        "key_parts": key_parts,
        "streams": blocks == 1 and sizes["prefetch"],
    }
    return _Launch(
        compile_job(direct_job, variant_for("fp32")).address,
        plan_fields({"heads": arrays["heads"]}, **sizes),
        array("q", [values.get(name, 0) for name in OF_LAUNCH]).tobytes(),
        jobs * key_parts,
        threads,
        PLAN_BYTES + kernels.scratch_size,
        sizes["fold"],
        batch * head_count * sizes["partial_count"] * sizes["partial_size"],
        merge,
        [arrays, kernels],
    )


def _height(variant: Variant, rows: int, row_keys: int) -> int:
    """Only a few heights are ever chosen, since each one's first use is compiled."""
    short = short_heights(variant)
    if rows <= short[-1]:
        return next(height for height in short if height >= rows)
    if row_keys < _NARROW_BAND < rows:
        return min(4, short[-1])
    return variant.width if rows <= variant.width else 2 * variant.width


class _Kernels(NamedTuple):
    fields: dict[str, int]
    list_lanes: int  # 0 without the row kernel
    scratch_size: int
    block_cycles: float
    key_cycles: float
    arrays: list[Any]


@lru_cache(maxsize=64)
def _kernels(variant: Variant, d: int, dv: int, height: int, may_be_scattered: bool) -> _Kernels:
    is_tile = height >= variant.width
    list_lanes = int(may_be_scattered) if is_tile else height
    fields, arrays = {"list_lanes": list_lanes}, []

    def add(name: str, job: Any, variant: Variant, buffers: list[int]) -> None:
        arrays.append(np.cumsum([0, *(-(-size // CACHE_LINE) * CACHE_LINE for size in buffers)]))
        fields[f"{name}_function"], fields[f"{name}_buffers"] = (
            compile_job(job, variant).address,
            address_of(arrays[-1]),
        )

    if list_lanes:
        by_rows = row_variant(variant, list_lanes, d, dv)
        add("list", rows_job, by_rows, row_buffers(by_rows, d, dv))
        key_cycles, block_cycles, _ = row_costs(by_rows, d, dv)
    if is_tile:
        by_tiles = replace(variant, lanes=height)
        add("tile", tile_job, by_tiles, tile_buffers(by_tiles, d, dv))
        tile = tile_costs(by_tiles, d, dv)
        if list_lanes:
            fields["key_cost"] = int(16 * tile.key / key_cycles)
            fields["block_cost"] = int(16 * (tile.window - height * block_cycles) / key_cycles)
        key_cycles, block_cycles = tile
    return _Kernels(fields, list_lanes, max(int(x[-1]) for x in arrays), block_cycles, key_cycles, arrays)

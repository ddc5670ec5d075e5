"""Choosing kernels and cutting the work into jobs from a call's sizes alone."""

from array import array
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from attnbench.kernels.cpu.arguments import address_of, fold_bits, plan_fields
from attnbench.kernels.cpu.costs import heights, row_costs, short_heights, threads_worth_waking, tile_costs
from attnbench.kernels.cpu.direct.job import MOST_KEYS, OF_LAUNCH, PLAN_BYTES, direct_job
from attnbench.kernels.cpu.partials import merge_job, partial_size
from attnbench.kernels.cpu.rows import row_buffers, row_variant, rows_job
from attnbench.kernels.cpu.simd import CACHE_LINE
from attnbench.kernels.cpu.target import target
from attnbench.kernels.cpu.tile import tile_buffers, tile_job
from attnbench.kernels.cpu.variant import Variant, compile_job, variant_for
from attnbench.kernels.plan.groups import FEW_ROWS

_JOBS_PER_THREAD = 24
_LEAST_JOB, _LEAST_KEY_PART, _LONGEST_JOB = 8_000, 200_000, 20_000_000  # cycles
_MANY = 256  # rows, or keys in a row
_LEAST_ROWS_A_JOB = 128  # while heads can be cut instead: enough to reuse a head's keys from the cache
# A search for a better order of rows runs on one thread. It pays only if the call takes several times as long.
_WORTH_A_SEARCH, _SEARCH_CYCLES_AN_ENTRY = 100_000_000, 300
_SECOND_CACHE, _THIRD_CACHE = 1 << 20, 12 << 20  # about the bytes of K and V that each can be trusted to hold


class _Form(NamedTuple):
    """All that a launch depends on. Lengths are rounded, so that a growing cache rarely needs a new one."""

    dtype: str
    terms: tuple[tuple[str, int], ...]  # fields of the variant
    q_shape: tuple[int, int, int, int]
    kv_heads: int
    dv: int
    row_keys: int  # the most that the band gives a row
    slides: bool  # whether that is fewer than all, so that a block uses more keys than any of its rows
    keep_size: int  # the bytes of an element of the array that keeps keys, or 0 with none
    keep_items: int
    keep_heads: int
    threads: int


class Launch(NamedTuple):
    form: _Form
    careful: bool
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


@lru_cache(maxsize=256)
def choose_launch(fields: tuple[Any, ...], careful: bool) -> Launch | None:
    """`fields` are those of a _Form. Returns None if a plan made beforehand would be worth its cost."""
    form = _Form(*fields)
    (batch, heads, m, d), dv = form.q_shape, form.dv
    group = heads // form.kv_heads
    folded = group if m < FEW_ROWS else 1
    rows, head_count = m * folded, heads // folded
    variant = Variant(form.dtype, target(), careful=careful, **dict(form.terms))  # type: ignore[arg-type]
    height = _height(variant, rows, form)
    kernels = _kernels(variant, d, dv, height, form.keep_size == 1)

    blocks, block_keys = -(-rows // height), form.row_keys + -(-(height - 1) // folded)
    cycles = int(batch * head_count * blocks * (kernels.block_cycles + kernels.key_cycles * block_keys))
    threads = threads_worth_waking(cycles, form.threads)
    if form.keep_size == 1 and rows > _MANY and cycles > _WORTH_A_SEARCH * threads:
        heads_a_mask = batch * heads // (form.keep_items * form.keep_heads)
        if heads_a_mask * kernels.key_cycles / height > _SEARCH_CYCLES_AN_ENTRY * threads:
            return None
    head_parts, row_parts, key_parts = _parts(form, head_count, rows, height, cycles, threads)
    if kernels.list_lanes or form.keep_size:
        key_parts = max(key_parts, -(-block_keys // MOST_KEYS))
    if key_parts > 1 and rows > _MANY:
        return None  # the partials would outweigh the output

    bytes_read = batch * head_count * block_keys * (d + dv) * variant.stored_bytes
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
        "prefetch": bytes_read > _SECOND_CACHE,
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
        "keep_size": form.keep_size,
        "folded": folded,
        "height": height,
        "head_parts": head_parts,
        "row_parts": row_parts,
        "key_parts": key_parts,
        "streams": blocks == 1 < height and bytes_read > _THIRD_CACHE,  # one row is best left to the CPU
    }
    return Launch(
        form,
        careful,
        compile_job(direct_job, variant_for("fp32")).address,
        plan_fields({"heads": arrays["heads"]}, **sizes),
        array("q", [values.get(name, 0) for name in OF_LAUNCH]).tobytes(),
        batch * head_parts * row_parts * key_parts,
        threads,
        kernels.scratch_size,
        sizes["fold"],
        batch * head_count * sizes["partial_count"] * sizes["partial_size"],
        merge,
        [arrays, kernels],
    )


def _parts(form: _Form, heads: int, rows: int, height: int, cycles: int, threads: int) -> tuple[int, int, int]:
    """Into how many parts a batch item's heads, rows and keys are cut. Each job writes its own plan."""
    batch, blocks = form.q_shape[0], -(-rows // height)
    jobs = min(threads * _JOBS_PER_THREAD if threads > 1 else 1, cycles // _LEAST_JOB)
    wanted = -(-max(1, jobs, cycles // _LONGEST_JOB) // batch)
    if form.keep_heads > 1:
        head_parts = heads
    elif form.keep_size or form.row_keys < _MANY:  # the plan costs enough that heads should share it
        wanted = -(-wanted // 3)
        head_parts = min(heads, -(-wanted // -(-rows // _LEAST_ROWS_A_JOB)))
    else:
        head_parts = min(heads, wanted)
    row_parts = -(-wanted // head_parts)
    if form.keep_size > 1:  # the kernel reads the bias again, and should find it cached
        row_parts = max(row_parts, -(-rows * form.row_keys * form.keep_size // (_SECOND_CACHE // 4)))
    row_parts = min(row_parts, blocks)
    parts = head_parts * row_parts
    key_parts = min(8 * threads, cycles // _LEAST_KEY_PART) // (batch * parts) if threads > 1 and rows <= _MANY else 1
    return head_parts, row_parts, max(1, key_parts)


def _height(variant: Variant, rows: int, form: _Form) -> int:
    """Only a few heights are ever chosen, since each one's first use is compiled."""
    short, d = short_heights(variant), form.q_shape[3]
    if rows <= short[-1]:
        return next(height for height in short if height >= rows)
    if min(rows, form.row_keys) >= 4 * _MANY and not form.keep_size:
        return heights(variant)[-1]

    def cycles(height: int) -> float:
        costs = tile_costs if height >= variant.width else row_costs
        key, window, *_ = costs(replace(variant, lanes=height), d, form.dv)
        return -(-rows // height) * (window + key * (form.row_keys + (height - 1 if form.slides else 0)))

    return min(variant.width if rows <= variant.width else 2 * variant.width, min(4, short[-1]), key=cycles)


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
        arrays.append(np.cumsum([PLAN_BYTES, *(-(-size // CACHE_LINE) * CACHE_LINE for size in buffers)]))
        fields[f"{name}_function"] = compile_job(job, variant).address
        fields[f"{name}_buffers"] = address_of(arrays[-1])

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

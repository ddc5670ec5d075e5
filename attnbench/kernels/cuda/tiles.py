"""Launching tile.cu and hopper.cu: the shape of a block, and the height of a window."""

import struct
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from attnbench.kernels.cuda.operands import Launches, as_struct, exponent_scale, shape_constants
from attnbench.kernels.cuda.program import Program
from attnbench.kernels.cuda.runtime import Gpu, Specs
from attnbench.kernels.cuda.shares import cached_plan
from attnbench.kernels.cuda.tile_plan import plan_tiles
from attnbench.kernels.cuda.tiling import TILE_KEYS
from attnbench.kernels.plan.windows import plan_windows, sample_windows
from attnbench.kernels.protocol import Prepared
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import FP32, INT8, DType
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

WIDEST = 256  # channels: the output's accumulators must fit in registers
_SHORT_WINDOW_COST = 1.2  # of a place in a window of 64 rows against one of 128, which reads K and V half as often


class Variant(NamedTuple):
    name: str  # "tile" or "hopper"
    dtype: DType
    d: int
    dv: int
    height: int
    sign: int = 1  # of the scale
    out_alignment: int = 16


def heights(name: str, dtype: DType, d: int, dv: int) -> tuple[int, ...]:
    """A warp of tile.cu takes 32 rows only where two sets of accumulators fit in its registers."""
    return (64, 128) if name == "hopper" or (dtype is not FP32 and max(d, dv) <= 128) else (64,)


@cache
def tile_program(variant: Variant, shared_limit: int) -> Program:
    """BLOCKS, the blocks that share a multiprocessor, is the most that leaves each enough registers not to spill."""
    name, dtype, d, dv, height, sign, out_alignment = variant
    item, widest = dtype.stored.itemsize, max(d, dv)
    k_bytes, v_bytes = (-(-width * item // 128) * 128 for width in (d, dv))
    if name == "hopper":
        threads, step, shared = 2 * height, 64, height * k_bytes + 2 * 64 * (k_bytes + v_bytes)
        blocks = 1 if widest > 128 else 4 if widest <= 64 and height == 64 else 2
    else:
        threads, step = 128, _keys_at_a_time(dtype, dv)
        if height * k_bytes + step * (k_bytes + v_bytes) > shared_limit:
            step //= 2
        shared = height * k_bytes + step * (k_bytes + v_bytes)
        blocks = 3 if height == 64 and widest <= (64 if dtype is FP32 else 128) else 2
    out_wide = min(2 if item == 2 else 4, out_alignment // item)  # a thread holds that many neighbouring columns
    block = ("HEIGHT", height), ("THREADS", threads), ("STEP", step), ("BLOCKS", blocks)
    constants = (*shape_constants(dtype, d, dv), *block, ("SIGN", f"({sign})"), ("OUT_WIDE", out_wide))
    return Program(name, constants, threads, shared)


def _keys_at_a_time(dtype: DType, dv: int) -> int:
    """fp32 and int8 keep second sums beside the output's, so they have registers for fewer scores."""
    if dtype is FP32:
        return 32 if dv <= 128 else 16
    return 32 if dtype is INT8 and dv > 192 else 64


def places_for_entry(problem: Problem, height: int, exact: bool = False) -> float:
    """The scores that windows of this height compute for each one kept: from a sample, unless `exact`."""
    places = entries = 0.0
    for mask, heads in problem.heads_by_mask.items():
        tiles = mask.cached(("GPU tiles", height, exact), partial(_count_tiles, mask, height, exact))
        places, entries = places + len(heads) * tiles * height * TILE_KEYS, entries + len(heads) * mask.nnz
    return places / max(1, entries)


def _count_tiles(mask: Mask, height: int, exact: bool) -> float:
    with stage("plan"):
        windows, weights = (plan_windows(mask, height), 1) if exact else sample_windows(mask, height)[:2]
    return float((weights * -(-windows.key_counts // TILE_KEYS)).sum())


def best_height(name: str, problem: Problem, specs: Specs) -> int:
    tall_windows = problem.batch * problem.heads * -(-problem.m // 128)
    if 128 not in heights(name, problem.dtype, problem.d, problem.dv) or tall_windows < specs.processors:
        return 64
    return 128 if places_for_entry(problem, 128) <= _SHORT_WINDOW_COST * places_for_entry(problem, 64) else 64


def prepare_tiles(name: str, gpu: Gpu, problem: Problem, tensors: Tensors, height: int) -> Prepared:
    plan = cached_plan(gpu, problem, ("tiles", height), partial(plan_tiles, gpu, problem, height))
    launches, scale = Launches(gpu, problem), exponent_scale(problem, tensors)
    # The kernels take a row's maximum before they scale it, and mask with -infinity: both need a positive scale.
    sign = int(np.sign(scale)) if abs(scale) > 1e-37 else 0
    q, k, v = map(launches.in_chunks, tensors[:3])
    operands = launches.operands(replace(tensors, q=q, k=k, v=v), abs(scale) if sign else 1, plan.slots)
    variant = Variant(name, problem.dtype, problem.d, problem.dv, height, sign, launches.alignment(tensors.out))
    addresses = as_struct(struct.pack("5Q", *map(launches.address, plan.arrays)))
    launches.add(tile_program(variant, gpu.specs.shared_bytes), plan.jobs, operands, addresses)
    launches.merge(operands, plan.cuts)
    return launches.prepared(tensors.out, f"{height} rows, fill {plan.fill:.2f}")

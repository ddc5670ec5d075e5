"""Launching rows.cu: how a row's channels are spread over threads."""

from functools import cache, partial

import numpy as np

from attnbench.kernels.cuda.operands import CHUNK, Launches, exponent_scale, shape_constants
from attnbench.kernels.cuda.program import Program
from attnbench.kernels.cuda.row_plan import plan_rows
from attnbench.kernels.cuda.runtime import Gpu
from attnbench.kernels.cuda.shares import cached_plan
from attnbench.kernels.protocol import Prepared
from attnbench.problem.dtypes import INT8, DType
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_MOST_LANES = 256


@cache
def rows_program(dtype: DType, d: int, dv: int, alignment: int) -> tuple[Program, int, int]:
    """The variant that reads `alignment` bytes at a time, with the pieces in a block and the slices of V."""
    wide = alignment // dtype.stored.itemsize
    k_chunks, v_chunks = d // wide, dv // wide
    chunks = max(k_chunks, v_chunks)
    # A lane likes 16 bytes of a row, and takes more only to keep a piece within one warp, as far as registers allow.
    most_held = min(4, CHUNK // wide)
    lanes = min(32, _power_of_two(chunks, min(most_held, CHUNK // alignment)))
    lanes = min(_MOST_LANES, max(lanes, _power_of_two(chunks, most_held)))
    k_held, v_held = (min(most_held, -(-count // lanes)) for count in (k_chunks, v_chunks))
    unroll = 4 if dtype is INT8 or (k_held + v_held) * alignment <= 64 else 2
    constants = ("WIDE", wide), ("LANES", lanes), ("K_HELD", k_held), ("V_HELD", v_held), ("UNROLL", unroll)
    threads, shared = (lanes, 2 * unroll * lanes // 32 * dtype.summed.itemsize) if lanes > 32 else (128, 0)
    program = Program("rows", shape_constants(dtype, d, dv) + constants, threads, shared)
    return program, threads // lanes, -(-v_chunks // (lanes * v_held))


def _power_of_two(chunks: int, held: int) -> int:
    """The fewest lanes, a power of two, that cover these chunks."""
    return 1 << (-(-chunks // held) - 1).bit_length()


def prepare_rows(gpu: Gpu, problem: Problem, tensors: Tensors, longest: int) -> Prepared:
    plan = cached_plan(gpu, problem, ("rows", longest), partial(plan_rows, gpu, problem, longest))
    launches, units = Launches(gpu, problem), problem.batch * problem.heads
    alignment = min(map(launches.alignment, tensors[:4]))
    program, pieces_in_block, slices = rows_program(problem.dtype, problem.d, problem.dv, alignment)
    operands = launches.operands(tensors, exponent_scale(problem, tensors), units * plan.slots)
    items, heads, count, _ = plan.pieces.shape
    steps = np.int64(heads * count if items > 1 else 0), np.int64(count if heads > 1 else 0)
    blocks = -(-count // pieces_in_block)
    sizes = np.uint32(count), np.uint32(blocks), np.uint32(plan.slots)
    launches.add(program, blocks * slices * units, operands, plan.pieces, plan.keys, *steps, *sizes)
    launches.merge(operands, plan.cuts)
    return launches.prepared(tensors.out, f"pieces of {longest} keys")

"""The shape of a block of each tensor-core kernel: its rows, the keys that it takes at a time, and its shared memory.

BLOCKS, the blocks that share a multiprocessor, is the most that leaves each enough registers not to spill.
"""

from functools import cache

from attnbench.kernels.cuda.program import Constants, Program
from attnbench.kernels.cuda.variant import SCORE_TERMS, Flag, Variant
from attnbench.problem.dtypes import FP32, DType

WIDEST = 256  # channels: the output's accumulators must fit in registers
_SHORTEST_STEP = 16  # keys
_RESERVED = 1024  # bytes of shared memory that the driver adds to each block


def heights(kernel: str, dtype: DType, d: int, dv: int, flags: Flag) -> tuple[int, ...]:
    """A warp of tile.cu takes 32 rows only where two sets of accumulators fit in its registers."""
    fits_two = dtype is not FP32 and max(d, dv) <= 128 and not flags & (SCORE_TERMS | Flag.BACKWARD)
    return (64, 128) if kernel == "hopper" or fits_two else (64,)


@cache
def forward_program(variant: Variant, shared_limit: int) -> Program:
    height, widest, terms = variant.height, max(variant.d, variant.dv), bool(variant.flags & SCORE_TERMS)
    k_bytes, v_bytes = _row_bytes(variant)
    if variant.kernel == "hopper":
        threads, step, key_bytes = 2 * height, 64, 2 * (k_bytes + v_bytes)
        blocks = 1 if widest > 128 else 4 if widest <= 64 and height == 64 else 2
    else:
        # fp32 keeps second sums beside the output's, so it has registers for fewer scores.
        most = 64 if variant.dtype is not FP32 else 32 if variant.dv <= 128 else 16
        threads, key_bytes = 128, k_bytes + v_bytes
        step = _step_that_fits(most, height * k_bytes, key_bytes, shared_limit)
        blocks = 3 if height == 64 and widest <= (64 if variant.dtype is FP32 else 128) else 2
    if terms:
        blocks = max(1, blocks - 1)
    constants = (*_constants(variant, threads, step, blocks), ("SIGN", f"({variant.sign})"))
    return Program(variant.kernel, constants, threads, height * k_bytes + step * key_bytes)


@cache
def backward_programs(of_pass: Variant, shared_limit: int) -> list[Program]:
    """The launches of one pass. By keys, wide heads have one for dK and one for dV."""
    d, dv, row_bytes = of_pass.d, of_pass.dv, sum(_row_bytes(of_pass))
    if Flag.BY_KEYS not in of_pass.flags:
        gradients = [(True, False)]
    else:
        gradients = [(True, True)] if d + dv <= WIDEST else [(True, False), (False, True)]
    programs = []
    for first, second in gradients:
        columns = (d if first else 0) + (dv if second else 0)
        most = 64 if columns <= 64 else 32 if columns <= 128 else 16
        step = _step_that_fits(most, 64 * row_bytes, 2 * row_bytes, shared_limit)
        constants = (*_constants(of_pass, 128, step, 2), ("SUMS_FIRST", int(first)), ("SUMS_SECOND", int(second)))
        programs.append(Program("tile_backward", constants, 128, (64 + 2 * step) * row_bytes))
    return programs


def _row_bytes(variant: Variant) -> tuple[int, int]:
    """Of K and of V in shared memory."""
    item = variant.dtype.stored.itemsize
    return -(-variant.d * item // 128) * 128, -(-variant.dv * item // 128) * 128


def _step_that_fits(most: int, window_bytes: int, key_bytes: int, shared_limit: int) -> int:
    """The most keys with which two blocks share a multiprocessor, or else with which one fits."""
    steps = [step for step in (64, 32, _SHORTEST_STEP) if step <= most]
    limits = (shared_limit - _RESERVED) // 2, shared_limit
    return next(step for limit in limits for step in steps if window_bytes + step * key_bytes <= limit)


def _constants(variant: Variant, threads: int, step: int, blocks: int) -> Constants:
    item = variant.dtype.stored.itemsize
    out_wide = min(2 if item == 2 else 4, variant.alignment // item)  # a thread holds that many neighbouring columns
    block = ("HEIGHT", variant.height), ("THREADS", threads), ("STEP", step), ("BLOCKS", blocks)
    return *variant.constants, *block, ("OUT_WIDE", out_wide)

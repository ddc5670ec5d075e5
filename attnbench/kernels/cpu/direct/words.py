"""Sets of keys as 64-bit words, in Numba code. Bit b of the word at `start` stands for key `start + b`."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from attnbench.kernels.cpu.simd import I8, I64
from attnbench.kernels.cpu.variant import pointer

WORD = 64
# Compiled into the job that calls it, and cached with that. Left for LLVM to inline, which is far quicker at it.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, code, __, values: code.ctpop(values[0])


@intrinsic
def _pack_booleans(_: Any, address: Any) -> Any:
    def lower(_: Any, code: Any, __: Any, values: Any) -> Any:
        kind = ir.VectorType(I8, WORD)
        booleans = code.load(code.inttoptr(values[0], kind.as_pointer()), align=1, typ=kind)
        return code.bitcast(code.icmp_unsigned("!=", booleans, ir.Constant(kind, None)), I64)

    return types.int64(types.int64), lower


@helper
def lowest_bits(count: int) -> int:
    return -1 if count >= WORD else (1 << max(count, 0)) - 1


@helper
def kept_keys(booleans: int, n: int, start: int, first: int, end: int) -> int:
    """Of the keys `first <= key < end`, those that a row of n booleans keeps, or all if its address is 0."""
    word = lowest_bits(end - start) & ~lowest_bits(first - start)
    if not booleans:
        return word
    if n >= WORD:
        loaded = min(start, n - WORD)  # never past the row's end
        return word & (_pack_booleans(booleans + loaded) >> (start - loaded))
    packed = 0
    for key in range(n):
        packed |= int(pointer(booleans, np.uint8)[key] != 0) << key
    return word & packed

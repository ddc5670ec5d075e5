"""Sets of keys as 64-bit words, in Numba code. Bit b of the word at `start` stands for key `start + b`."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from attnbench.kernels.cpu.simd import I64
from attnbench.kernels.cpu.variant import pointer

WORD = 64
# Compiled into the job that calls it, and cached with that. Left for LLVM to inline, which is far quicker at it.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, code, __, values: code.ctpop(values[0])


def _packer(bits: int, least_dropped: int, dropped: int) -> Any:
    """Makes a word of 64 elements that are each `bits` wide. It drops `dropped` bit patterns in a row."""

    def lower(_: Any, code: Any, __: Any, values: Any) -> Any:
        kind = ir.VectorType(ir.IntType(bits), WORD)
        elements = code.load(code.inttoptr(values[0], kind.as_pointer()), align=1, typ=kind)
        above = code.sub(elements, ir.Constant(kind, [least_dropped] * WORD))
        return code.bitcast(code.icmp_unsigned(">=", above, ir.Constant(kind, [dropped] * WORD)), I64)

    return intrinsic(lambda _, address: (types.int64(types.int64), lower))


# Of a bias, the type's minimum and -inf are dropped. Their bits are consecutive numbers.
_pack_booleans, _pack_bf16, _pack_fp32 = _packer(8, 0, 1), _packer(16, 0xFF7F, 2), _packer(32, 0xFF7FFFFF, 2)


@helper
def lowest_bits(count: int) -> int:
    return -1 if count >= WORD else (1 << max(count, 0)) - 1


@helper
def kept_keys(row: int, size: int, n: int, start: int, first: int, end: int) -> int:
    """Of the keys `first <= key < end`, those that a row of n elements keeps, or all if its address is 0.

    Elements of one byte are booleans. Wider ones are a bias in bf16 or fp32, and then n is at least a word.
    """
    word = lowest_bits(end - start) & ~lowest_bits(first - start)
    if not row:
        return word
    if n >= WORD:
        loaded = min(start, n - WORD)  # never past the row's end
        at = row + size * loaded
        packed = _pack_booleans(at) if size == 1 else _pack_bf16(at) if size == 2 else _pack_fp32(at)
        return word & (packed >> (start - loaded))
    packed = 0
    for key in range(n):
        packed |= int(pointer(row, np.uint8)[key] != 0) << key
    return word & packed

"""How each element type is read, multiplied and written on this CPU."""

import math
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from attnbench.kernels.cpu.simd import (
    F32,
    F64,
    I8,
    I16,
    I32,
    Pointer,
    Value,
    call,
    constant,
    fma,
    larger,
    select,
    smaller,
)
from attnbench.kernels.cpu.target import Target
from attnbench.kernels.cpu.vectors import Part, exp2, exp2_factors
from attnbench.problem.dtypes import DTYPES
from attnbench.problem.quantise import INT8_MAX

_STORED = {"fp64": F64, "fp32": F32, "fp16": I16, "bf16": I16, "int8": I8}
_EXP2_DEGREE = {"fp16": 4, "bf16": 3, "int8": 3}  # each well inside the type's own rounding
_ROUNDER = 1.5 * 2**23  # adding it to a float leaves the nearest integer in the low bits
_BYTE_ROUNDER = 2.0**23  # the same for a positive float, and its other bits all leave in a shift by a byte
_BYTE_STEPS, _BYTE_DEGREE = 255, 2


@dataclass(frozen=True)
class Arithmetic:
    """Products are taken a word at a time: one float, or `pack` narrow elements for a dot-product instruction.

    Without such an instruction, narrow types are widened as they are read.
    """

    dtype: str
    cpu: Target
    careful: bool = False  # a dropped key adds nothing even if it holds NaN, at about half the speed

    @property
    def stored(self) -> ir.Type:
        return _STORED[self.dtype]

    @property
    def real(self) -> ir.Type:
        return F64 if self.dtype == "fp64" else F32

    @property
    def stored_bytes(self) -> int:
        return DTYPES[self.dtype].stored.itemsize

    @property
    def real_bytes(self) -> int:
        return DTYPES[self.dtype].summed.itemsize

    @property
    def width(self) -> int:
        """Floats, or words, in a vector."""
        return self.cpu.vector_bytes // self.real_bytes

    @property
    def pack(self) -> int:
        has_dot = {"bf16": self.cpu.bf16_dot, "int8": self.cpu.int8_dot}.get(self.dtype, False)
        return 4 // self.stored_bytes if has_dot else 1

    @property
    def is_widened(self) -> bool:
        return self.stored_bytes < 4 and self.pack == 1

    @property
    def word(self) -> ir.Type:
        return I32 if self.pack > 1 else self.real

    @property
    def sum_kind(self) -> ir.Type:
        return I32 if self.pack == 4 else self.real

    @property
    def lowest(self) -> float:
        """A maximum to start from. Unlike -inf, it can be subtracted from itself."""
        return -1e308 if self.dtype == "fp64" else -3e38

    def zeros(self) -> Value:
        return constant(self.sum_kind, 0, self.width)

    def load_reals(self, row: Pointer, part: Part) -> Value:
        return self.widen(row.load(part[0], self.width, part[1]))

    def widen(self, x: Value) -> Value:
        if self.dtype == "int8":
            return x.convert("sitofp", F32)
        if self.dtype == "bf16":
            return (x.convert("zext", I32) << 16).view(F32)
        if self.dtype == "fp16":
            return x.view(ir.HalfType()).convert("fpext", F32) if self.cpu.converts_fp16 else _widen_fp16(x)
        return x

    def store_reals(self, row: Pointer, part: Part, x: Value) -> None:
        """Round to nearest, ties to even."""
        if self.dtype == "int8":
            x = (smaller(larger(x, -INT8_MAX), INT8_MAX) + _ROUNDER).view(I32).convert("trunc", I8)
        elif self.dtype == "bf16":
            bits = x.view(I32)
            x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).convert("trunc", I16)
        elif self.dtype == "fp16":
            x = x.convert("fptrunc", ir.HalfType()).view(I16) if self.cpu.converts_fp16 else _narrow_fp16(x)
        row.store(part[0], x, part[1])

    def load_words(self, row: Pointer, part: Part) -> Value:
        """A vector of words, from a part of `width * pack` elements."""
        if self.pack == 1:
            return self.load_reals(row, part)
        return row.load(part[0], self.width * self.pack, part[1]).view(I32)

    def load_key_words(self, row: Pointer, part: Part) -> Value:
        """VNNI wants one side unsigned. Adding 128 to K adds the same to all of a row's scores: softmax ignores it."""
        words = self.load_words(row, part)
        return (words.view(I8) ^ -128).view(I32) if self.pack == 4 else words

    def multiply_add(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        if self.pack == 1:
            return fma(unsigned, signed, sums)
        if self.pack == 2:
            pairs = (x.view(I16).ir for x in (unsigned, signed))
            return call("llvm.x86.avx512bf16.dpbf16ps.512", sums.ir.type, sums.ir, *pairs)
        return call(f"llvm.x86.avx512.vpdpbusd.{32 * self.width}", sums.ir.type, sums.ir, unsigned.ir, signed.ir)

    def weigh(self, sums: Value, weights: Value, values: Value) -> Value:
        """Add weighted values: floats, or words of either."""
        if self.careful:  # a dropped key's weight is -0, unlike one that merely underflowed
            element = I16 if weights.is_integer else ir.IntType(8 * self.real_bytes)
            values = select(weights.view(element) < 0, 0, values.view(element)).view(values.kind)
        return self.multiply_add(sums, weights, values) if weights.is_integer else fma(weights, values, sums)

    def as_real(self, sums: Value) -> Value:
        return sums.convert("sitofp", F32) if sums.is_integer else sums

    def probability(self, below_top: Value) -> Value:
        """2**x, as precisely as the type needs. Where tiles use bytes it has their scale, so that partials join."""
        weight = exp2(below_top, _EXP2_DEGREE.get(self.dtype))
        if self.pack == 4:
            return weight * _BYTE_STEPS
        return select(below_top.equals(-math.inf), -0.0, weight) if self.careful else weight

    def probability_word(self, below_top: list[Value]) -> Value:
        """The probabilities of `pack` keys, in one word. Bytes stand for 255 times theirs."""
        if self.pack == 4:
            first, *others = (self._probability_byte(x).view(I32) for x in below_top)
            return reduce(lambda word, i: word | (others[i] << 8 * (i + 1)), range(3), first & 0xFF)
        if self.pack == 2:  # truncation is enough: the total is taken of the same values, which cancels its bias
            low, high = (self.probability(x).view(I32) for x in below_top)
            return (low >> 16) | (high & -0x10000)
        return self.probability(below_top[0])

    def add_probabilities(self, total: Value, word: Value) -> Value:
        if self.pack == 1:
            return total + word
        ones = 0x3F803F80 if self.pack == 2 else 0x01010101
        return self.multiply_add(total, word, constant(I32, ones, self.width))

    def _probability_byte(self, below_top: Value) -> Value:
        return fma(*exp2_factors(below_top, _BYTE_DEGREE, _BYTE_STEPS), _BYTE_ROUNDER)


# Without F16C, LLVM would call conversion routines that a JIT process does not have.
def _widen_fp16(x: Value) -> Value:
    bits = x.convert("zext", I32)
    size = (bits & 0x7FFF) << 13
    finite = (size.view(F32) * 2.0**112).view(I32)
    return (select(size >= 0x7C00 << 13, size | 0x7F800000, finite) | ((bits & 0x8000) << 16)).view(F32)


def _narrow_fp16(x: Value) -> Value:
    bits = x.view(I32)
    size = bits & 0x7FFFFFFF
    subnormal = (size.view(F32) + 0.5).view(I32) - 0x3F000000
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    finite = select(size < 113 << 23, subnormal, smaller(normal, 0x7C00))
    return (select(size > 0x7F800000, 0x7E00, finite) | ((bits >> 16) & 0x8000)).convert("trunc", I16)

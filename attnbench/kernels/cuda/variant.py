"""Everything about a call that is compiled into its kernels, and the small programs that all kernels share."""

import enum
from functools import cache
from typing import NamedTuple

from attnbench.kernels.cuda.program import Constants, Program
from attnbench.problem.dtypes import DType
from attnbench.problem.problem import Problem

CHUNK = 16  # bytes: the widest load


class Flag(enum.Flag):
    """Each is a macro in the sources: see terms.cuh, gradients.cuh and rows_backward.cu."""

    BIAS = enum.auto()
    BIAS_IS_SUM = enum.auto()
    EDGE_BIAS = enum.auto()
    ALIBI = enum.auto()
    SOFTCAP = enum.auto()
    SINKS = enum.auto()
    LSE = enum.auto()
    BACKWARD = enum.auto()
    BY_KEYS = enum.auto()
    GROUPED = enum.auto()
    BIAS_GRADIENT = enum.auto()
    KEY_BIAS_GRADIENT = enum.auto()
    EDGE_BIAS_GRADIENT = enum.auto()


NO_FLAGS = Flag(0)
SCORE_TERMS = Flag.BIAS | Flag.EDGE_BIAS | Flag.ALIBI | Flag.SOFTCAP


def flags_of(problem: Problem) -> Flag:
    bias = problem.bias
    bias_rows, bias_columns = bias.shape[2:] if bias and "bias" in problem.term_gradients else (1, 1)
    wanted = {
        Flag.BIAS: bias,
        Flag.BIAS_IS_SUM: bias and bias.dtype == problem.dtype.summed,
        Flag.EDGE_BIAS: problem.edge_bias,
        Flag.ALIBI: problem.alibi,
        Flag.SOFTCAP: problem.softcap,
        Flag.SINKS: problem.sinks,
        Flag.LSE: problem.lse and not problem.backward,
        Flag.BACKWARD: problem.backward,
        Flag.GROUPED: problem.backward and problem.group > 1,
        Flag.BIAS_GRADIENT: bias_columns > 1 and bias_rows > 1,
        Flag.KEY_BIAS_GRADIENT: bias_columns > 1 and bias_rows == 1,
        Flag.EDGE_BIAS_GRADIENT: "edge_bias" in problem.term_gradients,
    }
    return Flag(sum(flag.value for flag, is_set in wanted.items() if is_set))


class Variant(NamedTuple):
    kernel: str  # "rows", "tile" or "hopper"
    dtype: DType
    d: int
    dv: int
    flags: Flag = NO_FLAGS
    alignment: int = CHUNK  # bytes that one access may take: of any tensor in "rows", and of the outputs in the others
    # These are for "tile" and "hopper".
    height: int = 64
    sign: int = 1  # of the scale, where the kernel gets only its size
    copied: tuple[str, ...] = ()  # the inputs that each call first copies into aligned rows

    def __str__(self) -> str:
        flags = [str(flag.name).lower() for flag in self.flags]
        height = [] if self.kernel == "rows" else [f"{self.height} rows"]
        return f"cuda-{self.kernel} ({', '.join([self.dtype.name, f'd={self.d}', f'dv={self.dv}', *height, *flags])})"

    @property
    def constants(self) -> Constants:
        flags = tuple((str(flag.name), int(flag in self.flags)) for flag in Flag)
        return shape_constants(self.dtype, self.d, self.dv) + flags

    def of_pass(self, by_keys: bool) -> "Variant":
        """A backward variant with the flags of one of its two passes."""
        if by_keys:
            return self._replace(flags=self.flags & ~(Flag.BIAS_GRADIENT | Flag.EDGE_BIAS_GRADIENT) | Flag.BY_KEYS)
        return self._replace(flags=self.flags & ~(Flag.GROUPED | Flag.KEY_BIAS_GRADIENT))


def shape_constants(dtype: DType, d: int, dv: int) -> Constants:
    return ("ELEMENT", dtype.name), ("HEAD_DIM", d), ("VALUE_DIM", dv)


@cache
def merge_program(variant: Variant) -> Program:
    return Program("merge", variant._replace(d=variant.dv).constants)


def align_program(dtype: DType, width: int) -> Program:
    return Program("align_rows", shape_constants(dtype, width, width))

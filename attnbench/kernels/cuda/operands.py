"""The arguments that all our kernels share, and the launches that surround them: see operands.cuh."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.program import Program
from attnbench.kernels.cuda.runtime import Gpu
from attnbench.kernels.protocol import Prepared
from attnbench.problem.dtypes import FP64, DType
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

CHUNK = 16  # bytes: the widest load
CUT = np.dtype(
    [("batch", "i4"), ("head", "i4"), ("row", "i4"), ("pieces", "i4"), ("first_slot", "i8"), ("slot_step", "i8")]
)


def shape_constants(dtype: DType, d: int, dv: int) -> tuple[tuple[str, int | str], ...]:
    return ("ELEMENT", dtype.name), ("HEAD_DIM", d), ("VALUE_DIM", dv)


def merge_program(dtype: DType, dv: int) -> Program:
    return Program("merge", shape_constants(dtype, dv, dv))


def align_program(dtype: DType, width: int) -> Program:
    return Program("align_rows", shape_constants(dtype, width, width))


def exponent_scale(problem: Problem, tensors: Tensors) -> float:
    """What turns a dot product of stored elements into a power of two."""
    return problem.scale * tensors.scales.q * tensors.scales.k * math.log2(math.e)


def as_struct(packed: bytes) -> NDArray[np.void]:
    return np.frombuffer(packed, f"V{len(packed)}")


def _steps(array: Any) -> list[int]:
    """The strides of batch, head and position. That of an axis of length 1 can be anything, and means nothing."""
    return [stride if size > 1 else 0 for size, stride in zip(array.shape[:3], array.strides[:3], strict=True)]


class Launches:
    """The launches of one call, in order, and the arrays that they reach by address."""

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.gpu, self._problem = gpu, problem
        self._launches: list[Callable[[], None]] = []
        self._alive: list[Any] = []

    def address(self, array: Any) -> int:
        self._alive.append(array)
        return self.gpu.address(array)

    def alignment(self, array: Any) -> int:
        """The most bytes, up to a chunk, in which every row of a tensor can be read."""
        return math.gcd(CHUNK, self.gpu.address(array), array.shape[3] * array.itemsize, *_steps(array))

    def add(self, program: Program, blocks: int, *arguments: Any) -> None:
        function = self.gpu.compile(program.source, program.name, program.options)
        self._launches.append(self.gpu.bind(function, (blocks,), (program.threads,), arguments, program.shared))

    def in_chunks(self, array: Any) -> Any:
        """A tensor as the tile kernels copy it: itself, or a copy with aligned rows that every call makes anew."""
        if self.alignment(array) == CHUNK and abs(_steps(array)[2]) < 2**31:
            return array
        batch, heads, length, width = array.shape
        chunks = -(-width * array.itemsize // CHUNK)
        shape, count = (batch, heads, length, chunks * CHUNK // array.itemsize), batch * heads * length * chunks
        copy = self.gpu.empty(shape, array.dtype, "copying a tensor into aligned rows")
        arguments = as_struct(self._tensor(array)), copy, np.int64(count), np.int32(heads), np.int32(length)
        self.add(align_program(self._problem.dtype, width), -(-count // 128), *arguments)
        return copy

    def operands(self, tensors: Tensors, scale: float, slots: int) -> NDArray[np.void]:
        """`struct Operands`, with room for this many partial results."""
        problem, partials = self._problem, 0
        if slots:
            shape = slots, problem.dv + 2
            partials = self.address(self.gpu.empty(shape, problem.dtype.summed, "joining the pieces of long rows"))
        layout = "QddII" if problem.dtype is FP64 else "QffII"
        rest = struct.pack(layout, partials, scale, tensors.scales.v / tensors.scales.out, problem.heads, problem.group)
        return as_struct(b"".join(map(self._tensor, tensors[:4])) + rest)

    def merge(self, operands: NDArray[np.void], cuts: Any) -> None:
        """Join the pieces of each row in `cuts`, the bytes of an array of CUT on the device."""
        if count := cuts.nbytes // CUT.itemsize:
            blocks = -(-count * -(-self._problem.dv // 32) // 4)
            self.add(merge_program(self._problem.dtype, self._problem.dv), blocks, operands, cuts, np.int64(count))

    def prepared(self, out: Any, detail: str) -> Prepared:
        def call() -> Any:
            for launch in self._launches:
                launch()
            return out

        return Prepared(call, detail, capturable=True)

    def _tensor(self, array: Any) -> bytes:
        return struct.pack("Qqqq", self.address(array), *_steps(array))


def list_cuts(batch: Any, head: Any, row: Any, pieces: Any, first_slot: Any, slot_step: int) -> NDArray[np.void]:
    """An array of CUT from fields that broadcast. Those with a negative row are left out."""
    fields: Sequence[NDArray[Any]] = np.broadcast_arrays(batch, head, row, pieces, first_slot, slot_step)
    real = fields[2] >= 0
    cuts = np.empty(np.count_nonzero(real), CUT)
    for name, values in zip(CUT.names or (), fields, strict=True):
        cuts[name] = values[real]
    return cuts

"""The launches of one call, and the arguments that all our kernels share: see operands.cuh."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.plan_tables import CUT
from attnbench.kernels.cuda.program import Program
from attnbench.kernels.cuda.runtime import Gpu, Specs
from attnbench.kernels.cuda.variant import CHUNK, SCORE_TERMS, Variant, align_program, flags_of, merge_program
from attnbench.kernels.protocol import Prepared
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_SOFTCAP_RANGE = 1e-30, 1e30  # a cap and its inverse must fit in fp32; no score tells a cap beyond these from them


def as_struct(packed: bytes) -> NDArray[np.void]:
    return np.frombuffer(packed, f"V{len(packed)}")


def strides_of(array: Any) -> list[int]:
    """The stride of an axis of length 1 can be anything. As 0, it lets the axis broadcast."""
    return [stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)]


class Launches:
    """The steps of one call, in order, and the arrays that they reach by address."""

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.gpu, self.problem = gpu, problem
        self._steps: list[Callable[[], None]] = []
        self._alive: list[Any] = []
        self._capturable = True

    def address(self, array: Any) -> int:
        """That of None is null."""
        if array is None:
            return 0
        self._alive.append(array)
        return self.gpu.address(array)

    def tensor(self, array: Any) -> bytes:
        """`struct Tensor`."""
        return struct.pack("Qqqq", self.address(array), *((0, 0, 0) if array is None else strides_of(array)[:3]))

    def sums(self, *values: float) -> bytes:
        return np.array(values, self.problem.dtype.summed).tobytes()

    def scratch(self, shape: tuple[int, ...], what: str) -> Any:
        """An array of sums, or None if it would be empty."""
        return self.gpu.empty(shape, self.problem.dtype.summed, what) if math.prod(shape) else None

    def add(self, program: Program, blocks: int, *arguments: Any) -> None:
        function = self.gpu.load(program).function
        self._steps.append(self.gpu.bind(function, (blocks,), (program.threads,), arguments, program.shared))

    def add_array_work(self, step: Callable[[], None]) -> None:
        """A step that CuPy does. It may allocate, so no graph can hold the call."""
        self._steps.append(step)
        self._capturable = False

    def add_over_cuts(self, program: Program, cuts: Any, width: int, *arguments: Any) -> None:
        """A warp for each 32 columns of each row in `cuts`, the bytes of an array of CUT on the device."""
        if count := cuts.nbytes // CUT.itemsize:
            self.add(program, -(-count * -(-width // 32) // 4), *arguments, cuts, np.int64(count))

    def merge(self, variant: Variant, operands: NDArray[np.void], cuts: Any) -> None:
        self.add_over_cuts(merge_program(variant), cuts, variant.dv, operands)

    def aligned_copy(self, array: Any) -> Any:
        """A copy whose rows are whole aligned chunks, which every call makes anew."""
        batch, heads, length, width = array.shape
        chunks = -(-width * array.itemsize // CHUNK)
        shape, count = (batch, heads, length, chunks * CHUNK // array.itemsize), batch * heads * length * chunks
        copy = self.gpu.empty(shape, array.dtype, "copying a tensor into aligned rows")
        arguments = as_struct(self.tensor(array)), copy, np.int64(count), np.int32(heads), np.int32(length)
        self.add(align_program(self.problem.dtype, width), -(-count // 128), *arguments)
        return copy

    def operands(self, tensors: Tensors, scale: float, slots: int = 0) -> NDArray[np.void]:
        """`struct Operands`, with room for this many partial results."""
        problem = self.problem
        partials = self.scratch((slots, problem.dv + 2), "joining the pieces of long rows")
        edge_head_step = problem.edge_bias.shape[1] if problem.edge_bias and problem.edge_bias.heads > 1 else 0
        softcap = min(max(problem.softcap or 1, _SOFTCAP_RANGE[0]), _SOFTCAP_RANGE[1])
        fields = [
            *map(self.tensor, tensors[:4]),
            struct.pack("Q", self.address(partials)),
            self.sums(scale, tensors.scales.v / tensors.scales.out),
            struct.pack("II", problem.heads, problem.group),
            self.tensor(tensors.bias),
            struct.pack("i4x", strides_of(tensors.bias)[3] if problem.bias else 0),
            struct.pack("Qq", self.address(tensors.edge_bias), edge_head_step),
            struct.pack("QQQ", *map(self.address, (tensors.slopes, tensors.sinks, tensors.lse))),
            self.sums(softcap, 1 / softcap),
            struct.pack("ii", problem.m, problem.n),
        ]
        return as_struct(b"".join(fields))

    def prepared(self, detail: str) -> Prepared:
        def call() -> None:
            for step in self._steps:
                step()

        return Prepared(call, detail, self._capturable)


class Launcher(ABC):
    """One kernel's plans for one problem, on the device, and the launches that follow them."""

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.gpu, self.problem, self.flags = gpu, problem, flags_of(problem)

    @staticmethod
    @abstractmethod
    def programs(variant: Variant, specs: Specs) -> list[Program]:
        """All that `bind` may launch."""

    @abstractmethod
    def variant_for(self, tensors: Tensors) -> Variant: ...

    @abstractmethod
    def bind(self, variant: Variant, tensors: Tensors) -> Prepared: ...

    @abstractmethod
    def for_self_check(self, problem: Problem) -> Self:
        """The same kernel on a small problem, with pieces so short that some of its rows are cut."""

    def score_scale(self, tensors: Tensors) -> float:
        """What turns a dot product of stored elements into a score, in the unit that terms.cuh gives."""
        unit = 1 if self.flags & SCORE_TERMS else math.log2(math.e)
        return self.problem.scale * tensors.scales.q * tensors.scales.k * unit

    def inputs(self, tensors: Tensors) -> dict[str, Any]:
        """The tensors whose rows the main kernel reads, by name."""
        names = ("q", "k", "v", "grad") if self.problem.backward else ("q", "k", "v")
        return {name: getattr(tensors, name) for name in names}

    def outputs(self, tensors: Tensors) -> list[Any]:
        return [tensors.grad_q, tensors.grad_k, tensors.grad_v] if self.problem.backward else [tensors.out]

    def alignment(self, array: Any) -> int:
        """The most bytes, up to a chunk, in which every row of a tensor can be read."""
        return math.gcd(CHUNK, self.gpu.address(array), array.shape[3] * array.itemsize, *strides_of(array)[:3])

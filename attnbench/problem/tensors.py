"""The arrays that a kernel reads and writes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np


class Scales(NamedTuple):
    """What one step of each int8 tensor is worth."""

    q: float = 1.0
    k: float = 1.0
    v: float = 1.0
    out: float = 1.0


UNSCALED = Scales()


class TensorSpec(NamedTuple):
    """The form of one of an operation's inputs or outputs."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    channels: Literal["d", "dv"] | None = None  # its last axis, if it is (batch, head, position, channel)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(slots=True, eq=False)
class Tensors:
    """NumPy or CuPy arrays. Those that the problem does not have are None. It unpacks as `q, k, v, out, scales`.

    Q, K, V, the output and their gradients have the stored type, and are views indexed (batch, head, position,
    channel) whatever the layout. Their last axis is contiguous; other strides are arbitrary, and rows need not be
    aligned beyond one element. Outputs hold rubbish on entry.
    """

    q: Any
    k: Any
    v: Any
    out: Any  # an input of the backward pass
    scales: Scales = UNSCALED  # all ones unless the type is int8

    bias: Any = None  # of `Problem.bias`; its last axis is contiguous or of size 1, and other strides may be 0
    # These are contiguous, and of the summed type.
    edge_bias: Any = None  # (1 or heads, entries)
    slopes: Any = None  # (heads,), for ALiBi
    sinks: Any = None  # (heads,)
    lse: Any = None  # (batch, heads, m), natural log; an input of the backward pass

    grad: Any = None  # of the output: the backward pass's input
    grad_q: Any = None
    grad_k: Any = None
    grad_v: Any = None
    # These are contiguous, of the summed type, and in their terms' shapes.
    grad_bias: Any = None
    grad_edge_bias: Any = None
    grad_sinks: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.q, self.k, self.v, self.out, self.scales))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

"""The block of memory through which Python hands a problem and a plan to a compiled job. Zero always means "off"."""

import ctypes
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.simd import I64, Value
from attnbench.kernels.cpu.variant import Fields, inline, pointer, record_reader
from attnbench.problem.tensors import Tensors

_TENSORS = ["q", "k", "v", "out"]  # addresses
_STRIDES = [f"{name}_{axis}" for name in _TENSORS for axis in ("batch", "head", "row", "channel")]  # in bytes
_SCALES = ["score_scale", "out_scale"]
_OF_CALL = [
    "spoiled",  # a job sets it if NaN or infinity may have crossed the mask; its `careful_job` must then be run
    *_TENSORS,
    *_STRIDES,
    "padding",
    "partials",
    "terms",
    *_SCALES,
]
# The addresses of a plan's arrays. Each job describes those that it uses.
_PLAN_ARRAYS = [
    "items",
    "heads",
    "bounds",
    "rows",
    "ranks",
    "slots",
    "offsets",
    "keys",
    "pieces",
    "starts",
    "stops",
    "bits",
    "fetch",
    "buffers",
]
_SIZES = [
    "n",
    "d",
    "dv",
    "group",
    "fold",
    "head_count",
    "together",
    "parts",
    "partial_count",
    "partial_size",
    "prefetch",
    "streamed",
]
ARGUMENTS = np.dtype([(name, "f8" if name in _SCALES else "i8") for name in _OF_CALL + _PLAN_ARRAYS + _SIZES])
SPOILED = _OF_CALL.index("spoiled")
arguments_at = record_reader(ARGUMENTS)
pack_call = struct.Struct("".join("d" if name in _SCALES else "q" for name in _OF_CALL)).pack
_read_pointer = ctypes.c_ssize_t.from_address
LOG2_E = 1 / math.log(2)


def address_of(array: NDArray[Any] | None) -> int:
    """`array.ctypes.data` in a fifth of the time. NumPy's C interface fixes where an array keeps its address."""
    return 0 if array is None else _read_pointer(id(array) + object.__basicsize__).value


def call_fields(tensors: Tensors, padding: int, partials: int, terms: int, scale: float) -> bytes:
    """The start of the block."""
    q, k, v, out, scales = tensors.q, tensors.k, tensors.v, tensors.out, tensors.scales
    return pack_call(
        *(0, address_of(q), address_of(k), address_of(v), address_of(out)),
        *(q.strides + k.strides + v.strides + out.strides),
        *(padding, partials, terms, scale * scales.q * scales.k * LOG2_E, scales.v / scales.out),
    )


def plan_fields(arrays: dict[str, NDArray[Any]], **sizes: int) -> bytes:
    """The rest of the block."""
    addresses = [address_of(arrays.get(name)) for name in _PLAN_ARRAYS]
    return np.array([*addresses, *(sizes.get(name, 0) for name in _SIZES)], np.int64).tobytes()


def fold_bits(heads: int) -> int:
    """Where heads share a window, a plan's row is `row << fold | head`, and `fold` is this."""
    return (heads - 1).bit_length()


class Assignment(NamedTuple):
    """One job's head, as addresses, and the items of the plan that it takes."""

    batch_item: int
    head: int
    q: int
    k: int
    v: int
    out: int
    padding: int  # 0 if there is none
    partials: int
    first: int
    end: int


@inline
def assignment_of(args: Any, job: int) -> Assignment:
    """Jobs go head by head, but `together` heads that read the same K and V take each part in turn.

    The heads are `heads[:head_count]` of each batch item in `items` or, without those arrays, all of them in order.
    """
    part = job // args.together % args.parts
    unit = job // (args.together * args.parts) * args.together + job % args.together
    item, head = unit // args.head_count, unit % args.head_count
    item = pointer(args.items, np.int64)[item] if args.items else item
    head = pointer(args.heads, np.int64)[head] if args.heads else head
    kv_head, bounds = head // args.group, pointer(args.bounds, np.int64)
    return Assignment(
        item,
        head,
        args.q + item * args.q_batch + head * args.q_head,
        args.k + item * args.k_batch + kv_head * args.k_head,
        args.v + item * args.v_batch + kv_head * args.v_head,
        args.out + item * args.out_batch + head * args.out_head,
        args.padding + item * args.n if args.padding else 0,
        args.partials + unit * args.partial_count * args.partial_size,
        bounds[part],
        bounds[part + 1],
    )


def row_address(args: Fields, task: Any, tensor: str, row: Value) -> Value:
    """For `simd` code: where "q" or "out" has this row of a plan."""
    folded = row.convert("sext", I64)
    row = folded >> args.fold
    head = folded - (row << args.fold)
    return getattr(task, tensor) + row * getattr(args, f"{tensor}_row") + head * getattr(args, f"{tensor}_head")

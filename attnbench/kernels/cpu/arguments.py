"""The block of memory through which Python hands a problem and a plan to a compiled job."""

import math
import struct
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from attnbench.kernels.cpu.variant import inline, pointer
from attnbench.problem.tensors import Tensors

_TENSORS = ["q", "k", "v", "out"]  # addresses
_STRIDES = [f"{name}_{axis}" for name in _TENSORS for axis in ("batch", "head", "row", "channel")]  # in bytes
_SCALES = ["score_scale", "out_scale"]
_OF_CALL = [*_STRIDES, "padding", "partials", *_SCALES]
# The addresses of a plan's arrays. Each job describes those that it uses.
_PLAN_ARRAYS = [
    "heads",
    "bounds",
    "rows",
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
_SIZES = ["n", "d", "dv", "group", "head_count", "together", "parts", "partial_count", "partial_size", "prefetch"]
_RECORD = numba.from_dtype(
    np.dtype([(name, "f8" if name in _SCALES else "i8") for name in _TENSORS + _OF_CALL + _PLAN_ARRAYS + _SIZES])
)
_pack_tensors = struct.Struct("4q").pack
_pack_call = struct.Struct("".join("d" if name in _SCALES else "q" for name in _OF_CALL)).pack


def tensor_fields(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], out: NDArray[Any]) -> bytes:
    """The start of the block."""
    return _pack_tensors(q.ctypes.data, k.ctypes.data, v.ctypes.data, out.ctypes.data)


def call_fields(tensors: Tensors, padding: NDArray[Any] | None, partials: NDArray[Any] | None, scale: float) -> bytes:
    """The next part: what a call has besides its plan and the tensors' addresses."""
    q, k, v, out, scales = tensors
    return _pack_call(
        *(*q.strides, *k.strides, *v.strides, *out.strides),
        0 if padding is None else padding.ctypes.data,
        0 if partials is None else partials.ctypes.data,
        scale * scales.q * scales.k / math.log(2),
        scales.v / scales.out,
    )


def plan_fields(arrays: dict[str, NDArray[Any]], **sizes: int) -> bytes:
    """The rest of the block."""
    addresses = [arrays[name].ctypes.data if name in arrays else 0 for name in _PLAN_ARRAYS]
    return np.array([*addresses, *(sizes[name] for name in _SIZES)], np.int64).tobytes()


@intrinsic
def arguments_at(_: Any, address: Any) -> Any:
    return _RECORD(types.int64), lambda context, code, _, values: code.inttoptr(
        values[0], context.get_value_type(_RECORD)
    )


class Share(NamedTuple):
    """One job's head, as addresses, and the items of the plan that it takes."""

    q: int
    k: int
    v: int
    out: int
    padding: int  # 0 if there is none
    partials: int
    first: int
    end: int


@inline
def share_of(args: Any, job: int) -> Share:
    """Jobs go head by head, but `together` heads that read the same K and V take each part in turn."""
    part = job // args.together % args.parts
    unit = job // (args.together * args.parts) * args.together + job % args.together
    item, head = unit // args.head_count, pointer(args.heads, np.int64)[unit % args.head_count]
    kv_head, bounds = head // args.group, pointer(args.bounds, np.int64)
    return Share(
        args.q + item * args.q_batch + head * args.q_head,
        args.k + item * args.k_batch + kv_head * args.k_head,
        args.v + item * args.v_batch + kv_head * args.v_head,
        args.out + item * args.out_batch + head * args.out_head,
        args.padding + item * args.n if args.padding else 0,
        args.partials + unit * args.partial_count * args.partial_size,
        bounds[part],
        bounds[part + 1],
    )

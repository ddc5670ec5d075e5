"""The block of memory through which Python hands a problem and a plan to a compiled job."""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from attnbench.kernels.cpu.variant import inline, pointer

# Each tensor is its address and three strides in bytes.
TENSOR_FIELDS = [f"{name}{part}" for name in ("q", "k", "v", "out") for part in ("", "_batch", "_head", "_row")]
CALL_FIELDS = [*TENSOR_FIELDS, "padding", "partials", "heads"]
SHAPE_FIELDS = ["n", "d", "dv", "group", "head_count", "together", "partial_count", "partial_size", "prefetch"]
# The addresses of a plan's arrays. Each job describes those that it uses.
PLAN_FIELDS = ["bounds", "rows", "slots", "offsets", "keys", "pieces", "starts", "stops", "bits", "fetch", "buffers"]
ARGUMENTS = np.dtype(
    [(name, np.int64) for name in (*CALL_FIELDS, *SHAPE_FIELDS, *PLAN_FIELDS, "parts")]
    + [("score_scale", np.float64), ("out_scale", np.float64)]
)
_RECORD = numba.from_dtype(ARGUMENTS)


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

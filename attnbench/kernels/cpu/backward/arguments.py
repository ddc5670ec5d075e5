"""The records through which the backward pass's jobs get a call, a plan and a head. Strides are in bytes."""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

TENSORS = ("q", "k", "v", "out", "grad", "grad_q", "grad_k", "grad_v")


def _integers(*names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in names]


CALL = np.dtype(
    [
        # These change with the tensors.
        *_integers(*TENSORS, "lse", "padding"),
        ("deltas", "i8"),  # if not 0, each row's `grad . out` is written here, shaped like `lse`
        ("partials", "i8"),  # for each head of a wave, `partial_count` rows of dQ
        ("copies", "i8"),  # if not 0, for each unit of a wave and each row part, the sums of n keys
        *_integers(*(f"{name}_{axis}" for name in TENSORS for axis in ("batch", "head", "row"))),
        ("scale", "f8"),
        # These change with each launch.
        ("units", "i8"),  # the wave's (batch item, KV head) pairs
        ("round", "i8"),
        # These belong to the plan.
        ("plans", "i8"),  # a PLAN for each distinct mask
        ("plan_of", "i8"),  # its index, for each batch item and head
        *_integers("edges", "bands", "row_parts", "rounds"),  # of the grid
        *_integers("heads", "group", "m", "n", "d", "dv", "partial_count", "partial_size"),
        ("sums_size", "i8"),  # of one key's rows of dK and dV; 0 if they are summed in place
        ("sums_offset", "i8"),  # where the scratch memory holds those sums, if there are no copies
    ]
)

# What one kernel does of a mask. The job's docstring explains its arrays, and `job` is 0 for an unused stage.
STAGE = np.dtype(
    _integers("job", "buffers", "bounds", "rows", "slots")
    + _integers("pieces", "starts", "stops", "bits")  # of tiles
    + _integers("offsets", "keys", "far")  # of rows
)
PLAN = np.dtype([("first", STAGE), ("second", STAGE), *_integers("split_rows", "split_offsets", "split_count")])

# The head that a job has reached, at the start of its scratch memory. Addresses are those of row 0 or key 0.
HEAD = np.dtype(
    _integers("q", "k", "v", "out", "grad", "grad_q", "lse", "deltas", "padding", "partials")
    + _integers("k_sums", "k_sums_row", "v_sums", "v_sums_row")
    + _integers("part")  # it takes items `bounds[part]:bounds[part + 1]` of each stage
)


def _reader(dtype: np.dtype[Any]) -> Any:
    record = numba.from_dtype(dtype)

    @intrinsic
    def record_at(_: Any, address: Any) -> Any:
        return record(types.int64), lambda context, code, _, values: code.inttoptr(
            values[0], context.get_value_type(record)
        )

    return record_at


call_at, stage_at, plan_at, head_at = map(_reader, (CALL, STAGE, PLAN, HEAD))

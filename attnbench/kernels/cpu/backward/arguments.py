"""The records through which the backward pass's jobs get a call, a plan and a task. Strides are in bytes."""

import numpy as np

from attnbench.kernels.cpu.variant import record_reader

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
        ("entries", "i8"),  # if not 0, for each head of a wave, dS and P of each of `entry_count` entries
        *_integers("terms", "term_gradients"),  # each a TERMS record, or 0
        *_integers(*(f"{name}_{axis}" for name in TENSORS for axis in ("batch", "head", "row"))),
        ("in_place", "i8"),  # whether dK and dV are summed where they lie
        ("scale", "f8"),
        ("score_scale", "f8"),  # the same, for scores in base 2
        # These change with each launch.
        ("units", "i8"),  # the wave's (batch item, KV head) pairs
        ("round", "i8"),
        # These belong to the plan.
        ("plans", "i8"),  # a PLAN for each distinct mask
        ("plan_of", "i8"),  # its index, for each batch item and head
        *_integers("edges", "bands", "row_parts", "rounds"),  # of the grid
        *_integers("heads", "group", "m", "n", "d", "dv", "partial_count", "partial_size"),
        ("sums_size", "i8"),  # of one key's rows of dK and dV, if they are not summed in place
        ("sums_offset", "i8"),  # where the scratch memory holds those sums, if there are no copies
        *_integers("entry_count", "key_offsets", "key_sources", "key_bounds"),  # of a second pass
    ]
)

# What one kernel does of a mask. The job's docstring explains its arrays, and `job` is 0 for an unused stage.
STAGE = np.dtype(
    _integers("job", "buffers", "bounds", "rows", "slots", "ranks", "pieces", "bits")
    + _integers("starts", "stops")  # of tiles
    + _integers("keys", "offsets", "fetch", "streamed", "n", "d", "dv")  # of rows
)
PLAN = np.dtype([("first", STAGE), ("second", STAGE), *_integers("split_rows", "split_offsets", "split_count")])

# What a job hands to a stage, at the start of its scratch memory. Addresses are those of row 0 or key 0 of one head.
TASK = np.dtype(
    _integers("item", "head")  # in the batch
    + _integers("first", "end")  # of the stage's items
    + _integers("q", "k", "v", "out", "grad", "grad_q", "lse", "deltas", "padding", "partials", "entries")
    + _integers("k_sums", "k_sums_row", "v_sums", "v_sums_row")
)

call_at, stage_at, plan_at, task_at = map(record_reader, (CALL, STAGE, PLAN, TASK))

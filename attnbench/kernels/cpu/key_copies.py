"""Each thread's own copies of the rows of K and V that its windows use again and again.

Rows that lie far apart, as in the bshd layout, fall into few of the cache's sets and evict each other. Rows of a type
with no dot product must be widened. A copy that lasts from job to job pays for either once, not once a window.

Key j is copied to slot `j & mask`, and `tags` says which key each slot holds.
"""

from typing import Any, NamedTuple

import numpy as np

from attnbench.kernels.cpu.pool import KEPT_BYTES
from attnbench.kernels.cpu.simd import CACHE_LINE, Pointer, Value, loop
from attnbench.kernels.cpu.variant import Variant, inline, pointer, step
from attnbench.kernels.cpu.vectors import row_chunks

_MOST_SLOTS = 16384
_TAG_BYTES = 4 * _MOST_SLOTS
_FAR_APART = 1024  # bytes between rows
_K_HELD, _V_HELD = -1, -2  # words before the scratch memory: the addresses of the head whose rows are copied


class Copies(NamedTuple):
    mask: int  # 0 if copies would not help
    tags: int
    k: int
    k_row: int
    v: int
    v_row: int


@inline
def _row_size(variant: Any, channels: int) -> int:
    size = channels * (variant.real_bytes if variant.is_widened else variant.stored_bytes)
    return (size + CACHE_LINE - 1) & -CACHE_LINE


@inline
def open_copies(variant: Any, args: Any, task: Any, scratch: int) -> Copies:
    """Those of the task's head. They are empty unless the thread's last job had the same head."""
    k_row, v_row, slots = _row_size(variant, args.d), _row_size(variant, args.dv), _MOST_SLOTS
    while slots * (k_row + v_row) > KEPT_BYTES - _TAG_BYTES - CACHE_LINE:
        slots >>= 1
    are_far_apart = abs(args.k_row) >= max(_FAR_APART, 2 * k_row) or abs(args.v_row) >= max(_FAR_APART, 2 * v_row)
    mask = max(slots - 1, 0) if are_far_apart or variant.is_widened else 0
    held, tags = pointer(scratch, np.int64), scratch - CACHE_LINE - _TAG_BYTES
    if mask and (held[_K_HELD] != task.k or held[_V_HELD] != task.v):
        held[_K_HELD], held[_V_HELD] = task.k, task.v
        for slot in range(min(slots, args.n)):
            pointer(tags, np.int32)[slot] = -1
    k = tags - min(slots, args.n) * (k_row + v_row)
    return Copies(mask, tags, k, k_row, k + min(slots, args.n) * k_row, v_row)


@step
def copy_keys(variant: Variant, addresses: Pointer, count: Value, d: Value, dv: Value) -> None:
    """`addresses` come in fours: a key's rows of K and V, and where each goes."""
    for at in loop(0, count, 4):
        for side, channels in enumerate((d, dv)):
            row, copy = Pointer(addresses[at + side], variant.stored), Pointer(addresses[at + 2 + side], variant.word)
            for parts in row_chunks(channels, variant.width * variant.pack, (4, 1)):
                for part in parts:
                    copy[part[0] // variant.pack] = variant.load_words(row, part)

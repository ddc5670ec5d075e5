"""Counting each row's keys.

Among random values, one key lost from thousands moves the output less than low precision does. With Q zero every key
weighs the same, and with V one-hot each channel of the output is a count of keys over the row's length. Each head
counts its own stretch of keys, so that no count is too large for an 8-bit output to tell from the next.
"""

import numpy as np

from attnbench.conformance.values import Array
from attnbench.problem.inputs import Arrays
from attnbench.problem.problem import Problem

_MOST_IN_A_CHANNEL = 16


def heads_to_count(keys: int, dv: int) -> int:
    return -(-keys // (_MOST_IN_A_CHANNEL * dv))


def one_hot(inputs: Arrays, scale: float) -> None:
    inputs["q"][...] = 0
    inputs["v"][...] = _counters(*inputs["v"].shape[1:])


def _counters(heads: int, n: int, dv: int) -> Array:
    keys = np.arange(n)
    keys = keys[keys < heads * _MOST_IN_A_CHANNEL * dv]
    counters = np.zeros((heads, n, dv), np.float32)
    counters[keys // (_MOST_IN_A_CHANNEL * dv), keys, keys % dv] = 1
    return counters


def miscount(problem: Problem, out: Array) -> str | None:
    """The row whose count is furthest off, if any is off by half a key."""
    keep = np.broadcast_to(problem.masks[0].to_dense(), (problem.batch, 1, problem.m, problem.n))
    if problem.key_padding is not None:
        keep = keep & ~problem.key_padding[:, None, None]
    counters = _counters(problem.heads, problem.n, problem.dv)
    expected, counted = keep @ counters, out * keep.sum(axis=3, keepdims=True)
    place = np.unravel_index(np.abs(counted - expected).argmax(), expected.shape)
    if abs(counted[place] - expected[place]) < 0.5 or not np.isfinite(out).all():
        return None  # the usual check reports NaN
    item, head, row, channel = map(int, place)
    keys = np.flatnonzero(counters[head, :, channel])
    among = f"of the keys in range({keys[0]}, {keys[-1] + 1}, {problem.dv})" if len(keys) else "keys that do not exist"
    where = f"row {row} of head {head}, batch item {item}"
    return f"{where} counts {counted[place]:.1f} {among}, and the mask keeps {expected[place]:.0f}"

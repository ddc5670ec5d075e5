"""Which rows and keys of a problem take part, once padding is applied."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.problem.problem import Problem


def row_lengths(problem: Problem) -> NDArray[np.int64]:
    """(batch, heads, m): how many keys each row keeps."""
    lengths = np.empty((problem.batch, problem.heads, problem.m), np.int64)
    for mask, items, heads, padded in problem.head_groups:
        lengths[np.ix_(items, heads)] = mask.degrees if padded is None else mask.degrees_without(padded)
    return lengths


def used_keys(problem: Problem) -> NDArray[np.bool_]:
    """(batch, kv_heads, n): whether some query attends to the key."""
    used: NDArray[Any] = np.zeros((problem.batch, problem.kv_heads, problem.n), bool)
    for mask, items, heads, _ in problem.mask_groups:
        used[np.ix_(np.array(items), np.unique(np.array(heads) // problem.group))] |= mask.key_degrees > 0
    return used if problem.key_padding is None else used & ~problem.key_padding[:, None]

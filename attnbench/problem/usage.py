"""Which rows and keys of a problem take part, once padding is applied."""

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask
from attnbench.problem.problem import Problem


def row_lengths(problem: Problem, mask: Mask) -> NDArray[np.int64]:
    """(batch, rows): how many keys each row of this mask keeps."""
    if problem.key_padding is None:
        return np.broadcast_to(mask.degrees, (problem.batch, mask.shape[0]))
    return np.stack([mask.degrees_without(padded) for padded in problem.key_padding])


def used_keys(problem: Problem) -> NDArray[np.bool_]:
    """(batch, kv_heads, n): whether some query attends to the key."""
    used = np.zeros((1, problem.kv_heads, problem.n), bool)
    for mask, heads in problem.heads_by_mask.items():
        used[0, np.unique(np.array(heads) // problem.group)] |= mask.key_degrees > 0
    if problem.key_padding is None:
        return np.broadcast_to(used, (problem.batch, *used.shape[1:]))
    return used & ~problem.key_padding[:, None]

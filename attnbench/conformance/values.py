"""The values of Q, K and V that bring faults out. Each function changes standard normal arrays in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Values = Callable[[Array, Array, Array, float], None]  # q, k, v and the softmax scale


def normal(q: Array, k: Array, v: Array, scale: float) -> None:
    pass


def with_offsets(offsets: Callable[[Array], Any]) -> Values:
    """Add `offsets(keys)` to the scores, through channel 0, split evenly between Q and K so that int8 can hold both."""

    def values(q: Array, k: Array, v: Array, scale: float) -> None:
        added = offsets(np.arange(k.shape[2]))
        q[..., 0] = size = np.sqrt(np.abs(added).max() / scale)
        k[..., 0] = added / (size * scale)

    return values


def zero_scores(q: Array, k: Array, v: Array, scale: float) -> None:
    """A third of the rows and a third of the keys score exactly 0, which a sparse product may drop."""
    q[:, :, ::3] = k[:, :, ::3] = 0


def all_zero(q: Array, k: Array, v: Array, scale: float) -> None:
    q[...] = k[...] = v[...] = 0


def heavy_first_key(q: Array, k: Array, v: Array, scale: float) -> None:
    """Key 0 holds 14% of the weight, and each other key less than an 8-bit step of that.

    V's mean is not 0, so that the many light keys add up to most of the output.
    """
    q[...] = 0
    with_offsets(lambda keys: np.where(keys == 0, np.log(0.14 / 0.86 * (len(keys) - 1)), 0))(q, k, v, scale)
    v += 1

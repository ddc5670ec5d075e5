"""The values of Q, K and V that bring faults out. Each function changes standard normal arrays in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.problem.inputs import Arrays

Array = NDArray[Any]
Values = Callable[[Arrays, float], None]  # the inputs by name, and the softmax scale


def normal(inputs: Arrays, scale: float) -> None:
    pass


def with_offsets(offsets: Callable[[Array], Any]) -> Values:
    """Add `offsets(keys)` to the scores, through channel 0, split evenly between Q and K so that int8 can hold both."""

    def values(inputs: Arrays, scale: float) -> None:
        q, k = inputs["q"], inputs["k"]
        added = offsets(np.arange(k.shape[2]))
        q[..., 0] = size = np.sqrt(np.abs(added).max() / scale)
        k[..., 0] = added / (size * scale)

    return values


def zero_scores(inputs: Arrays, scale: float) -> None:
    """A third of the rows and a third of the keys score exactly 0, which a sparse product may drop."""
    inputs["q"][:, :, ::3] = inputs["k"][:, :, ::3] = 0


def all_zero(inputs: Arrays, scale: float) -> None:
    inputs["q"][...] = inputs["k"][...] = inputs["v"][...] = 0


def heavy_first_key(inputs: Arrays, scale: float) -> None:
    """Key 0 holds 14% of the weight, and each other key less than an 8-bit step of that.

    V's mean is not 0, so that the many light keys add up to most of the output.
    """
    inputs["q"][...] = 0
    with_offsets(lambda keys: np.where(keys == 0, np.log(0.14 / 0.86 * (len(keys) - 1)), 0))(inputs, scale)
    inputs["v"] += 1


def dropping_bias(inputs: Arrays, scale: float) -> None:
    """A third of the entries, each row's first 70 keys in some rows, and all keys in others."""
    bias = inputs["bias"]
    bias[bias < -0.43] = bias[:, :, ::5, :70] = bias[:, :, ::7] = -np.inf

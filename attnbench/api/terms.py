"""Checking the terms that a caller adds to the scores."""

from types import ModuleType
from typing import Any

import numpy as np

from attnbench.api.arrays import unexpanded, with_four_axes
from attnbench.api.masks import Scores, broadcasts
from attnbench.errors import InputError
from attnbench.problem.alibi import usual_slopes
from attnbench.problem.dtypes import BF16


def float_array(library: ModuleType, name: str, given: Any) -> Any:
    try:
        array = library.asarray(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as an array beside q: {error}") from None
    if array.dtype == bool:
        raise InputError(f"{name} must be floats, not booleans; booleans that choose entries go in `mask`")
    if array.dtype.kind == "i" and isinstance(given, int | list | tuple):
        return array.astype(float)  # an array of whole numbers, though, is more likely a mask or an index
    if array.dtype.kind != "f" and array.dtype != BF16.stored:
        raise InputError(f"{name} must be floats, not {array.dtype}")
    return array


def checked_bias(bias: Any, scores: Scores) -> Any:
    """A view with four axes and no repeats."""
    if not broadcasts(bias.shape, scores):
        raise InputError(f"bias must broadcast to (batch, heads, m, n) = {scores}, but its shape is {bias.shape}")
    return with_four_axes(unexpanded(bias))


def checked_edge_bias(edge_bias: Any, heads: int, entries: int) -> Any:
    """As (1 or heads, entries)."""
    if edge_bias.shape not in ((entries,), (1, entries), (heads, entries)):
        raise InputError(
            f"edge_bias must be (entries,) or (heads, entries), and there are {heads} heads and {entries} entries in "
            f"the mask, but its shape is {edge_bias.shape}"
        )
    return edge_bias[None] if edge_bias.ndim == 1 else edge_bias


def one_for_each_head(name: str, values: Any, heads: int) -> Any:
    if values.shape != (heads,):
        raise InputError(f"{name} must be one number for each head, of shape ({heads},), not {values.shape}")
    return values


def slopes(library: ModuleType, alibi: Any, heads: int) -> Any:
    if alibi is None or isinstance(alibi, bool | np.bool_):
        return library.asarray(usual_slopes(heads)) if alibi else None
    return one_for_each_head("alibi", float_array(library, "alibi", alibi), heads)

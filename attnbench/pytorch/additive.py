"""Telling an additive mask that only masks from a real bias.

Such a mask holds 0 for an entry to keep, and -inf or its type's minimum for one to drop. The minimum is finite, so it
drops an entry only beside a higher one: a row that holds nothing higher still attends to those entries.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnbench.api.arrays import unexpanded
from attnbench.kernels.torch_arrays import as_array

_WORD_TYPES = {2: np.int16, 4: np.int32, 8: np.int64}  # NumPy compares 16-bit floats slowly, and their bits fast


def split_additive(mask: Tensor) -> tuple[Any, Tensor | None]:
    """Booleans for the entries that count, and the bias that is still to be added to them. Either may be None."""
    if mask.requires_grad or not mask.numel():
        return None, mask
    if torch.compiler.is_compiling() or not mask.is_cpu:  # the values cannot be looked at here, or only slowly
        return entries_that_count(mask), mask
    zero, negative_zero, minimum, minus_infinity = masking = _masking_words(mask.dtype)
    words = unexpanded(as_array(mask)).view(_WORD_TYPES[mask.itemsize])
    if words.item(0) not in masking or words.item(words.size // 2) not in masking:
        return None, mask
    keep = words == zero
    if (kept := np.count_nonzero(keep)) == words.size:
        return None, None
    if kept + (minima := np.count_nonzero(words == minimum)) < words.size:
        keep |= words == negative_zero
        if np.count_nonzero(keep) + minima + np.count_nonzero(words == minus_infinity) < words.size:
            return None, mask
    if minima and not keep.any(axis=-1).all():
        return entries_that_count(mask), mask
    return torch.from_numpy(keep), None


def entries_that_count(mask: Tensor) -> Tensor:
    dropped = mask <= torch.finfo(mask.dtype).min
    return ~dropped | (dropped.all(dim=-1, keepdim=True) & (mask != -torch.inf))


@cache
def _masking_words(dtype: torch.dtype) -> list[int]:
    values = torch.tensor([0.0, -0.0, torch.finfo(dtype).min, -torch.inf], dtype=dtype, device="cpu")
    return as_array(values).view(_WORD_TYPES[dtype.itemsize]).tolist()

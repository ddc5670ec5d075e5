"""The caller's arrays: checking Q, K and V, making outputs, and copying what a kernel cannot read in place."""

import math
import sys
from types import ModuleType
from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.spare_memory import reused_empty

_WORTH_ALIGNING = 1 << 14  # elements; aligning a smaller output costs more than it saves

# Each pair is a kernel's copy and the caller's array that it is filled from before each call.
Copies = list[tuple[Any, Any]]


def is_tensor(x: Any) -> bool:
    """A caller who has a tensor has imported PyTorch, so this never needs to."""
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def library_of(q: Any, k: Any, v: Any) -> ModuleType:
    """NumPy or CuPy."""
    for library in (np, sys.modules.get("cupy")):
        if library and isinstance(q, kind := library.ndarray) and isinstance(k, kind) and isinstance(v, kind):
            return library
    kinds = ", ".join(f"{type(x).__module__}.{type(x).__name__}" for x in (q, k, v))
    raise InputError(f"q, k and v must all be NumPy arrays, all CuPy arrays or all PyTorch tensors, not {kinds}")


def with_four_axes(x: Any) -> Any:
    return x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def unexpanded(x: Any) -> Any:
    """A view in which each axis that only repeats its first element has size 1."""
    return x[tuple(slice(None if stride else 1) for stride in x.strides)] if 0 in x.strides else x


def _empty(library: ModuleType, shape: tuple[int, ...], dtype: Any) -> Any:
    if library is np and math.prod(shape) > _WORTH_ALIGNING:
        return reused_empty(shape, dtype)
    return library.empty(shape, dtype)


def output(library: ModuleType, shape: tuple[int, ...], model: Any, keep_layout: bool) -> Any:
    """To keep the layout is to put tokens outside heads if `model` does. Joining the heads then copies nothing."""
    batch, heads, length, channels = shape
    if keep_layout and length > 1 and model.strides[1] < model.strides[2]:
        return _empty(library, (batch, length, heads, channels), model.dtype).swapaxes(1, 2)
    return _empty(library, shape, model.dtype)


def readable(library: ModuleType, x: Any, dtype: Any, copies: Copies, contiguous: bool = False) -> Any:
    """`x` itself if it has this type and its last axis, or all of it, is contiguous; or else a copy that is."""
    in_order = x.flags.c_contiguous if contiguous else x.strides[-1] == x.itemsize or x.shape[-1] == 1
    if in_order and x.dtype == dtype:
        return x
    copies.append((copy := _empty(library, x.shape, dtype), x))
    return copy

"""Symmetric int8 with one scale a tensor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnbench.errors import InputError

INT8_MAX = 127


@dataclass(frozen=True)
class Quantised:
    """An int8 NumPy or CuPy array that stands for `values * scale`."""

    values: Any
    scale: float

    def dequantise(self) -> Any:
        return self.values.astype(np.float32) * np.float32(self.scale)


def scale_for(amax: float) -> float:
    """The step that maps `amax` to 127. Any step serves a tensor of zeros."""
    if not math.isfinite(amax):
        raise InputError("a tensor that holds NaN or infinity has no int8 scale")
    return amax / INT8_MAX if amax > 0 else 1.0


def to_int8(x: Any, scale: float) -> Any:
    """Round `x / scale` to int8, saturating."""
    steps = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
    steps /= scale
    return np.rint(steps, out=steps).clip(-INT8_MAX, INT8_MAX, out=steps).astype(np.int8)


def quantise(x: Any) -> Quantised:
    """`round(x * 127 / amax)` and its scale, for a NumPy or CuPy array."""
    if not hasattr(x, "astype"):
        raise InputError(f"quantise takes a NumPy or CuPy array, not {type(x).__name__}: convert it first")
    scale = scale_for(max(float(x.max()), -float(x.min())))
    return Quantised(to_int8(x, scale), scale)

"""The element types."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from attnbench.errors import InputError


@dataclass(frozen=True)
class DType:
    name: str
    stored: np.dtype[Any]
    summed: np.dtype[Any]  # the float type that softmax and sums across tiles use

    def __str__(self) -> str:
        return self.name


FP64 = DType("fp64", np.dtype(np.float64), np.dtype(np.float64))
FP32 = DType("fp32", np.dtype(np.float32), np.dtype(np.float32))
FP16 = DType("fp16", np.dtype(np.float16), np.dtype(np.float32))
BF16 = DType("bf16", np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32))
INT8 = DType("int8", np.dtype(np.int8), np.dtype(np.float32))
DTYPES = {dtype.name: dtype for dtype in (FP64, FP32, FP16, BF16, INT8)}
_BY_STORAGE = {dtype.stored: dtype for dtype in DTYPES.values()}


def dtype_of(array: Any) -> DType:
    if array.dtype not in _BY_STORAGE:
        raise InputError(f"arrays must be float64, float32, float16, bfloat16 or int8, not {array.dtype}")
    return _BY_STORAGE[array.dtype]

"""PyTorch's tensors as NumPy or CuPy arrays over the same memory, and back. Importing this imports PyTorch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnbench.errors import InputError
from attnbench.problem.dtypes import BF16


def as_array(tensor: Tensor) -> Any:
    """NumPy and CuPy cannot exchange bfloat16 with PyTorch, so it goes as integers."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype is torch.bfloat16:
        return as_array(tensor.view(torch.int16)).view(BF16.stored)
    return tensor.numpy() if tensor.is_cpu else import_cupy().from_dlpack(tensor)


def as_tensor(array: Any) -> Tensor:
    if array.dtype == BF16.stored:
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise InputError("CUDA tensors need CuPy: install attnbench[cuda12] or attnbench[cuda13]") from None
    return cupy

"""The API on PyTorch's tensors, which become NumPy or CuPy arrays over the same memory."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnbench.api.request import Gradients, Request
from attnbench.cores import default_threads
from attnbench.errors import InputError
from attnbench.problem.dtypes import BF16

Arguments = dict[str, Any]  # of `attention`, by name


def as_array(tensor: Tensor) -> Any:
    """NumPy and CuPy cannot exchange bfloat16 with PyTorch, so it goes as integers."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype is torch.bfloat16:
        return as_array(tensor.view(torch.int16)).view(BF16.stored)
    return tensor.numpy() if tensor.is_cpu else _cupy().from_dlpack(tensor)


def as_tensor(array: Any) -> Tensor:
    if array.dtype == BF16.stored:
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if type(array) is np.ndarray else torch.from_dlpack(array)


def _cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise InputError("CUDA tensors need CuPy: install attnbench[cuda12] or attnbench[cuda13]") from None
    return cupy


def on_stream_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Give CuPy the tensor's device and PyTorch's current stream, so that work is ordered with the model's."""
    if not tensor.is_cuda:
        return nullcontext()
    cuda, pointer = _cupy().cuda, torch.cuda.current_stream(tensor.device).cuda_stream
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.device(tensor.device))
        stack.enter_context(cuda.Device(tensor.device.index))
        stack.enter_context(cuda.ExternalStream(pointer) if pointer else cuda.Stream.null)
        return stack.pop_all()


def request_for(arguments: Arguments) -> Request:
    """Call it under `on_stream_of(q)`."""
    device, arrays = arguments["q"].device, dict(arguments)
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"tensors must be on the CPU or a CUDA device, not on {device}")
    for name, x in arguments.items():
        if name in ("k", "v") or (isinstance(x, Tensor) and (name != "mask" or x.layout is torch.strided)):
            arrays[name] = _checked_array(name, x, x.device if name in ("mask", "key_padding") else device)
    if arrays.get("threads") is None:
        arrays["threads"] = min(default_threads(), torch.get_num_threads())
    return Request(**arrays)


def _checked_array(name: str, tensor: Any, device: torch.device) -> Any:
    if not isinstance(tensor, Tensor):
        raise InputError(f"q is a tensor, so {name} must be one too, not {type(tensor).__name__}")
    if tensor.device != device:
        raise InputError(f"q is on {device}, but {name} is on {tensor.device}")
    try:
        return as_array(tensor)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as a dense array: {error}") from None


def as_tensors(results: Any) -> Any:
    """Of an output, or of an output and its lse."""
    return tuple(map(as_tensor, results)) if type(results) is tuple else as_tensor(results)


def tensor_prepare(arguments: Arguments) -> Callable[[], Any]:
    q = arguments["q"]
    with on_stream_of(q):
        request = request_for(arguments).forward(keep_layout=True)

    def call() -> Any:
        with on_stream_of(q):
            return as_tensors(request())

    return call


def tensor_backward(
    arguments: Arguments,
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    term_gradients: Collection[str] | None,
    keep_layout: bool = True,
) -> Gradients:
    q, given = arguments["q"], {"grad": grad, "out": out, "lse": lse}
    with on_stream_of(q):
        request = request_for(arguments)
        arrays = {name: _checked_array(name, x, q.device) for name, x in given.items()}
        gradients = request.backward(**arrays, wanted=term_gradients, keep_layout=keep_layout)
        return Gradients(*(None if x is None else as_tensor(x) for x in gradients))

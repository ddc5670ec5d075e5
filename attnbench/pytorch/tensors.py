"""The API on PyTorch's tensors, which become NumPy or CuPy arrays over the same memory."""

import ctypes
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from attnbench.api.backward import Gradients, gradients
from attnbench.api.forward import bind_forward
from attnbench.api.request import Request
from attnbench.cores import default_threads
from attnbench.errors import InputError
from attnbench.kernels.cpu.pool import openmp_parallel
from attnbench.kernels.torch_arrays import as_array, as_tensor, import_cupy
from attnbench.torch_compile import outside_graphs

Arguments = dict[str, Any]  # of `attention`, by name

# Looked up through PyTorch's own library, so that it is the runtime which PyTorch uses. LLVM's and Intel's have it too.
_OPENMP_PARALLEL = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value or 0


class OnPytorchThreads:
    def __enter__(self) -> None:
        self._token = openmp_parallel.set(_OPENMP_PARALLEL)

    def __exit__(self, *_: object) -> None:
        openmp_parallel.reset(self._token)


def beside_pytorch(arguments: Arguments) -> AbstractContextManager[Any]:
    """Run kernels where PyTorch would: on its threads, unless a count is given, or on q's device and its stream."""
    if not (tensor := arguments["q"]).is_cuda:
        return OnPytorchThreads() if arguments.get("threads") is None else nullcontext()
    cuda, pointer = import_cupy().cuda, torch.cuda.current_stream(tensor.device).cuda_stream
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.device(tensor.device))
        stack.enter_context(cuda.Device(tensor.device.index))
        stack.enter_context(cuda.ExternalStream(pointer) if pointer else cuda.Stream.null)
        return stack.pop_all()


def default_tensor_threads() -> int:
    return min(default_threads(), torch.get_num_threads())


def request_for(arguments: Arguments) -> Request:
    """Call it under `beside_pytorch(arguments)`."""
    device, arrays = arguments["q"].device, dict(arguments)
    if not (arguments["q"].is_cpu or arguments["q"].is_cuda):
        raise InputError(f"tensors must be on the CPU or a CUDA device, not on {device}")
    for name, x in arguments.items():
        if name in ("k", "v") or (isinstance(x, Tensor) and (name != "mask" or x.layout is torch.strided)):
            arrays[name] = _checked_array(name, x, x.device if name in ("mask", "key_padding") else device)
    if arrays.get("threads") is None:
        arrays["threads"] = default_tensor_threads()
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


def tensor_forward(arguments: Arguments, keep_layout: bool = True) -> Any:
    with beside_pytorch(arguments):
        return as_tensors(bind_forward(request_for(arguments), keep_layout)())


@outside_graphs
def tensor_prepare(arguments: Arguments) -> Callable[[], Any]:
    with beside_pytorch(arguments):
        bound = bind_forward(request_for(arguments), keep_layout=True, once=False)

    @outside_graphs
    def call() -> Any:
        with beside_pytorch(arguments):
            return as_tensors(bound())

    return call


@outside_graphs
def tensor_backward(
    arguments: Arguments,
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    term_gradients: Collection[str] | None,
    keep_layout: bool = True,
) -> Gradients:
    q, given = arguments["q"], {"grad": grad, "out": out, "lse": lse}
    with beside_pytorch(arguments):
        request = request_for(arguments)
        arrays = {name: _checked_array(name, x, q.device) for name, x in given.items()}
        found = gradients(request, **arrays, wanted=term_gradients, keep_layout=keep_layout)
        return Gradients(*(None if x is None else as_tensor(x) for x in found))

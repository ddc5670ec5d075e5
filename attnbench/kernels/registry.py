"""Finding kernels by name. A kernel's module is imported only when it is asked for."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from attnbench.errors import InputError
from attnbench.kernels.external.files import kernel_file
from attnbench.kernels.protocol import Backend, Kernel

# A name, a file (`mine.py:attention`, `libmine.so`, `mine.cu`), or from Python the kernel or function itself.
KernelSpec = str | Kernel | Callable[..., Any]

# name -> "module:object", the module below attnbench.kernels
_BUILT_IN: dict[Backend, dict[str, str]] = {
    "cpu": {
        "auto": "cpu.kernels:AUTO",
        "numba-tile": "cpu.kernels:TILE",
        "numba-rows": "cpu.kernels:ROWS",
        "numpy-flash": "blas.flash:NUMPY_FLASH",
        "numpy-dense": "blas.dense:NUMPY_DENSE",
        "torch-sdpa": "peers.sdpa:CPU_SDPA",
        "torch-flash": "peers.sdpa:CPU_FLASH",
        "torch-flex": "peers.flex:CPU_FLEX",
        "torch-sparse": "peers.sparse:CPU_SPARSE",
        "onnxruntime": "peers.onnx_runtime:ONNX_RUNTIME",
        "openvino": "peers.open_vino:OPENVINO",
    },
    "gpu": {
        "auto": "cuda.kernels:AUTO",
        "cuda-hopper": "cuda.kernels:HOPPER",
        "cuda-tile": "cuda.kernels:TILE",
        "cuda-rows": "cuda.kernels:ROWS",
        "cupy-dense": "cuda.kernels:DENSE",
        "torch-sdpa": "peers.sdpa:GPU_SDPA",
        "torch-cudnn": "peers.sdpa:GPU_CUDNN",
        "torch-flash": "peers.sdpa:GPU_FLASH",
        "torch-efficient": "peers.sdpa:GPU_EFFICIENT",
        "torch-flex": "peers.flex:GPU_FLEX",
        "torch-sparse": "peers.sparse:GPU_SPARSE",
    },
}


def kernel_names(backend: Backend) -> list[str]:
    """Every kernel that has a name on this backend, whether or not it can run here."""
    return [*_BUILT_IN[backend], *(name for name in _packaged() if find_kernel(name, backend))]


def find_kernel(spec: KernelSpec, backend: Backend) -> Kernel | None:
    """The kernel that `--kernel spec` means on this backend, or None if it belongs to the other one."""
    if not isinstance(spec, str) or not is_built_in(spec):
        kernel = _users_kernel(spec)
        return kernel if kernel.backend == backend else None
    if spec not in _BUILT_IN[backend]:
        return None
    return _built_in(_BUILT_IN[backend][spec])


@cache
def _built_in(place: str) -> Kernel:
    module, name = place.split(":")
    return getattr(import_module(f"attnbench.kernels.{module}"), name)


def peer_names() -> set[str]:
    return {name for names in _BUILT_IN.values() for name, place in names.items() if place.startswith("peers.")}


def is_built_in(name: str) -> bool:
    return any(name in names for names in _BUILT_IN.values())


@cache
def _packaged() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="attnbench.kernels") if not is_built_in(entry.name)}


def _users_kernel(spec: KernelSpec) -> Kernel:
    from attnbench.kernels.external.load import as_kernel, kernel_in_file, kernel_of_package

    if not isinstance(spec, str):
        return as_kernel(spec, getattr(spec, "__name__", type(spec).__name__))
    if file := kernel_file(spec):
        return kernel_in_file(spec, file)
    if spec in _packaged():
        return kernel_of_package(_packaged()[spec])
    known = {*_BUILT_IN["cpu"], *_BUILT_IN["gpu"], *_packaged()}
    hint = "".join(f"; did you mean {name}?" for name in get_close_matches(spec, known, 1))
    hint = hint or "; `attnbench kernels` lists them, and your own is mine.py:function, libmine.so or mine.cu"
    raise InputError(f"there is no kernel named {spec!r}{hint}")

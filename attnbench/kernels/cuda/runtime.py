"""The GPU as kernels use it: memory, compiling and launching, through CuPy."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from attnbench.errors import InputError, TooLargeError
from attnbench.memory import format_bytes
from attnbench.stages import stage

_INSTALL = 'pip install ".[cuda13]", or ".[cuda12]" if nvidia-smi shows CUDA 12'
_MOST_BLOCKS = 2**31 - 1


class Specs(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that one block can have
    l2_bytes: int


class Gpu:
    """One device. Work goes to CuPy's current stream."""

    def __init__(self, xp: ModuleType, index: int, specs: Specs) -> None:
        self.xp, self.index, self.specs = xp, index, specs
        self._functions: dict[tuple[str, str, tuple[str, ...]], Any] = {}

    def free_memory(self) -> int:
        """Blocks that CuPy's pool holds and does not use count as free, and a limit on the pool is respected."""
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def require_memory(self, size: float, what: str) -> None:
        if size > self.free_memory():
            raise self._too_large(size, what)

    def _too_large(self, size: float, what: str) -> TooLargeError:
        free = format_bytes(self.free_memory())
        return TooLargeError(f"{what} needs {format_bytes(size)} of GPU memory, and {free} is available")

    @contextmanager
    def _allocating(self, size: int, what: str) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:  # CuPy's OutOfMemoryError is one
            raise self._too_large(size, what) from error

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, what: str = "an array") -> Any:
        with self._allocating(math.prod(shape) * np.dtype(dtype).itemsize, what):
            return self.xp.empty(shape, dtype)

    def upload(self, array: NDArray[Any], what: str = "an array") -> Any:
        """A contiguous copy that is complete on return, so that any stream may read it."""
        with self._allocating(array.nbytes, what):
            return self.xp.asarray(array, order="C", blocking=True)

    def address(self, array: Any) -> int:
        """Where an array starts, for a struct that is passed to a kernel. The caller keeps the array alive."""
        if array.size and array.device.id != self.index:
            raise InputError(
                f"an array is on GPU {array.device.id}, but CuPy's current device is {self.index}: "
                "make the call inside `with array.device:`"
            )
        return array.data.ptr

    def compile(self, source: str, name: str, options: tuple[str, ...] = ()) -> Any:
        """The `extern "C"` kernel `name`. CuPy caches the binary on disk by `source`, but not by what it includes."""
        key = source, name, options
        if key not in self._functions:
            with stage("compile"):
                self._functions[key] = self.xp.RawModule(code=source, options=options).get_function(name)
        return self._functions[key]

    def bind(
        self, function: Any, grid: tuple[int, ...], block: tuple[int, ...], arguments: Sequence[Any], shared: int = 0
    ) -> Callable[[], None]:
        """A launch that neither allocates nor synchronises.

        An argument is a device array, or a NumPy scalar of the parameter's own type: CuPy passes a Python number as
        64 bits, whatever the kernel expects. A struct is a NumPy array of one element.
        """
        if grid[0] > _MOST_BLOCKS:
            raise TooLargeError(f"the kernel needs {grid[0]:,} blocks, and a launch can have {_MOST_BLOCKS:,}")
        if shared and shared > function.max_dynamic_shared_size_bytes:
            function.max_dynamic_shared_size_bytes = shared  # past 48 kB a kernel has to ask
        return partial(function, grid, block, tuple(arguments), shared_mem=shared)


def current_gpu() -> Gpu:
    """CuPy's current device. Raises InputError, with what to install, where there is none."""
    return _current()


def why_no_gpu() -> str | None:
    try:
        current_gpu()
    except InputError as error:
        return str(error)
    return None


def _current() -> Gpu:
    cupy = _working_cupy()
    return _open(cupy, cupy.cuda.runtime.getDevice())


@cache
def _working_cupy() -> ModuleType:
    try:
        import cupy
    except ImportError as error:
        if error.name == "cupy":
            raise InputError(f"CuPy is not installed; with an NVIDIA GPU, {_INSTALL}") from None
        raise InputError(f"CuPy is installed but does not load ({' '.join(str(error).split())})") from error
    try:
        if not cupy.cuda.runtime.driverGetVersion():
            raise InputError("CuPy is installed, but no NVIDIA driver is")
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        remedy = f"; update the driver, or uninstall CuPy and {_INSTALL}" if "InsufficientDriver" in str(error) else ""
        raise InputError(f"CuPy finds no usable GPU ({error}){remedy}") from error
    try:
        cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, ImportError, OSError) as error:
        raise InputError(f"CuPy cannot load NVRTC, CUDA's compiler: {_INSTALL}") from error
    return cupy


@cache
def _open(cupy: ModuleType, index: int) -> Gpu:
    found = cupy.cuda.runtime.getDeviceProperties(index)
    specs = Specs(
        name=found["name"].decode(),
        capability=(found["major"], found["minor"]),
        processors=found["multiProcessorCount"],
        shared_bytes=found["sharedMemPerBlockOptin"],
        l2_bytes=found["l2CacheSize"],
    )
    return Gpu(cupy, index, specs)

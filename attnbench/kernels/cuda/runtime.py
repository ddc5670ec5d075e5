"""The GPU as kernels use it: memory, compiling and launching, through CuPy."""

import gc
import hashlib
import math
import sys
import tempfile
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from attnbench.errors import InputError, TooLargeError
from attnbench.kernels.cuda.binaries import binary_of
from attnbench.kernels.cuda.program import Program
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
    driver: str


class Loaded(NamedTuple):
    function: Any
    digest: str  # of its binary


class Gpu:
    """One device. Work goes to CuPy's current stream."""

    def __init__(self, xp: ModuleType, index: int, specs: Specs) -> None:
        self.xp, self.index, self.specs = xp, index, specs
        self._functions: dict[tuple[str, str, tuple[str, ...]], Any] = {}
        self._programs: dict[Program, Loaded] = {}
        self.faults: dict[Hashable, str] = {}  # what each variant's self-check found; empty if it passed

    def free_memory(self) -> int:
        """Blocks that CuPy's pool holds and does not use count as free, and a limit on the pool is respected."""
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def release_cached_memory(self) -> None:
        """CuPy and PyTorch each keep what they have freed, where the other cannot use it."""
        gc.collect()
        self.xp.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def require_memory(self, size: float, what: str) -> None:
        if size > self.free_memory():
            self.release_cached_memory()
        if size > self.free_memory():
            raise self._too_large(size, what)

    def _too_large(self, size: float, what: str) -> TooLargeError:
        free = format_bytes(self.free_memory())
        return TooLargeError(f"{what} needs {format_bytes(size)} of GPU memory, and {free} is available")

    def _allocate(self, make: Callable[[], Any], size: int, what: str) -> Any:
        try:
            return make()
        except MemoryError:  # CuPy's OutOfMemoryError is one
            self.release_cached_memory()
        try:
            return make()
        except MemoryError as error:
            raise self._too_large(size, what) from error

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, what: str = "an array") -> Any:
        return self._allocate(partial(self.xp.empty, shape, dtype), math.prod(shape) * np.dtype(dtype).itemsize, what)

    def upload(self, array: NDArray[Any], what: str = "an array") -> Any:
        """A contiguous copy that is complete on return, so that any stream may read it."""
        return self._allocate(partial(self.xp.asarray, array, order="C", blocking=True), array.nbytes, what)

    def download(self, array: Any) -> NDArray[Any]:
        return self.xp.asnumpy(array)

    def synchronise(self) -> None:
        self.xp.cuda.runtime.deviceSynchronize()

    def address(self, array: Any) -> int:
        """Where an array starts, for a struct that is passed to a kernel. The caller keeps the array alive."""
        if array.size and array.device.id != self.index:
            raise InputError(
                f"an array is on GPU {array.device.id}, but CuPy's current device is {self.index}: "
                "make the call inside `with array.device:`"
            )
        return array.data.ptr

    def load(self, program: Program) -> Loaded:
        """One of our own kernels."""
        if program not in self._programs:
            with stage("compile"):
                self._programs[program] = self._load(program)
        return self._programs[program]

    def _load(self, program: Program) -> Loaded:
        binary = binary_of(self.xp.cuda.nvrtc, program, self.specs.capability)
        digest = hashlib.sha256(binary).hexdigest()
        with tempfile.TemporaryDirectory() as folder:  # CuPy loads binaries only from files, and knows them by path
            (file := Path(folder) / f"{digest}.cubin").write_bytes(binary)
            return Loaded(self.xp.RawModule(path=str(file)).get_function(program.name), digest)

    def compile(self, source: str, name: str, options: tuple[str, ...] = ()) -> Any:
        """A user's `extern "C"` kernel. CuPy caches the binary on disk by `source`, but not by what it includes."""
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
        driver=_driver(cupy.cuda.runtime.driverGetVersion()),
    )
    return Gpu(cupy, index, specs)


def _driver(cuda_version: int) -> str:
    """With the release that `nvidia-smi` shows. Linux publishes it; WSL and some containers do not."""
    supported, release = f"CUDA {cuda_version // 1000}.{cuda_version % 1000 // 10}", Path("/sys/module/nvidia/version")
    return f"{release.read_text().strip()} ({supported})" if release.exists() else supported

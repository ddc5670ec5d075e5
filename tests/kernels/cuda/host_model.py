"""A GPU made of the C++ model in model/: it runs .cu sources on NumPy arrays, slowly and strictly.

    with host_gpu():
        kernel.prepare(problem, tensors).call()

Inside the block `current_gpu()` is the model, so the product's own planning and launch code drives it.
"""

import ctypes
import hashlib
import platform
import re
import shutil
import subprocess
import tempfile
import weakref
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from attnbench.devices.cpu import CpuDevice
from attnbench.kernels.cuda import runtime, self_check
from attnbench.memory import aligned_empty

MODEL = Path(__file__).parent / "model"
SOURCES = Path(runtime.__file__).parent
H100 = runtime.Specs("a model of an H100", (9, 0), 132, 232448, 50 << 20, "no driver")
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-D_XOPEN_SOURCE=700", "-fno-strict-aliasing", "-w"]
# NVRTC fuses a product with the sum that follows it. GCC does only when it optimises, and for a CPU that has FMA.
_FUSING = ["-O1", "-fexpensive-optimizations", "-ffp-contract=fast"]
if platform.machine() == "x86_64":
    _FUSING += ["-march=native", "-mtune=haswell"]
_ENTRY = """
extern "C" const char* model_launch(void** arguments, const unsigned* shape, unsigned shared) {
  return model::launch([](void** values) { model::call(%s, values); }, arguments, shape, shared);
}
"""


class ModelError(RuntimeError):
    """The kernel did what a GPU forbids, or what would be a race on one."""


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="attnbench-model-")


def _build(name, *arguments, source=None):
    if not (compiler := shutil.which("c++")):
        pytest.skip("the host model of the GPU needs a C++ compiler")
    path = Path(_folder().name) / f"{name}.so"
    done = subprocess.run([compiler, *_FLAGS, *arguments, "-o", path], input=source, text=True, capture_output=True)
    if done.returncode:
        raise ModelError(done.stderr)
    return path


@cache
def _model():
    path = _build("model", "-O2", *MODEL.glob("*.cpp"))
    return path, ctypes.CDLL(path)


@cache
def _library(source, name, options):
    source = re.sub(
        r"extern __shared__ (?:__align__\(\d+\) )?([\w ]+) (\w+)\[\];",
        r"\1* const \2 = static_cast<\1*>(model::shared_pointer());",
        source,
    )
    flags = [option for option in options if option.startswith(("-D", "-I"))]
    header = MODEL / ("ptx.h" if "ATTNBENCH_PTX_CUH" in source else "cuda.h")
    digest = hashlib.sha256(repr((source, name, flags)).encode()).hexdigest()
    inputs = "-x", "c++", "-", "-x", "none", _model()[0]
    flags += [*_FUSING, f"-I{SOURCES}"]
    library = ctypes.CDLL(_build(digest, *flags, "-include", header, *inputs, source=source + _ENTRY % name))
    library.model_launch.restype = ctypes.c_char_p
    return library


class _Kernel:
    """Stands for a cupy.RawKernel, and passes arguments as that does."""

    def __init__(self, gpu, library):
        self._gpu, self._library = gpu, library
        self.max_dynamic_shared_size_bytes = 48 * 1024

    def __call__(self, grid, block, arguments, shared_mem=0):
        if not shared_mem <= self.max_dynamic_shared_size_bytes <= self._gpu.specs.shared_bytes:
            raise ModelError(f"{shared_mem} bytes of shared memory are more than the kernel or the GPU allows")
        if 0 in (*grid, *block):
            raise ModelError("an empty launch")
        values = [np.array(self._gpu.address(x) if _is_pointer(x) else x) for x in arguments]
        listed = np.array([(x.ctypes.data, x.nbytes) for x in values] + [(0, 0)], np.uint64)
        shape = np.array([*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3]], np.uint32)
        bounds = np.array([byte_bounds(x) for x in self._gpu.arrays.values() if x.size], np.uint64)
        _model()[1].allow_arrays(bounds.ctypes, len(bounds))
        self._gpu.launches += 1
        if message := self._library.model_launch(listed.ctypes, shape.ctypes, int(shared_mem)):
            raise ModelError(message.decode())


def _is_pointer(argument):
    return isinstance(argument, np.ndarray) and not (argument.size == 1 and argument.dtype.type is np.void)


class HostGpu(runtime.Gpu):
    def __init__(self, specs=H100, memory=1 << 34, miscompile=None):
        """`miscompile(program)` may return a source to run in the place of one of our programs."""
        super().__init__(np, 0, specs)
        self.memory, self.launches, self.uploads = memory, 0, 0
        self._miscompile = miscompile or (lambda program: None)
        # An array that nothing keeps alive drops out, so a kernel that still uses it fails.
        self.arrays = weakref.WeakValueDictionary()
        self.xp = SimpleNamespace(
            **vars(np) | {"empty": self._empty, "asarray": self._asarray, "RawModule": self._module}
        )

    def free_memory(self):
        return self.memory

    def release_cached_memory(self):
        pass

    def synchronise(self):
        pass

    def download(self, array):
        return array.copy()

    def _load(self, program):
        if program.name == "hopper" and self.specs.capability != (9, 0):
            raise ModelError("code for sm_90a runs on nothing else")
        source = self._miscompile(program) or program.source
        return runtime.Loaded(self.compile(source, program.name), hashlib.sha256(source.encode()).hexdigest())

    def address(self, array):
        self.arrays[id(array)] = array
        return array.ctypes.data

    def _empty(self, shape, dtype):
        if np.prod(shape) * np.dtype(dtype).itemsize > self.memory:
            raise MemoryError
        array = aligned_empty(shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype))
        array.reshape(-1).view(np.uint8).fill(0xFF)  # NaN in every float type
        return array

    def _asarray(self, array, order=None, blocking=False):
        self.uploads += 1
        copy = self._empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _module(self, code, options):
        return SimpleNamespace(get_function=lambda name: _Kernel(self, _library(code, name, options)))


class ModelDevice(CpuDevice):
    """For the harness: it picks the GPU's kernels, and keeps their arrays on the host."""

    backend = "gpu"


@contextmanager
def host_gpu(specs=H100, self_checks=False, **settings):
    """The model is slow, so it passes each variant's self-check unseen unless asked."""
    gpu = HostGpu(specs, **settings)
    trusting = nullcontext() if self_checks else mock.patch.object(self_check, "find_fault", return_value="")
    with mock.patch.object(runtime, "_current", return_value=gpu), trusting:
        yield gpu

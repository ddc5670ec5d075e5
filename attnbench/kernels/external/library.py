"""C functions over CSR in a shared library as a kernel. attnbench.h is the other side of this file."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int32, c_int64, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.cores import thread_environment
from attnbench.errors import InputError
from attnbench.kernels.digest import files_digest
from attnbench.kernels.external.shares import Share, shares_of
from attnbench.kernels.protocol import Kernel, Prepared
from attnbench.memory import aligned_empty, require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Scales, Tensors
from attnbench.stages import stage

_ALIGNMENT = 64
_TYPE_BITS = {"fp64": 1, "fp32": 2, "fp16": 4, "bf16": 8, "int8": 16}


class _CProblem(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("dtype", "threads")),
        *((name, c_int64) for name in ("m", "n", "d", "dv")),
        *((name, c_double) for name in ("scale", "q_scale", "k_scale", "v_scale", "out_scale")),
        *((name, c_void_p) for name in ("indptr", "indices")),
        ("args", c_char_p),
    )


# name -> (result type, argument types, what stands in when the library lacks it)
_FUNCTIONS: dict[str, tuple[Any, list[Any], Any]] = {
    "attnbench_run": (c_int, [POINTER(_CProblem), c_void_p, c_void_p, c_int64], None),
    "attnbench_prepare": (c_int, [POINTER(_CProblem), POINTER(c_void_p)], 0),
    "attnbench_free": (None, [c_void_p], None),
    "attnbench_dtypes": (c_int32, [], _TYPE_BITS["fp32"]),
    "attnbench_unsupported": (c_char_p, [POINTER(_CProblem)], None),
    "attnbench_tunables": (c_char_p, [], b""),
    "omp_set_num_threads": (None, [c_int], None),  # found through the library, in whichever OpenMP it links
}


class LibraryKernel(Kernel):
    summary = "C functions over CSR"

    def __init__(self, name: str, path: Path) -> None:
        self.name, self._path = name, path.resolve()
        self._functions: dict[str, Callable[..., Any]] = {}

    def source_digest(self) -> str:
        return files_digest([self._path, Path(__file__)])

    def _load(self, threads: int) -> dict[str, Callable[..., Any]]:
        """Not before the thread count is known, and so never in the process that only plans a run."""
        if self._functions:
            return self._functions
        try:
            with thread_variables(threads):
                library = ctypes.CDLL(str(self._path))
        except OSError as error:
            raise InputError(f"cannot load {self.name}: {error}") from error
        if not hasattr(library, "attnbench_run"):
            raise InputError(f'{self.name} has no attnbench_run; include attnbench.h, which declares it extern "C"')
        for name, (result, arguments, default) in _FUNCTIONS.items():
            if function := getattr(library, name, None):
                function.restype, function.argtypes = result, arguments
            self._functions[name] = function or partial(_constant, default)
        self.tunables = tuple((self._functions["attnbench_tunables"]() or b"").decode().split())
        return self._functions

    def unsupported(self, problem: Problem) -> str | None:
        functions = self._load(problem.threads)
        if not (bits := functions["attnbench_dtypes"]()) & _TYPE_BITS[problem.dtype.name]:
            return f"it takes only {', '.join(name for name, bit in _TYPE_BITS.items() if bits & bit)}; use --dtype"
        reason = functions["attnbench_unsupported"](_describe(problem, Scales()))
        return reason.decode(errors="replace") if reason else None

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        with stage("compile"):
            functions = self._load(problem.threads)
        given = tensors[:4]
        staged = [array if _as_promised(array) else _aligned_like(array) for array in given]
        inputs = [(copy, array) for copy, array in zip(staged[:3], given, strict=False) if copy is not array]
        args = " ".join(f"{key}={value}" for key, value in tuning.items()).encode()
        with stage("plan"):
            functions["omp_set_num_threads"](problem.threads)
            runs = [
                self._prepare_share(problem, _describe(problem, tensors.scales, args), share, staged)
                for share in shares_of(problem)
            ]

        def call() -> Any:
            functions["omp_set_num_threads"](problem.threads)
            for copy, array in inputs:
                copy[...] = array
            for run in runs:
                self._require_success("attnbench_run", run())
            if staged[3] is not tensors.out:
                tensors.out[...] = staged[3]
            return tensors.out

        copied = [name for name, copy, array in zip("QKVO", staged, given, strict=True) if copy is not array]
        return Prepared(call, f"copies {', '.join(copied)} for layout or alignment" if copied else "")

    def _prepare_share(
        self, problem: Problem, described: _CProblem, share: Share, arrays: list[NDArray[Any]]
    ) -> Callable[[], int]:
        csr = [_aligned_copy(array) for array in share.mask.csr()]
        described.indptr, described.indices = (array.ctypes.data for array in csr)
        items, heads = np.array(share.items)[:, None], np.array(share.heads)
        own_heads = heads, heads // problem.group, heads // problem.group, heads
        addresses = [
            x.ctypes.data + items * x.strides[0] + h * x.strides[1] for x, h in zip(arrays, own_heads, strict=True)
        ]
        table, state = np.stack(addresses, axis=-1).astype(np.uintp), c_void_p()
        self._require_success("attnbench_prepare", self._functions["attnbench_prepare"](described, byref(state)))
        run = partial(self._functions["attnbench_run"], described, state, table.ctypes.data, table.size // 4)
        # The finaliser's arguments also keep alive all that C holds pointers to.
        weakref.finalize(run, _free, self._functions["attnbench_free"], state, (described, csr, table))
        return run

    def _require_success(self, function: str, status: int) -> None:
        if status:
            raise RuntimeError(f"{function} of {self.name} returned status {status}")


@contextmanager
def thread_variables(threads: int) -> Iterator[None]:
    names = thread_environment(threads)
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(names)
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
        os.environ.update(before)


def _constant(value: Any, *arguments: Any) -> Any:
    return value


def _free(free: Callable[..., Any], state: c_void_p, borrowed: object) -> None:
    free(state)


def _describe(problem: Problem, scales: Scales, args: bytes = b"") -> _CProblem:
    sizes = problem.m, problem.n, problem.d, problem.dv
    return _CProblem(_TYPE_BITS[problem.dtype.name], problem.threads, *sizes, problem.scale, *scales, None, None, args)


def _as_promised(array: NDArray[Any]) -> bool:
    steps = [stride for stride, size in zip(array.strides[:2], array.shape[:2], strict=True) if size > 1]
    return array[0, 0].flags.c_contiguous and not any(place % _ALIGNMENT for place in (array.ctypes.data, *steps))


def _aligned_like(array: NDArray[Any]) -> NDArray[Any]:
    """Room for each head on its own boundary. All bits set is NaN, so an output left unwritten still shows."""
    batch, heads, _, channels = array.shape
    pitch = -(-array[0, 0].nbytes // _ALIGNMENT) * _ALIGNMENT
    require_memory(batch * heads * pitch, "an aligned copy of a tensor")
    raw = aligned_empty((batch * heads * pitch,), np.uint8, _ALIGNMENT)
    raw.fill(0xFF)
    strides = heads * pitch, pitch, channels * array.itemsize, array.itemsize
    return np.ndarray(array.shape, array.dtype, raw, strides=strides)


def _aligned_copy(vector: NDArray[Any]) -> NDArray[Any]:
    copy = _aligned_like(vector[None, None, None])[0, 0, 0]
    copy[:] = vector
    return copy

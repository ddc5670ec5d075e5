"""C functions over CSR in a shared library as a kernel. attnbench.h is the other side of this file."""

import ctypes
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_void_p
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError, naming
from attnbench.kernels.external.declarations import COMPILED_FEATURES, checked_features
from attnbench.kernels.external.library_loading import Build, exports_of, load
from attnbench.kernels.external.pieces import folded_groups
from attnbench.kernels.external.staging import Staging
from attnbench.kernels.protocol import Kernel, Plan, Prepared
from attnbench.masks.mask import Mask
from attnbench.memory import aligned_empty, require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Scales, Tensors
from attnbench.source_files import files_digest
from attnbench.stages import is_recording, stage

_ALIGNMENT = 64
_TYPE_BITS = {"fp64": 1, "fp32": 2, "fp16": 4, "bf16": 8, "int8": 16}
_StageMarker = ctypes.CFUNCTYPE(None, c_char_p)


class _CProblem(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("dtype", "threads")),
        *((name, c_int64) for name in ("m", "n", "d", "dv")),
        *((name, c_double) for name in ("scale", "q_scale", "k_scale", "v_scale", "out_scale")),
        *((name, c_void_p) for name in ("indptr", "indices")),
        *((name, c_char_p) for name in ("args", "features")),
        ("mark_stage", _StageMarker),
    )


class LibraryKernel(Kernel):
    summary = "C functions over CSR"

    def __init__(self, name: str, path: Path) -> None:
        self.name, self._build = name, Build.of(path)

    # These are read when first asked for: the machine that plans a sweep may be unable to load the library.
    @cached_property
    def dtypes(self) -> tuple[str, ...]:  # type: ignore[override]
        bits = exports_of(self._build)["dtypes"]
        return ("fp32",) if bits is None else tuple(dtype for dtype, bit in _TYPE_BITS.items() if bits & bit)

    @cached_property
    def tunables(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(exports_of(self._build)["tunables"].split())

    @cached_property
    def features(self) -> tuple[str, ...]:  # type: ignore[override]
        with naming(self.name):
            return (*checked_features(exports_of(self._build)["features"], COMPILED_FEATURES), "item_masks")

    def source_digest(self) -> str:
        return files_digest([self._build.path, Path(__file__)])

    def _load(self, problem: Problem) -> ctypes.CDLL:
        library = load(self._build, problem.threads)
        if not hasattr(library, function := _function_for(problem)):
            raise InputError(f'{self.name} has no {function}; include attnbench.h, which declares it extern "C"')
        return library

    def unsupported(self, problem: Problem) -> str | None:
        if (ask := getattr(self._load(problem), "attnbench_unsupported", None)) is None:
            return None
        ask.restype = c_char_p
        reason = ask(byref(_describe(problem, Scales())))
        return reason.decode(errors="replace") if reason else None

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        with stage("compile"):
            library = self._load(problem)
        with stage("plan"):
            groups = folded_groups(problem)
        args = " ".join(f"{key}={value}" for key, value in tuning.items()).encode()

        @lru_cache(maxsize=1)
        def prepared_masks(scales: Scales) -> list[_PreparedMask]:
            """attnbench_prepare is told the int8 scales, which come with the tensors."""
            with stage("plan"):
                return [_PreparedMask(self.name, library, _describe(problem, scales, args), x.mask) for x in groups]

        def bind(tensors: Tensors) -> Prepared:
            staging = Staging(problem, tensors, _is_as_promised, _aligned_nans, lambda array: array.ctypes.data)
            runs = []
            for ((_, items, heads, _), _, entries), prepared in zip(
                groups, prepared_masks(tensors.scales), strict=True
            ):
                kv_heads = np.array(heads) // problem.group
                columns = zip(staging.tensors, (heads, kv_heads, kv_heads, heads), strict=False)
                tables = [np.stack([staging.addresses(array, items, own) for array, own in columns], axis=1)]
                if _own_features(problem):
                    tables.append(staging.extras(items, heads, staging.edge_bias(entries)))
                runs.append(partial(prepared.run, _function_for(problem), tables))
            detail = f"copies {', '.join(staging.copied)} for layout or alignment" if staging.copied else ""
            return Prepared(staging.around(runs), detail)

        return bind


class _PreparedMask:
    """One CSR, and the state that the library made for it."""

    def __init__(self, name: str, library: ctypes.CDLL, problem: _CProblem, mask: Mask) -> None:
        self._name, self._library, self._problem, self._state = name, library, problem, c_void_p()
        self._turn = threading.Lock()  # the state may be the library's scratch space
        # Found through the library, in whichever OpenMP it links.
        self._set_threads = getattr(library, "omp_set_num_threads", None)
        self._csr = [_aligned_copy(array) for array in mask.csr()]
        problem.indptr, problem.indices = (array.ctypes.data for array in self._csr)
        if hasattr(library, "attnbench_prepare"):
            self._call("attnbench_prepare", byref(self._state))
        if hasattr(library, "attnbench_free"):
            weakref.finalize(self, _free, library, self._state, (problem, self._csr))

    def run(self, function: str, tables: list[NDArray[Any]]) -> None:
        arguments = self._state, *(c_void_p(table.ctypes.data) for table in tables), c_int64(len(tables[0]))
        with self._turn:
            if is_recording():
                with _marking_stages(self._problem):
                    self._call(function, *arguments)
            else:
                self._call(function, *arguments)

    def _call(self, function: str, *arguments: Any) -> None:
        if self._set_threads:
            self._set_threads(self._problem.threads)
        if status := getattr(self._library, function)(byref(self._problem), *arguments):
            raise RuntimeError(f"{function} of {self._name} returned status {status}")


def _free(library: ctypes.CDLL, state: c_void_p, kept_alive: object) -> None:
    library.attnbench_free(state)


@contextmanager
def _marking_stages(problem: _CProblem) -> Iterator[None]:
    caller = threading.get_ident()
    with ExitStack() as open_stage:

        def mark(name: bytes | None) -> None:
            if threading.get_ident() == caller:
                open_stage.close()
                if name:
                    open_stage.enter_context(stage(name.decode(errors="replace")))

        problem.mark_stage = _StageMarker(mark)
        try:
            yield
        finally:
            problem.mark_stage = _StageMarker()


def _own_features(problem: Problem) -> list[str]:
    """Those that the library sees. Masks for each item are only more CSRs to it."""
    return [feature for feature in problem.features if feature != "item_masks"]


def _function_for(problem: Problem) -> str:
    if problem.backward:
        return "attnbench_backward"
    return "attnbench_forward" if _own_features(problem) else "attnbench_run"


def _describe(problem: Problem, scales: Scales, args: bytes = b"") -> _CProblem:
    numbers = problem.threads, problem.m, problem.n, problem.d, problem.dv, problem.scale, *scales
    features = " ".join(_own_features(problem)).encode()
    return _CProblem(_TYPE_BITS[problem.dtype.name], *numbers, args=args, features=features)


def _is_as_promised(array: NDArray[Any]) -> bool:
    steps = [stride for stride, size in zip(array.strides[:2], array.shape[:2], strict=True) if size > 1]
    return array[0, 0].flags.c_contiguous and not any(place % _ALIGNMENT for place in (array.ctypes.data, *steps))


def _aligned_nans(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Room for each head on its own boundary, with all bits set."""
    batch, heads, _, channels = shape
    pitch = -(-math.prod(shape[2:]) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    require_memory(batch * heads * pitch, "an aligned copy of a tensor")
    raw = aligned_empty((batch * heads * pitch,), np.uint8, _ALIGNMENT)
    raw.fill(0xFF)
    return np.ndarray(shape, dtype, raw, strides=(heads * pitch, pitch, channels * dtype.itemsize, dtype.itemsize))


def _aligned_copy(vector: NDArray[Any]) -> NDArray[Any]:
    copy = _aligned_nans((1, 1, 1, len(vector)), vector.dtype)[0, 0, 0]
    copy[:] = vector
    return copy

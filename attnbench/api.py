"""`attention` and `prepare`: the kernels on the caller's own arrays."""

import sys
from collections.abc import Callable
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.cores import usable_cores
from attnbench.errors import InputError
from attnbench.kernels.protocol import Backend, Kernel, why_unsupported
from attnbench.kernels.registry import KernelSpec, find_kernel
from attnbench.kernels.tuning import require_tunable
from attnbench.masks.load import load_mask, names_file
from attnbench.masks.mask import Mask
from attnbench.memory import aligned_empty
from attnbench.problem.dtypes import INT8, dtype_of
from attnbench.problem.problem import Problem
from attnbench.problem.quantise import Quantised, quantise
from attnbench.problem.tensors import Scales, Tensors


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    key_padding: Any = None,
    scale: float | None = None,
    kernel: KernelSpec = "auto",
    **options: Any,
) -> Any:
    """`softmax(scale * q k^T, over the mask's entries) v`, as a new array. The arguments are those of `prepare`."""
    return prepare(q, k, v, mask, causal, key_padding, scale, kernel, **options)()


def prepare(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    key_padding: Any = None,
    scale: float | None = None,
    kernel: KernelSpec = "auto",
    *,
    threads: int | None = None,
    kernel_args: dict[str, Any] | None = None,
    out_scale: float | None = None,
) -> Callable[[], Any]:
    """Plan and compile once. The call that this returns reads q, k and v afresh and overwrites its last output.

    q, k, v: NumPy or CuPy arrays of one type, (batch, heads, length, d) or without the leading axes. For int8, pass
        `quantise(x)` for each; the output is then `Quantised` too, with `out_scale` or a scale calibrated here.
    mask: anything that `load_mask` takes, or a list of those, one a head. None attends to every key.
    causal: keep only `key <= query + n - m`.
    key_padding: (batch, n) booleans, true for a key to ignore.
    """
    inputs = {"q": q, "k": k, "v": v}
    arrays = [x.values if isinstance(x, Quantised) else x for x in inputs.values()]
    backend = _check_arrays(arrays)
    q4, k4, v4 = (x[(None,) * (4 - x.ndim)] for x in arrays)
    (batch, heads, m, d), (_, kv_heads, n, dv) = q4.shape, v4.shape
    if k4.shape != (batch, kv_heads, n, d) or len(v4) != batch or 0 in (*q4.shape, *v4.shape):
        raise InputError(
            "q, k and v must be (batch, heads, m, d), (batch, kv_heads, n, d) and (batch, kv_heads, n, dv), "
            f"none empty, not {', '.join(str(x.shape) for x in arrays)}"
        )
    if not isinstance(scale, Real | None) or not isinstance(threads, Integral | None):
        raise InputError(f"scale must be a number and threads a whole number, not {scale!r} and {threads!r}")
    problem = Problem(
        _masks(mask, (m, n), causal),
        batch,
        heads,
        kv_heads,
        d,
        dv,
        dtype_of(q4),
        d**-0.5 if scale is None else float(scale),
        usable_cores() if threads is None else int(threads),
        None if key_padding is None else _padding(key_padding),
    )
    chosen = _kernel(kernel, backend, problem, kernel_args or {})

    scales = Scales()
    if any(isinstance(x, Quantised) != (problem.dtype is INT8) for x in inputs.values()):
        raise InputError("int8 needs a scale for each of q, k and v: pass attnbench.quantise(x) for all three")
    if problem.dtype is INT8:
        if out_scale is None:
            floats = (x.dequantise() for x in inputs.values())
            exact = attention(*floats, list(problem.masks), False, key_padding, scale, threads=threads)  # type: ignore
            out_scale = quantise(exact).scale
        scales = Scales(q.scale, k.scale, v.scale, out_scale)
        if not all(0 < step < np.inf for step in scales):
            raise InputError(f"int8 scales must be positive and finite, not {scales}")
    elif out_scale is not None:
        raise InputError("out_scale is for int8 only")

    empty = aligned_empty if backend == "cpu" else sys.modules["cupy"].empty
    # Kernels need contiguous channels. Any other array is copied, in every call since its values may change.
    readable = [x if x.strides[3] == x.itemsize else empty(x.shape, x.dtype) for x in (q4, k4, v4)]
    copies = [(copy, x) for copy, x in zip(readable, (q4, k4, v4), strict=True) if copy is not x]
    tensors = Tensors(readable[0], readable[1], readable[2], empty((batch, heads, m, dv), q4.dtype), scales)
    prepared, added_axes = chosen.prepare(problem, tensors, **kernel_args or {}), (0,) * (4 - arrays[0].ndim)

    def call() -> Any:
        for copy, original in copies:
            copy[...] = original
        out = prepared.call()[added_axes]
        return Quantised(out, scales.out) if problem.dtype is INT8 else out

    return call


def _check_arrays(arrays: list[Any]) -> Backend:
    on_cpu = all(isinstance(x, np.ndarray) for x in arrays)
    if not on_cpu and not all(isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ())) for x in arrays):
        kinds = ", ".join(f"{type(x).__module__}.{type(x).__name__}" for x in arrays)
        raise InputError(f"q, k and v must all be NumPy arrays or all CuPy arrays, not {kinds}")
    q, k, v = arrays
    if not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v must have one type, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not 2 <= q.ndim == k.ndim == v.ndim <= 4:
        raise InputError(f"q, k and v must all have 2, 3 or 4 axes, not {q.ndim}, {k.ndim} and {v.ndim}")
    return "cpu" if on_cpu else "gpu"


@lru_cache(maxsize=8)
def _pattern(text: str, shape: tuple[int, int]) -> Mask:
    """Kept, with its plans, for callers who pass the same pattern or no mask in a loop. Files may change."""
    return load_mask(text, shape=shape)


def _masks(given: Any, shape: tuple[int, int], causal: bool) -> tuple[Mask, ...]:
    sources = given if isinstance(given, list | tuple) else [given]
    loaded: dict[int, Mask] = {}
    for source in sources:
        if id(source) in loaded:
            continue
        if source is None or (isinstance(source, str) and not names_file(source) and ".py:" not in source):
            mask = _pattern("dense" if source is None else source, shape)
        else:
            mask = load_mask(source, shape=shape)
        if mask.shape != shape:
            raise InputError(
                f"the mask is {mask.shape[0]} x {mask.shape[1]}, but q and k have {shape[0]} and {shape[1]} rows"
            )
        loaded[id(source)] = mask.causal() if causal else mask
    return tuple(loaded[id(source)] for source in sources)


def _padding(given: Any) -> NDArray[np.bool_]:
    padding = np.array(given.get() if hasattr(given, "get") else given, order="C", ndmin=2)
    if padding.dtype != bool:  # in a mask of ones and zeros, one usually means the opposite: keep this key
        raise InputError(f"key_padding must be booleans, true for a key to ignore, not {padding.dtype}")
    return padding


def _kernel(spec: KernelSpec, backend: Backend, problem: Problem, tuning: dict[str, Any]) -> Kernel:
    if (kernel := find_kernel(spec, backend)) is None:
        raise InputError(f"{spec} does not run on {'NumPy' if backend == 'cpu' else 'CuPy'} arrays")
    if reason := kernel.unavailable() or why_unsupported(kernel, problem):
        raise InputError(f"{kernel.name} cannot run: {reason}")
    require_tunable(kernel, tuning)
    return kernel

"""Inputs that the user supplies: an .npz file, or arrays from Python."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.memory import require_memory
from attnbench.problem.case import NO_INPUTS_FILE
from attnbench.problem.dtypes import BF16
from attnbench.problem.inputs import Arrays
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import TensorSpec
from attnbench.problem.usage import used_keys

_NAMES = ("q", "k", "v", "mask", "bias", "causal", "scale")
_NPZ_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError)


class Supplied(NamedTuple):
    arrays: Arrays  # q, k, v and perhaps bias, each with four axes
    mask: NDArray[Any] | None
    causal: bool
    scale: float | None
    unused: list[str]  # the names of its other arrays


def read_supplied(source: str | Mapping[str, Any] | Sequence[Any]) -> Supplied:
    """From a path, a mapping of names to arrays, or (q, k, v). The caller's message names the source."""
    if isinstance(source, str):
        source = _read_file(source)
    elif not isinstance(source, Mapping):
        source = dict(zip("qkv", source, strict=True)) if len(source) == 3 else {}
    found = {name.lower(): _as_array(x) for name, x in source.items() if name.lower() in _NAMES and x is not None}
    if not found.keys() >= set("qkv"):
        raise InputError(f"it must hold arrays named q, k and v, and holds {', '.join(source) or 'none'}")
    for name in found.keys() & {"causal", "scale"}:
        if found[name].size != 1 or found[name].dtype.kind not in "biuf":
            raise InputError(f"{name} must be one number or boolean, not {found[name].dtype} {found[name].shape}")
    arrays: Arrays = {name: _as_tensor(name, found[name]) for name in ("q", "k", "v", "bias") if name in found}
    scale = float(found["scale"].item()) if "scale" in found else None
    return Supplied(
        arrays,
        found.get("mask"),
        bool(found.get("causal", False)),
        scale,
        [name for name in source if name.lower() not in _NAMES],
    )


def _read_file(path: str) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            stored = sum(member.file_size for member in archive.infolist())
    except FileNotFoundError:
        raise InputError(NO_INPUTS_FILE) from None
    except zipfile.BadZipFile:
        raise InputError("not an .npz file, or one cut short; write it with np.savez(path, q=q, k=k, v=v)") from None
    require_memory(3 * stored, "reading it")
    with np.load(path) as file:
        try:
            return {name: file[name] if name.lower() in _NAMES else None for name in file.files}
        except _NPZ_FAULTS as error:
            raise InputError(f"its arrays cannot be read: {error}") from None


def _as_array(given: Any) -> NDArray[Any]:
    if hasattr(given, "detach"):  # a tensor of PyTorch's
        tensor = given.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
    return np.asarray(given)


def _as_tensor(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "fiu" and array.dtype != BF16.stored:
        raise InputError(f"{name} must hold real numbers, not {array.dtype} (save bfloat16 as float32)")
    if not (0 if name == "bias" else 2) <= array.ndim <= 4 or not array.size:
        raise InputError(f"{name} must be (batch, heads, length, channels) or its last 2 or 3 axes, not {array.shape}")
    wide = np.float64 if array.itemsize >= 8 else np.float32
    return np.ascontiguousarray(array, wide).reshape((1,) * (4 - array.ndim) + array.shape)


def check_supplied(problem: Problem, arrays: Arrays, specs: Mapping[str, TensorSpec]) -> None:
    for name in "qkv":
        array, spec = arrays[name], specs[name]
        if array.shape != spec.shape:
            needed = f"(batch, heads, length, channels) = {spec.shape}"
            raise InputError(f"{name} is {array.shape}, but the mask and options need {needed}")
        peaks = np.maximum(array.max(axis=3), -array.min(axis=3))
        peak = float(peaks.max(initial=0, where=True if name == "q" else used_keys(problem)))
        _check_peak(name, peak, spec, "NaN or infinity, which only an unused key may")
    if "bias" in arrays:
        whole = problem.batch, problem.heads, problem.m, problem.n
        if any(size not in (1, full) for size, full in zip(arrays["bias"].shape, whole, strict=True)):
            raise InputError(f"bias is {arrays['bias'].shape}, and must broadcast to (batch, heads, m, n) = {whole}")
        _check_peak("bias", float(arrays["bias"].max(initial=0)), specs["bias"], "NaN or +infinity")


def _check_peak(name: str, peak: float, spec: TensorSpec, fault: str) -> None:
    if not np.isfinite(peak):
        raise InputError(f"{name} holds {fault}")
    if spec.dtype != np.int8 and peak > float(ml_dtypes.finfo(spec.dtype).max):
        raise InputError(f"{name} holds {peak:g}, which is too large for {spec.dtype.name.replace('float', 'fp')}")

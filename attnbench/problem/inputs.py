"""The values of Q, K and V: drawn or read, then rounded to a type."""

import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.cores import usable_cores
from attnbench.errors import InputError
from attnbench.memory import require_memory
from attnbench.problem.dtypes import INT8, DType
from attnbench.problem.problem import Problem
from attnbench.problem.quantise import scale_for, to_int8
from attnbench.problem.tensors import Scales

_DRAW = 1 << 20  # values from one random stream; fixed, so that the inputs do not depend on the machine's cores
_NPZ_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError)


class Inputs(NamedTuple):
    """Contiguous host arrays indexed (batch, head, position, channel)."""

    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    scales: Scales = Scales()

    @property
    def arrays(self) -> tuple[NDArray[Any], ...]:
        return self.q, self.k, self.v


def shapes_of(problem: Problem) -> list[tuple[int, int, int, int]]:
    """The shapes of Q, K, V and the output."""
    queries, keys = (problem.batch, problem.heads, problem.m), (problem.batch, problem.kv_heads, problem.n)
    return [(*queries, problem.d), (*keys, problem.d), (*keys, problem.dv), (*queries, problem.dv)]


def draw_inputs(problem: Problem, distribution: str = "normal", seed: int = 0) -> Inputs:
    """Unrounded inputs. Every type below fp64 starts from the same values."""
    arrays = [np.empty(shape, problem.dtype.summed) for shape in shapes_of(problem)[:3]]

    def fill(piece: tuple[int, int]) -> None:
        tensor, start = piece
        part, rng = arrays[tensor].reshape(-1)[start : start + _DRAW], np.random.default_rng([seed, tensor, start])
        if distribution == "normal":
            rng.standard_normal(dtype=part.dtype, out=part)
        else:
            part[:] = 2 * rng.random(len(part), part.dtype) - 1

    pieces = [(tensor, start) for tensor, array in enumerate(arrays) for start in range(0, array.size, _DRAW)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        list((pool.map if len(pieces) > len(arrays) else map)(fill, pieces))
    return Inputs(arrays[0], arrays[1], arrays[2])


def read_inputs(path: str) -> Inputs:
    """The arrays q, k and v of an .npz file, with 2, 3 or 4 axes. The caller's message names the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            stored = sum(member.file_size for member in archive.infolist())
    except FileNotFoundError:
        raise InputError("no such file; the choices are normal, uniform or an .npz file") from None
    except zipfile.BadZipFile:
        raise InputError("not an .npz file, or one cut short; write it with np.savez(path, q=q, k=k, v=v)") from None
    require_memory(3 * stored, "reading it")
    with np.load(path) as file:
        names = {name.lower(): name for name in file.files}
        if not names.keys() >= set("qkv"):
            raise InputError(f"it must hold arrays named q, k and v, and holds {', '.join(file.files) or 'none'}")
        try:
            arrays = [file[names[name]] for name in "qkv"]
        except _NPZ_FAULTS as error:
            raise InputError(f"its arrays cannot be read: {error}") from None
    return Inputs(*(_as_tensor(name, array) for name, array in zip("qkv", arrays, strict=True)))  # type: ignore[arg-type]


def _as_tensor(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} must hold real numbers, not {array.dtype} (save bfloat16 as float32)")
    if not 2 <= array.ndim <= 4 or not array.size:
        raise InputError(f"{name} must be (batch, heads, length, channels) or its last 2 or 3 axes, not {array.shape}")
    wide = np.float64 if array.itemsize >= 8 else np.float32
    return np.ascontiguousarray(array, wide).reshape((1,) * (4 - array.ndim) + array.shape)


def round_inputs(inputs: Inputs, dtype: DType) -> Inputs:
    """The inputs as a kernel of this type sees them. The int8 output scale comes later, from gold."""
    if dtype is not INT8:
        with np.errstate(over="ignore"):
            q, k, v = (np.ascontiguousarray(array, dtype.stored) for array in inputs.arrays)
        return Inputs(q, k, v)
    finite = [np.nan_to_num(array, posinf=0, neginf=0) for array in inputs.arrays]  # in keys that nobody attends to
    scales = [scale_for(max(float(array.max()), -float(array.min()))) for array in finite]
    q, k, v = (np.ascontiguousarray(to_int8(array, scale)) for array, scale in zip(finite, scales, strict=True))
    return Inputs(q, k, v, Scales(*scales))


def bits(array: Any) -> Any:
    """The same memory as unsigned integers: these copy and compare alike in every type and on every device."""
    return array.view(f"u{array.dtype.itemsize}")


def rewritten(inputs: Inputs, turn: int = 1) -> Inputs:
    """Other inputs with the same int8 scales. Keys stay in their places, since an unused one may hold NaN."""
    q = np.roll(inputs.q, (turn, turn), axis=(2, 3))
    k, v = np.roll(inputs.k, 2 * turn, axis=3), np.roll(inputs.v, turn, axis=3)
    for array in (k, v):
        if array.dtype == np.int8:
            np.negative(array, out=array)
        else:
            bits(array)[...] ^= 1 << (8 * array.itemsize - 1)
    return Inputs(q, k, v, inputs.scales)

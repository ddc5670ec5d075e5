"""The values of an operation's inputs: drawn, rounded to a type, and changed in ways whose effect is known."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.cores import usable_cores
from attnbench.problem.alibi import usual_slopes
from attnbench.problem.problem import Problem
from attnbench.problem.quantise import scale_for, to_int8
from attnbench.problem.tensors import UNSCALED, Scales, TensorSpec

Arrays = dict[str, NDArray[Any]]
_DRAW = 1 << 20  # values from one random stream; fixed, so that the inputs do not depend on the machine's cores
STREAMS = {name: index for index, name in enumerate(("q", "k", "v", "padding", "grad", "bias", "edge_bias", "sinks"))}


class Inputs(NamedTuple):
    """Contiguous host arrays, by their names in `Tensors`."""

    arrays: Arrays
    scales: Scales = UNSCALED


def draw_inputs(
    problem: Problem,
    specs: Mapping[str, TensorSpec],
    distribution: str = "normal",
    seed: int = 0,
    supplied: Arrays | None = None,
) -> Arrays:
    """Unrounded values for the inputs that are not supplied. Every type below fp64 starts from the same ones."""
    supplied = supplied or {}
    wanted = [name for name in specs if name in STREAMS and name not in supplied]
    drawn = {name: np.empty(specs[name].shape, problem.dtype.summed) for name in wanted}

    def fill(piece: tuple[str, int]) -> None:
        name, start = piece
        part, rng = drawn[name].reshape(-1)[start : start + _DRAW], np.random.default_rng([seed, STREAMS[name], start])
        if distribution == "uniform":
            part[:] = 2 * rng.random(len(part), part.dtype) - 1
        else:
            rng.standard_normal(dtype=part.dtype, out=part)

    pieces = [(name, start) for name, array in drawn.items() for start in range(0, array.size, _DRAW)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        list((pool.map if len(pieces) > len(drawn) else map)(fill, pieces))
    if "sinks" in drawn:  # about as heavy as a row's keys together, or a kernel could ignore them unseen
        drawn["sinks"] += np.log1p(problem.pairs / (problem.batch * problem.heads * problem.m))
    if "slopes" in specs:
        drawn["slopes"] = usual_slopes(problem.heads)
    return drawn | supplied


def round_inputs(arrays: Arrays, specs: Mapping[str, TensorSpec]) -> Inputs:
    """The inputs as a kernel sees them. The int8 output scale comes later, from gold."""
    rounded, scales = {}, {}
    for name, array in arrays.items():
        if specs[name].dtype == np.int8:
            array = np.nan_to_num(array, posinf=0, neginf=0)  # in keys that nobody attends to
            scales[name] = scale_for(max(float(array.max()), -float(array.min())))
            array = to_int8(array, scales[name])
        with np.errstate(over="ignore"):
            rounded[name] = np.ascontiguousarray(array, specs[name].dtype)
    return Inputs(rounded, Scales(**scales))


def bits(array: Any) -> Any:
    """The same memory as unsigned integers: these copy and compare alike in every type and on every device."""
    return array.view(f"u{array.dtype.itemsize}")


def negated(array: Any, channels: Any) -> Any:
    """A copy, exact in every type, with the sign changed in the channels that are marked. Both are of one device."""
    if array.dtype == np.int8:
        return array * (1 - 2 * channels.astype(np.int8))
    unsigned = bits(array).dtype
    return (bits(array) ^ (channels.astype(unsigned) << unsigned.type(8 * array.itemsize - 1))).view(array.dtype)

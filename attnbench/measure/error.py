"""How far an output is from gold, and how far it may be."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device
from attnbench.measure.gold import ROOM, Gold, square_norms, widened
from attnbench.measure.spread import spread
from attnbench.problem.dtypes import INT8, DType
from attnbench.problem.inputs import bits
from attnbench.problem.problem import Problem
from attnbench.problem.quantise import INT8_MAX

BASE_TOLERANCE = {"fp64": 1e-12, "fp32": 2e-5, "fp16": 2e-3, "bf16": 1.6e-2, "int8": 8e-2}


class Accuracy(NamedTuple):
    error: float  # of the worst row; infinite if it holds NaN, or is empty and not zero
    worst: tuple[int, int, int]  # its batch item, head and row
    max_abs: float
    max_rel: float
    fault: str  # what is wrong with the worst row, should `error` be too large


def tolerance_for(problem: Problem, gold: Gold) -> float:
    """The type's base, plus what rounding does to large scores, long rows and 8-bit probabilities."""
    roundoff = float(np.finfo(problem.dtype.summed).eps) / 2
    growth = 4 * (gold.score_bound + math.sqrt(gold.lengths.max())) + math.sqrt(problem.d) * gold.top_score
    return BASE_TOLERANCE[problem.dtype.name] + roundoff * growth + gold.rounded_weight


def half_step(dtype: DType, out_scale: float) -> float:
    """The rounding of the output itself, which is forgiven."""
    return (out_scale if dtype is INT8 else float(ml_dtypes.finfo(dtype.stored).smallest_subnormal)) / 2


def row_errors(xp: Any, got: Any, want: Any, spreads: Any, dtype: DType, out_scale: float) -> tuple[Any, Any, Any]:
    """Each row's error, and the difference and size of each element. `got` and `want` are float64."""
    if dtype is INT8:
        want = want.clip(-INT8_MAX * out_scale, INT8_MAX * out_scale)
    with np.errstate(all="ignore"):
        difference = abs(got - want)
        excess = xp.sqrt(square_norms(xp, xp.maximum(difference - half_step(dtype, out_scale), 0)))
        errors = xp.where(excess == 0, 0, excess / (xp.sqrt(square_norms(xp, want)) + spreads))
    return xp.where(xp.isnan(errors), np.inf, errors), difference, abs(want)


def checked_part(out: Any, gold: Gold, device: Device) -> Any:
    """The rows of an output that this gold has, one after another, still in their stored type."""
    part = bits(out) if gold.rows is None else bits(out)[:, :, device.upload(gold.rows)]
    return device.xp.ascontiguousarray(part).reshape(-1, out.shape[3]).view(out.dtype)


def measure_error(out: Any, gold: Gold, dtype: DType, out_scale: float, device: Device) -> Accuracy:
    """Compare a kernel's whole output, an array of the device, with gold."""
    xp, stored = device.xp, checked_part(out, gold, device)
    wanted, spreads, lengths = gold.out.reshape(stored.shape), gold.spread.ravel(), gold.lengths.ravel()
    step = max(1, ROOM[device.backend] // 4 // stored.shape[1])

    def compare(first: int) -> tuple[float, int, float, float]:
        part = slice(first, first + step)
        got, want = widened(stored[part], out_scale), device.upload(wanted[part])
        errors, difference, size = row_errors(xp, got, want, device.upload(spreads[part]), dtype, out_scale)
        if not lengths[part].all():
            errors[device.upload(lengths[part] == 0) & (got != 0).any(axis=1)] = np.inf
        worst, largest = int(errors.argmax()), float(difference.max())
        size[size == 0] = np.inf
        with np.errstate(all="ignore"):
            return float(errors[worst]), first + worst, largest, float((difference / size).max())

    found = np.array(list(spread(compare, range(0, len(stored), step), xp is np and len(stored) > 4 * step)))
    error, place = found[found[:, 0].argmax(), :2]
    item, head, row = map(int, np.unravel_index(int(place), gold.spread.shape))
    row = row if gold.rows is None else int(gold.rows[row])
    fault = _fault(device.download(widened(stored[int(place)])), lengths[int(place)], error)
    where = f"row {row} of head {head}, batch item {item}"
    max_abs, max_rel = found[:, 2:].max(axis=0).tolist()
    return Accuracy(float(error), (item, head, row), max_abs, max_rel, f"{where} {fault}")


def _fault(got: NDArray[np.float64], length: int, error: float) -> str:
    if not np.isfinite(got).all():
        return "holds NaN or infinity, or was never written"
    return f"is off by {error:.2g}" if length else "has no keys, and is not zero"


def measure_loss(out: Any, unrounded: Gold, out_scale: float, device: Device) -> tuple[float, float]:
    """Cosine similarity and relative L1 distance from the output that unrounded inputs give."""
    got = device.download(widened(checked_part(out, unrounded, device), out_scale)).ravel()
    want = unrounded.out.ravel()
    if not want.any():
        return (0.0, math.inf) if got.any() else (1.0, 0.0)
    with np.errstate(all="ignore"):
        sizes = math.sqrt(np.square(got).sum() * np.square(want).sum())
        return float((got * want).sum() / sizes) if sizes else 0.0, float(abs(got - want).sum() / abs(want).sum())

"""How far an output is from gold."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device
from attnbench.measure.operations.operation import Expected
from attnbench.measure.operations.scores import ROOM, square_norms, widened
from attnbench.measure.parallel import parallel_map
from attnbench.problem.inputs import bits
from attnbench.problem.quantise import INT8_MAX


class Accuracy(NamedTuple):
    error: float  # of the worst row; infinite if it holds NaN, or must be zero and is not
    worst: tuple[int, ...]  # its index: batch item, head and row
    max_abs: float
    max_rel: float
    fault: str  # what is wrong with the worst row, should `error` be too large


def half_step(dtype: np.dtype[Any], out_scale: float) -> float:
    """The rounding of the output itself, which is forgiven."""
    return (out_scale if dtype == np.int8 else float(ml_dtypes.finfo(dtype).smallest_subnormal)) / 2


def row_errors(xp: Any, got: Any, want: Any, sizes: Any, dtype: np.dtype[Any], out_scale: float) -> tuple[Any, Any]:
    """Each row's error, and each element's difference. `got` and `want` are float64, and `dtype` is the stored type."""
    if dtype == np.int8:
        want = want.clip(-INT8_MAX * out_scale, INT8_MAX * out_scale)
    with np.errstate(all="ignore"):
        difference = abs(got - want)
        if want.shape[-1] == 1:  # the lse of an empty row is minus infinity
            difference[got == want] = 0
        excess = xp.sqrt(square_norms(xp, xp.maximum(difference - half_step(dtype, out_scale), 0)))
        errors = xp.where(excess == 0, 0, excess / sizes)
    if not sizes.all():
        errors[(sizes == 0) & ((got != 0) & (want == 0)).any(axis=-1)] = np.inf
    return xp.where(xp.isnan(errors), np.inf, errors), difference


def _checked_part(out: Any, expected: Expected, rows: NDArray[Any] | None, device: Device) -> Any:
    """The rows of an output that gold has, one after another, still in their stored type."""
    part = bits(out) if rows is None else bits(out)[:, :, device.upload(rows)]
    return device.xp.ascontiguousarray(part).reshape(-1, expected.values.shape[-1]).view(out.dtype)


def measure_error(
    out: Any, expected: Expected, rows: NDArray[Any] | None, out_scale: float, device: Device
) -> Accuracy:
    """Compare one of a kernel's outputs, a whole array of the device, with gold."""
    xp, stored = device.xp, _checked_part(out, expected, rows, device)
    out_scale = out_scale if out.dtype == np.int8 else 1.0
    wanted, sizes = expected.values.reshape(stored.shape), expected.sizes.ravel()
    step = max(1, ROOM[device.backend] // 4 // stored.shape[1])

    def compare(first: int) -> tuple[float, int, float, float]:
        part = slice(first, first + step)
        got, want = widened(stored[part], out_scale), device.upload(wanted[part])
        errors, difference = row_errors(xp, got, want, device.upload(sizes[part]), out.dtype, out_scale)
        worst, largest, magnitudes = int(errors.argmax()), float(difference.max()), abs(want)
        magnitudes[magnitudes == 0] = np.inf
        with np.errstate(all="ignore"):
            return float(errors[worst]), first + worst, largest, float((difference / magnitudes).max())

    found = np.array(list(parallel_map(compare, range(0, len(stored), step), xp is np and len(stored) > 4 * step)))
    error, place = found[found[:, 0].argmax(), :2]
    index = list(map(int, np.unravel_index(int(place), expected.sizes.shape)))
    if rows is not None:
        index[2] = int(rows[index[2]])
    where = "row {2} of head {1}, batch item {0}".format(*index) if len(index) == 3 else f"element {index}"
    if not np.isfinite(device.download(widened(stored[int(place)]))).all():
        fault = "holds NaN or infinity, or was never written"
    else:
        fault = f"is off by {error:.2g}" if sizes[int(place)] else "takes no part, and is not zero"
    max_abs, max_rel = found[:, 2:].max(axis=0).tolist()
    return Accuracy(float(error), tuple(index), max_abs, max_rel, f"{where} {fault}")


def measure_loss(
    out: Any, unrounded: Expected, rows: NDArray[Any] | None, out_scale: float, device: Device
) -> tuple[float, float]:
    """Cosine similarity and relative L1 distance from the output that unrounded inputs give."""
    got = device.download(widened(_checked_part(out, unrounded, rows, device), out_scale)).ravel()
    want = unrounded.values.ravel()
    if not want.any():
        return (0.0, math.inf) if got.any() else (1.0, 0.0)
    with np.errstate(all="ignore"):
        sizes = math.sqrt(np.square(got).sum() * np.square(want).sum())
        return float((got * want).sum() / sizes) if sizes else 0.0, float(abs(got - want).sum() / abs(want).sum())

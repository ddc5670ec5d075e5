"""Each compiled variant proves itself on the device before its first use. NVIDIA's compiler has made fast code that
was wrong, and no test without a GPU can see that."""

from dataclasses import fields, replace
from functools import cache
from typing import Any

import numpy as np

from attnbench.errors import TooLargeError
from attnbench.kernels.blas.dense import NUMPY_DENSE
from attnbench.kernels.cache_files import recall, remember
from attnbench.kernels.cuda.binaries import kept_file
from attnbench.kernels.cuda.launches import Launcher
from attnbench.kernels.cuda.variant import Flag, Variant
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import FP64, INT8
from attnbench.problem.problem import Bias, EdgeBias, Problem
from attnbench.problem.tensors import UNSCALED, Scales, Tensors
from attnbench.stages import record_stages, stage

_BATCH, _HEADS, _M, _N = 2, 2, 261, 275  # five tiles each way, the last of them ragged
_INT8_STEP = 1 / 32
# Of a row, against its own size and that of a typical row. Rounding stays several times lower; wrong code does not.
_TOLERANCES = {"fp64": 1e-10, "fp32": 1e-4, "fp16": 2e-2, "bf16": 1.2e-1, "int8": 2e-2}


class SelfCheckError(RuntimeError):
    """A variant that does not compile for this device, or is wrong on it."""


def require_proven(launcher: Launcher, variant: Variant) -> None:
    faults = launcher.gpu.faults
    if variant not in faults:
        with stage("compile"), record_stages():  # the check's own stages are not the caller's
            faults[variant] = find_fault(launcher, variant)
    if faults[variant]:
        raise SelfCheckError(f"{variant} fails its self-check on {launcher.gpu.specs.name}: {faults[variant]}")


def find_fault(launcher: Launcher, variant: Variant) -> str:
    """What is wrong with the variant, or nothing. The outcome is kept for these binaries, this device and driver."""
    gpu = launcher.gpu
    try:
        digests = [gpu.load(program).digest for program in launcher.programs(variant, gpu.specs)]
    except RuntimeError as error:
        return str(error)
    file = kept_file("check", digests, gpu.specs)
    if (outcome := recall(file)) is None:
        gpu.synchronise()  # an error left by earlier work must not be remembered as this variant's
        remember(file, outcome := _run(launcher, variant).encode())
    return f"{outcome.decode()}. To try it again, delete {file}" if outcome else ""


def _run(launcher: Launcher, variant: Variant) -> str:
    gpu, problem = launcher.gpu, _small_problem(variant)
    given, exact = _inputs_and_answers(problem)
    on_device = replace(given, **{name: gpu.upload(array) for name, array in _arrays(given).items()})
    try:
        launcher.for_self_check(problem).bind(variant, on_device).call()
        found = {name: gpu.download(getattr(on_device, name)) for name in _output_names(problem)}
    except (TooLargeError, MemoryError):
        raise
    except RuntimeError as crash:  # CuPy's errors from the driver
        return f"it crashed ({crash})"
    for name, array in found.items():
        if not (error := _error(array, getattr(exact, name))) <= _TOLERANCES[variant.dtype.name]:
            return f"its {name} is off by {error:.2g}"
    return ""


def _error(found: Any, exact: Any) -> float:
    """Of the worst row. Rows without keys have an infinite lse, which must be matched exactly."""
    with np.errstate(invalid="ignore"):
        if found.dtype == INT8.stored:  # its own rounding is forgiven
            differences = np.maximum(abs(found * _INT8_STEP - exact) - _INT8_STEP / 2, 0)
        else:
            differences = np.where(found == exact, 0, found.astype(np.float64) - exact)
    errors = np.linalg.norm(differences, axis=-1)
    sizes = np.linalg.norm(np.nan_to_num(exact, neginf=0), axis=-1)
    return float((errors / (sizes + np.sqrt(np.mean(sizes**2)) + 1e-300)).max())


@cache
def _small_mask() -> Mask:
    """Causal, with holes in the first keys, an empty row and a key that no row uses."""
    keep = np.tri(_M, _N, _N - _M, bool)
    keep[:, :40] &= np.random.default_rng(0).random((_M, 40)) < 0.7
    keep[5] = keep[:, 7] = False
    return Mask.from_dense(keep)


def _small_problem(variant: Variant) -> Problem:
    flags, dtype, mask = variant.flags, variant.dtype, _small_mask()
    padding = np.zeros((_BATCH, _N), bool)
    padding[1, 100:110] = True
    bias_shape = 1, _HEADS, 1 if Flag.KEY_BIAS_GRADIENT in flags else _M, _N
    bias = Bias(bias_shape, dtype.summed if Flag.BIAS_IS_SUM in flags else dtype.stored)
    gradients = {
        "bias": Flag.BIAS_GRADIENT in flags or Flag.KEY_BIAS_GRADIENT in flags,
        "edge_bias": Flag.EDGE_BIAS_GRADIENT in flags,
        "sinks": Flag.SINKS | Flag.BACKWARD in flags,
    }
    return Problem(
        masks=(mask,),
        batch=_BATCH,
        heads=_HEADS,
        kv_heads=1 if Flag.GROUPED in flags else _HEADS,
        d=variant.d,
        dv=variant.dv,
        dtype=dtype,
        scale=2 * variant.sign * variant.d**-0.5,
        threads=1,
        key_padding=padding,
        bias=bias if Flag.BIAS in flags else None,
        edge_bias=EdgeBias(_HEADS, mask.csr()[0]) if Flag.EDGE_BIAS in flags else None,
        alibi=Flag.ALIBI in flags,
        softcap=3 if Flag.SOFTCAP in flags else None,
        sinks=Flag.SINKS in flags,
        lse=Flag.LSE in flags,
        backward=Flag.BACKWARD in flags,
        term_gradients=tuple(name for name, wanted in gradients.items() if wanted),
    )


def _output_names(problem: Problem) -> list[str]:
    if problem.backward:
        return [f"grad_{name}" for name in ("q", "k", "v", *problem.term_gradients)]
    return ["out", "lse"] if problem.lse else ["out"]


def _arrays(tensors: Tensors) -> dict[str, Any]:
    values = {field.name: getattr(tensors, field.name) for field in fields(tensors)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _inputs_and_answers(problem: Problem) -> tuple[Tensors, Tensors]:
    """Seeded tensors whose outputs hold rubbish, and the same in float64 with the right outputs."""
    rng, stored, summed = np.random.default_rng(0), problem.dtype.stored, problem.dtype.summed

    def normal(shape: tuple[int, ...], dtype: Any) -> Any:
        values = rng.normal(size=shape)
        return (np.rint(values / _INT8_STEP).clip(-127, 127) if dtype == INT8.stored else values).astype(dtype)

    queries, keys = (_BATCH, _HEADS, _M), (_BATCH, problem.kv_heads, _N)
    shapes = (*queries, problem.d), (*keys, problem.d), (*keys, problem.dv), (*queries, problem.dv)
    q, k, v, out = (normal(shape, stored) for shape in shapes)
    given = Tensors(q, k, v, out, Scales(*[_INT8_STEP] * 4) if problem.dtype is INT8 else UNSCALED)
    given.lse = normal(queries, summed)
    if problem.bias:
        given.bias = normal(*problem.bias)
    if problem.edge_bias:
        given.edge_bias = normal(problem.edge_bias.shape, summed)
    if problem.alibi:
        given.slopes = rng.uniform(0.01, 0.03, _HEADS).astype(summed)
    if problem.sinks:
        given.sinks = normal((_HEADS,), summed) + 4
    if problem.backward:
        given.grad = normal(out.shape, stored)
        for name in _output_names(problem):
            like = getattr(given, name.removeprefix("grad_"))
            setattr(given, name, normal(like.shape, stored if name in ("grad_q", "grad_k", "grad_v") else summed))

    widened = {
        name: x * _INT8_STEP if x.dtype == INT8.stored else x.astype(float) for name, x in _arrays(given).items()
    }
    exact = Tensors(**widened)
    bias = problem.bias and problem.bias._replace(dtype=FP64.stored)
    in_float64 = replace(problem, dtype=FP64, bias=bias)
    NUMPY_DENSE.prepare(replace(in_float64, lse=True, backward=False, term_gradients=()), exact).call()
    if problem.backward:
        given.out, given.lse = exact.out.astype(stored), exact.lse.astype(summed)
        exact.out = given.out.astype(float)
        NUMPY_DENSE.prepare(in_float64, exact).call()
    return given, exact

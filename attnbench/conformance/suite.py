"""Running one case of the suite on one kernel."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from attnbench.conformance.cases import CASES, Case
from attnbench.conformance.counting import miscount
from attnbench.cores import usable_cores
from attnbench.devices.device import Device
from attnbench.devices.lookup import get_device, why_unavailable
from attnbench.errors import InputError, TooLargeError, UnsupportedError
from attnbench.kernels.protocol import Backend, Kernel, why_unsupported
from attnbench.kernels.registry import KernelSpec, find_kernel
from attnbench.kernels.tuning import require_tunable
from attnbench.measure.exam import Exam
from attnbench.measure.gold import widened
from attnbench.measure.progress import announce
from attnbench.measure.reference import build_reference
from attnbench.problem.dtypes import DTYPES, INT8
from attnbench.problem.inputs import Inputs, draw_inputs, round_inputs
from attnbench.problem.options import suggestion
from attnbench.problem.problem import Problem
from attnbench.problem.quantise import INT8_MAX
from attnbench.problem.usage import used_keys


class Outcome(NamedTuple):
    status: Literal["passed", "failed", "unsupported"]
    reason: str = ""  # a failure's names the worst row
    error: float | None = None
    tolerance: float | None = None


def check_case(
    kernel: KernelSpec,
    case: str,
    dtype: str = "fp32",
    backend: Backend | None = None,
    threads: int | None = None,
    seed: int = 0,
    kernel_args: Mapping[str, Any] | None = None,
    device: Device | None = None,
) -> Outcome:
    """Run the case in this process; what the kernel raises is passed on.

    A name that both backends have means the CPU's kernel unless `backend` says otherwise.
    """
    for name, known in ((case, CASES), (dtype, DTYPES)):
        if name not in known:
            raise InputError(f"there is no {name!r}; {suggestion(name, known)}")
    announce("loading", limited=True)
    found, tuning = _find(kernel, device.backend if device else backend), kernel_args or {}
    problem = _problem(CASES[case], dtype, threads or usable_cores(), seed)
    if (
        reason := found.unavailable()
        or (not device and why_unavailable(found.backend))
        or why_unsupported(found, problem)
    ):
        return Outcome("unsupported", reason)
    require_tunable(found, tuning)
    announce("computing gold")
    device = device or get_device(found.backend)
    unrounded, inputs = _inputs(CASES[case], problem, seed)
    try:
        exam = Exam(problem, inputs, build_reference(problem, unrounded, inputs, device), device)
        fault = _count_keys(exam, found, tuning) if CASES[case].counts_keys else None
        findings = exam.examine(found, tuning)
    except (UnsupportedError, TooLargeError) as error:
        return Outcome("unsupported", str(error))
    fault, worst = fault or findings.fault, findings.accuracy.error if findings.accuracy else None
    return Outcome("failed" if fault else "passed", fault or "", worst, findings.tolerance)


def _find(spec: KernelSpec, backend: Backend | None) -> Kernel:
    if kernel := find_kernel(spec, backend or "cpu") or (backend is None and find_kernel(spec, "gpu")):
        return kernel
    raise InputError(f"{spec} is not a {backend} kernel")


def _problem(case: Case, dtype: str, threads: int, seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    sizes = case.batch, case.heads, case.kv_heads or case.heads, case.d, case.dv or case.d
    scale = case.scale or case.d**-0.5
    return Problem(case.masks(rng), *sizes, DTYPES[dtype], scale, threads, case.key_padding(rng), case.layout)


def _inputs(case: Case, problem: Problem, seed: int) -> tuple[Inputs, Inputs]:
    """Before and after rounding."""
    unrounded = draw_inputs(problem, seed=seed)
    case.values(unrounded.q, unrounded.k, unrounded.v, problem.scale)
    inputs = round_inputs(unrounded, problem.dtype)
    if case.spoil_idle_keys:
        idle = ~np.broadcast_to(used_keys(problem), inputs.k.shape[:3])
        inputs.k[idle] = inputs.v[idle] = INT8_MAX if problem.dtype is INT8 else np.nan
    return unrounded, inputs


def _count_keys(exam: Exam, kernel: Kernel, tuning: Mapping[str, Any]) -> str | None:
    announce("running", limited=True)
    out, wanted = kernel.prepare(exam.problem, exam.tensors, **tuning).call(), exam.tensors.out
    exam.device.synchronise()
    announce("checking")
    if not isinstance(out, type(wanted)) or (out.shape, out.dtype) != (wanted.shape, wanted.dtype):
        return None  # the exam says what is wrong with it
    return miscount(exam.problem, exam.device.download(widened(out, exam.tensors.scales.out)))

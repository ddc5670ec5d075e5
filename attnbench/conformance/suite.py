"""Running one case of the suite on one kernel."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from attnbench.conformance.cases import ALL_CASES
from attnbench.conformance.counting import miscount
from attnbench.conformance.scenario import Scenario
from attnbench.cores import usable_cores
from attnbench.devices.device import Device, Outputs
from attnbench.devices.lookup import get_device, why_unavailable
from attnbench.errors import InputError, TooLargeError, UnsupportedError
from attnbench.kernels.protocol import Backend, Kernel, why_unsupported
from attnbench.kernels.registry import KernelSpec, find_kernel
from attnbench.kernels.tuning import require_tunable
from attnbench.measure.harness import Harness
from attnbench.measure.operations import Operation, operation_of
from attnbench.measure.operations.scores import widened
from attnbench.measure.progress import announce
from attnbench.measure.reference import build_reference, compute_golds
from attnbench.problem.dtypes import DTYPES, INT8
from attnbench.problem.inputs import Arrays, Inputs, draw_inputs, round_inputs
from attnbench.problem.options import suggestion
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
    mode: str = "forward",
) -> Outcome:
    """Run the case in this process; what the kernel raises is passed on.

    A name that both backends have means the CPU's kernel unless `backend` says otherwise.
    """
    for name, known in ((case, ALL_CASES), (dtype, DTYPES), (mode, ("forward", "backward"))):
        if name not in known:
            raise InputError(f"there is no {name!r}; {suggestion(name, known)}")
    announce("loading", limited=True)
    found, tuning = _find(kernel, device.backend if device else backend), kernel_args or {}
    if (dtype, mode) == ("int8", "backward"):
        return Outcome("unsupported", "int8 has no backward pass")
    scenario = ALL_CASES[case]
    problem = scenario.problem(DTYPES[dtype], mode == "backward", threads or usable_cores(), seed)
    if (
        reason := found.unavailable()
        or (not device and why_unavailable(found.backend))
        or why_unsupported(found, problem)
    ):
        return Outcome("unsupported", reason)
    require_tunable(found, tuning)
    announce("computing gold")
    device, operation = device or get_device(found.backend), operation_of(problem)
    unrounded, inputs = _inputs(scenario, operation, seed)

    def count_keys(outputs: Outputs) -> str | None:
        if not scenario.counts_keys or problem.backward:
            return None
        return miscount(problem, device.download(widened(outputs["out"], reference.given.inputs.scales.out)))

    try:
        reference = build_reference(operation, inputs, compute_golds(operation, unrounded, inputs, device))
        findings = Harness(operation, reference, device).examine(found, tuning, inspect=count_keys)
    except (UnsupportedError, TooLargeError) as error:
        return Outcome("unsupported", str(error))
    worst = findings.accuracy.error if findings.accuracy else None
    return Outcome("failed" if findings.fault else "passed", findings.fault or "", worst, findings.tolerance)


def _find(spec: KernelSpec, backend: Backend | None) -> Kernel:
    if kernel := find_kernel(spec, backend or "cpu") or (backend is None and find_kernel(spec, "gpu")):
        return kernel
    raise InputError(f"{spec} is not a {backend} kernel")


def _inputs(scenario: Scenario, operation: Operation, seed: int) -> tuple[Arrays, Inputs]:
    """Before and after rounding."""
    problem = operation.problem
    unrounded = draw_inputs(problem, operation.inputs, seed=seed)
    scenario.values(unrounded, problem.scale)
    inputs = round_inputs(unrounded, operation.inputs)
    if scenario.spoil_idle_keys:
        idle = ~used_keys(problem)
        inputs.arrays["k"][idle] = inputs.arrays["v"][idle] = INT8_MAX if problem.dtype is INT8 else np.nan
    return unrounded, inputs

"""What the executor answers. The runner reads these without loading NumPy or any kernel."""

import sys
import traceback
from pathlib import Path
from typing import NamedTuple

from attnbench.errors import InputError, TooLargeError
from attnbench.measure.progress import last_step
from attnbench.results.record import (
    CheckFields,
    CostFields,
    DeviceFields,
    Failure,
    KernelFields,
    MachineFields,
    MaskFields,
    Outcome,
    ProblemFields,
)


class CaseDescription(NamedTuple):
    machine: MachineFields
    mask: MaskFields
    problem: ProblemFields


class KernelDescription(NamedTuple):
    """One kernel on one backend, for one case."""

    case: CaseDescription
    kernel: KernelFields
    device: DeviceFields
    refusal: Outcome | None  # why it cannot run
    tunables: tuple[str, ...]
    is_named: bool


class Measured(NamedTuple):
    check: CheckFields
    cost: CostFields
    samples_ms: list[float]  # none for a wrong kernel
    disturbed: bool
    dense_flops: int


class Trial(NamedTuple):
    """One kernel's turn. It describes itself, since a file may have changed after the case was first described."""

    description: KernelDescription
    outcome: Outcome
    measured: Measured | None = None


class WorkerError(Exception):
    """The executor died, hung, or met an error that is not the user's input."""

    def __init__(self, status: Failure, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason

    def __str__(self) -> str:
        return self.reason


class KernelEditedError(InputError):
    """The kernel's files have changed since this process loaded it, and it may still hold the old code."""


def as_failure(error: Exception) -> Exception:
    """Bad input as it is; all else as a crash, with the last line on its way that is neither a library's nor ours."""
    if isinstance(error, MemoryError):
        return TooLargeError(f"memory ran out while {last_step().text}")
    is_kernels_own = last_step().limited and last_step().text != "loading"
    if isinstance(error, InputError | WorkerError) or (isinstance(error, OSError) and not is_kernels_own):
        return error
    ours = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith((ours, sys.prefix, sys.base_prefix, "<"))] or frames
    reason = f"{type(error).__name__}: {error} ({Path(own[-1].filename).name}, line {own[-1].lineno})"
    if not last_step().limited:
        reason = f"attnbench itself, not the kernel, failed while {last_step().text}: {reason}"
    return WorkerError("crashed", reason)

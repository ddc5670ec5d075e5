"""A result: one flat JSON object for one kernel on one case. docs/results.md says what each field means.

It is the case's options joined with the parts below, each of which one step of a run fills in.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict, get_args

from attnbench.errors import EmptyMaskError, TooLargeError, UnsupportedError
from attnbench.problem.case import OPTIONS, PROBLEM_OPTIONS, Case, Tuning

SCHEMA = 1
Result = dict[str, Any]
Failure = Literal["wrong", "crashed", "timeout"]
Cause = Literal["unavailable", "unsupported", "impractical", "memory", "empty", "input"]
FAILURES = get_args(Failure)
STATUSES = ("ok", "skipped", *FAILURES)


class Outcome(TypedDict):
    status: Literal["ok", "skipped"] | Failure
    reason: str | None
    cause: Cause | None


class MaskFields(TypedDict):
    m: int
    n: int
    nnz: int
    sparsity: float | None
    mask_hash: str
    mask_source: str | None
    read_s: float | None
    build_s: float | None
    thumbnail: str


class ProblemFields(TypedDict):
    batch: int
    heads: int
    kv_heads: int
    d: int
    dv: int
    scale: float
    causal: bool
    bias: str | None
    inputs_hash: str
    pairs: int
    flops: int
    bytes: int


class KernelFields(TypedDict):
    kernel: str
    backend: str
    kernel_arg: str | None
    kernel_hash: str
    libraries: str | None
    threads_used: int


class DeviceFields(TypedDict, total=False):
    device: str
    driver: str | None
    cuda: str | None
    cache: str
    target: str
    blas: str | None
    note: str | None


class CheckFields(TypedDict, total=False):
    error: float | None
    tolerance: float | None
    max_abs_error: float | None
    max_rel_error: float | None
    checked_rows: int
    probed: bool
    cosine: float | None
    relative_l1: float | None
    q_scale: float
    k_scale: float
    v_scale: float
    out_scale: float


class CostFields(TypedDict):
    detail: str | None
    peak_bytes: int | None
    stages_ms: dict[str, float | None] | None
    gold_s: float | None
    plan_s: float | None
    compile_s: float | None
    prepare_s: float | None
    first_call_s: float | None


class SpeedFields(TypedDict):
    median_ms: float | None
    min_ms: float | None
    gflops: float | None
    dense_gflops: float | None
    gbps: float | None
    spread: float | None
    noisy: bool
    disturbed: bool
    samples_ms: list[float | None]
    repeat_medians_ms: list[float | None]


class MachineFields(TypedDict):
    machine: str
    host: str
    cpu: str
    cores: int
    os: str
    python: str
    attnbench: str | None
    numpy: str | None
    numba: str | None
    cupy: str | None
    torch: str | None


_LEADING = "schema mask m n nnz d batch heads dtype backend kernel status reason error tolerance median_ms gflops gbps"
_PARTS = Outcome, ProblemFields, KernelFields, SpeedFields, CheckFields, CostFields, DeviceFields, MachineFields
_OF_PARTS = [name for part in (*_PARTS, MaskFields) for name in part.__annotations__]
FIELDS = tuple(dict.fromkeys([*_LEADING.split(), *OPTIONS, "key", "time", "speedup", *_OF_PARTS]))
# Results that agree in these measure the same thing. Files count by their contents, and kernels by name.
IDENTITY = (
    *(name for name in PROBLEM_OPTIONS if name not in ("mask", "head_mask", "inputs")),
    *("mask_hash", "inputs_hash", "backend", "kernel", "kernel_arg", "threads", "cache"),
)
_WHAT_RAN = ("kernel_hash", "attnbench", "cause", "device", "target", "blas", "threads_used")


def _as_recorded(options: Mapping[str, Any]) -> Result:
    return {name: (list(value) or None) if OPTIONS[name].is_list else value for name, value in options.items()}


_DEFAULTS = dict.fromkeys(FIELDS) | _as_recorded({name: option.default for name, option in OPTIONS.items()})


def completed(stored: Mapping[str, Any]) -> Result:
    """A result from a file. An option that its release did not have is at its default, and any other field null."""
    return _DEFAULTS | dict(stored)


def new_result(case: Case, *parts: Mapping[str, Any]) -> Result:
    """The case's options, these parts, and null for all else."""
    result = completed(_as_recorded({name: getattr(case, name) for name in OPTIONS}))
    result |= {"schema": SCHEMA, "mask": case.mask_label, "threads": case.thread_count}
    result |= {"kernel": None, "kernel_arg": None}
    for part in parts:
        result |= part
    return result | {"key": resume_key(result)}


def skipped(cause: Cause, reason: str) -> Outcome:
    return Outcome(status="skipped", cause=cause, reason=reason)


def skipped_for(error: Exception) -> Outcome:
    causes: dict[type, Cause] = {EmptyMaskError: "empty", TooLargeError: "memory", UnsupportedError: "unsupported"}
    return skipped(causes.get(type(error), "input"), str(error))


def failed(status: Failure, reason: str) -> Outcome:
    return Outcome(status=status, cause=None, reason=reason)


def tuning_text(tuning: Tuning) -> str | None:
    return ",".join(f"{key}={value}" for key, value in tuning) or None


def rounded(value: float | None, digits: int = 6) -> float | None:
    """A measured value as the record keeps it. JSON has no NaN or infinity."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def digest_of(values: Iterable[Any]) -> str:
    return hashlib.sha256(json.dumps(list(values)).encode()).hexdigest()[:16]


def resume_key(result: Mapping[str, Any]) -> str:
    """Equal for results of which, on one machine, either can stand for the other."""
    names = [name for name in (*OPTIONS, *IDENTITY) if name not in ("baseline", "timeout")]
    return digest_of(result[name] for name in (*names, *_WHAT_RAN))


def exit_status(results: Iterable[Mapping[str, Any]]) -> int:
    """1 if a kernel failed; 2 for bad input, or if nothing could run; else 0."""
    seen = {(result["status"], result["cause"]) for result in results}
    if any(status in FAILURES for status, _ in seen):
        return 1
    return 0 if ("ok", None) in seen and ("skipped", "input") not in seen else 2

"""A result: one flat JSON object for one kernel on one case. docs/results.md says what each field means."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from attnbench.problem.case import OPTIONS, PROBLEM_OPTIONS, Case, Tuning

SCHEMA = 1
Result = dict[str, Any]
FAILURES = ("wrong", "crashed", "timeout")
STATUSES = ("ok", "skipped", *FAILURES)

_GROUPS = (
    "schema mask m n nnz d batch heads dtype backend kernel status reason error tolerance median_ms gflops gbps",
    " ".join(OPTIONS),
    "cause detail note key mask_hash mask_source inputs_hash kernel_hash sparsity pairs flops bytes",
    "dense_gflops speedup min_ms spread noisy samples_ms repeat_medians_ms",
    "max_abs_error max_rel_error checked_rows probed cosine relative_l1 q_scale k_scale v_scale out_scale",
    "read_s build_s gold_s plan_s compile_s prepare_s first_call_s",
    "time machine host cpu cores os device driver cuda attnbench python numpy numba cupy torch thumbnail",
)
FIELDS = tuple(dict.fromkeys(" ".join(_GROUPS).split()))
# Results that agree in these measure the same thing. Files count by their contents, and kernels by name.
IDENTITY = (
    *(name for name in PROBLEM_OPTIONS if name not in ("mask", "head_mask", "inputs")),
    *("mask_hash", "inputs_hash", "backend", "kernel", "kernel_arg", "threads", "cache"),
)


def new_result(case: Case) -> Result:
    """A result that holds the case's options, and null for all else."""
    options = {name: getattr(case, name) for name in OPTIONS}
    lists = {name: list(options[name]) or None for name in ("head_mask", "lengths")}
    chosen = {"mask": case.mask_label, "threads": case.thread_count, "kernel": None, "kernel_arg": None}
    return dict.fromkeys(FIELDS) | options | lists | chosen | {"schema": SCHEMA}


def skipped(cause: str, reason: str) -> Result:
    """`cause` is unavailable, unsupported, impractical, memory, empty or input."""
    return {"status": "skipped", "cause": cause, "reason": reason}


def tuning_text(tuning: Tuning) -> str | None:
    return ",".join(f"{key}={value}" for key, value in tuning) or None


def figure(value: float | None, digits: int = 6) -> float | None:
    """A measured value as the record keeps it. JSON has no NaN or infinity."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def digest_of(values: Iterable[Any]) -> str:
    return hashlib.sha256(json.dumps(list(values)).encode()).hexdigest()[:16]


def resume_key(result: Mapping[str, Any]) -> str:
    """Equal for results of which, on one machine, either can stand for the other."""
    names = [name for name in (*OPTIONS, *IDENTITY) if name not in ("baseline", "timeout")]
    return digest_of(result[name] for name in (*names, "kernel_hash", "attnbench", "cause", "device"))


def exit_status(results: Iterable[Mapping[str, Any]]) -> int:
    """1 if a kernel failed; 2 for bad input, or if nothing could run; else 0."""
    seen = {(result["status"], result["cause"]) for result in results}
    if any(status in FAILURES for status, _ in seen):
        return 1
    return 0 if ("ok", None) in seen and ("skipped", "input") not in seen else 2

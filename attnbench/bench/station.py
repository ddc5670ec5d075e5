"""The steps of a case that touch masks, tensors or kernels. From the CLI they run in the worker."""

from datetime import UTC, datetime
from functools import cache
from typing import Any

from attnbench.bench import lineup
from attnbench.bench.shelf import Shelf
from attnbench.bench.workload import Workload
from attnbench.devices.device import Device
from attnbench.devices.lookup import get_device, why_unavailable
from attnbench.errors import InputError, TooLargeError, UnsupportedError
from attnbench.kernels.protocol import Kernel
from attnbench.measure.exam import Exam, Findings
from attnbench.measure.machine import describe_machine
from attnbench.measure.progress import announce
from attnbench.measure.timer import Schedule, wait_until_idle
from attnbench.problem.case import Case
from attnbench.problem.dtypes import INT8
from attnbench.problem.problem import Problem
from attnbench.results.record import Result, figure, new_result, skipped, tuning_text

_ROWS_A_PROCESSOR = 64


class Station:
    def __init__(self, mask_file: int | None = None, gold_file: int | None = None) -> None:
        self._masks, self._golds, self._workloads = Shelf(mask_file), Shelf(gold_file), Shelf()
        self._last_kernel: tuple[str, str] | None = None

    def _workload(self, case: Case) -> Workload:
        key = case.gold_key, case.layout, case.threads, case.tolerance
        return self._workloads.get(key, lambda: Workload(case, self._masks, self._golds))

    def forget(self) -> None:
        for shelf in (self._workloads, self._golds, self._masks):
            shelf.forget()

    def blank(self, case: Case) -> Result:
        return new_result(case) | describe_machine() | {"time": datetime.now(UTC).isoformat(timespec="seconds")}

    def open(self, case: Case) -> tuple[Result, list[str]]:
        """What all the case's results share, and its kernels' names."""
        specs = lineup.specs_of(case)
        return self.blank(case) | self._workload(case).fields, specs

    def vet(self, case: Case) -> None:
        """Raise InputError for a backend or a kernel that cannot be had, without reading the mask."""
        for spec in lineup.specs_of(case):
            lineup.kernels_of(case, spec)

    def enlist(self, case: Case, spec: str) -> list[tuple[Result, tuple[str, ...], bool]]:
        """For each backend: the kernel's fields, with a status only if it cannot run; its tunables; whether named."""
        problem, entries = self._workload(case).problem, []
        for kernel in lineup.kernels_of(case, spec):
            refusal = lineup.refusal(case, spec, kernel, problem)
            fields: Result = {"kernel": spec, "backend": kernel.backend, "kernel_hash": kernel.source_digest()}
            fields["kernel_arg"] = tuning_text(tuple(_tuning(case, kernel).items()))
            if why_unavailable(kernel.backend) is None:
                device = get_device(kernel.backend)
                fields |= device.describe() | {"cache": case.cache or device.default_cache}
            fields |= skipped(*refusal) if refusal else {}
            entries.append((fields, tuple(kernel.tunables), lineup.is_named(case, spec)))
        return entries

    def settle(self, entry: Result) -> bool:
        """Wait until another kernel's threads are idle. False if they never are."""
        kernel, last = (entry["kernel"], entry["backend"]), self._last_kernel
        self._last_kernel = kernel
        return last in (None, kernel) or wait_until_idle()

    def _ready(self, case: Case, entry: Result) -> tuple[Workload, Kernel, Device]:
        workload = self._workload(case)
        kernel = next(k for k in lineup.kernels_of(case, entry["kernel"]) if k.backend == entry["backend"])
        kernel.unsupported(workload.problem)  # a library loads here, and this may be a new process
        return workload, kernel, get_device(kernel.backend)

    def measure(self, case: Case, entry: Result) -> Result:
        """The fields that checking and timing add to an entry."""
        try:
            workload, kernel, device = self._ready(case, entry)
            exam, schedule = workload.exam(device), Schedule(case.warmup, case.iters, case.budget)
            found = exam.examine(kernel, _tuning(case, kernel), schedule, entry["cache"])
        except (TooLargeError, MemoryError) as error:
            return skipped("memory", str(error) or "it ran out of memory")
        except UnsupportedError as error:
            return skipped("unsupported", str(error))
        except InputError as error:
            return skipped("input", str(error))
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # PyTorch's
                raise
            return skipped("memory", ". ".join(str(error).split(". ")[:2]))
        note = _too_small(workload.problem, device)
        return _fields(found, exam) | {"gold_s": figure(workload.gold_seconds, 4), "note": note}

    def profile(self, case: Case, entry: Result) -> str:
        workload, kernel, device = self._ready(case, entry)
        prepared = kernel.prepare(workload.problem, workload.tensors(device), **_tuning(case, kernel))
        announce("running")
        for _ in range(case.iters or 1):
            prepared.call()
        device.synchronise()
        return prepared.detail


def _tuning(case: Case, kernel: Kernel) -> dict[str, Any]:
    return {key: value for key, value in case.kernel_arg if key in kernel.tunables}


def _fields(found: Findings, exam: Exam) -> Result:
    fields: Result = {
        "status": "wrong" if found.fault else "ok",
        "reason": found.fault,
        "detail": found.detail or None,
        "tolerance": figure(found.tolerance),
        "checked_rows": exam.reference.given.gold.out.shape[2],
        "probed": exam.reference.probe is not None,
        "samples_ms": [figure(sample) for sample in found.samples] or None,
    }
    fields |= {f"{name}_s": figure(found.seconds[name], 4) for name in ("plan", "compile", "prepare", "first_call")}
    if accuracy := found.accuracy:
        errors = {"error": accuracy.error, "max_abs_error": accuracy.max_abs, "max_rel_error": accuracy.max_rel}
        fields |= {name: figure(value) for name, value in errors.items()}
    if found.loss and not found.fault:
        fields |= {"cosine": figure(found.loss[0], 10), "relative_l1": figure(found.loss[1])}
    if exam.problem.dtype is INT8:
        fields |= {f"{name}_scale": scale for name, scale in exam.tensors.scales._asdict().items()}
    return fields


def _too_small(problem: Problem, device: Device) -> str | None:
    pieces = problem.batch * problem.heads * -(-problem.m // _ROWS_A_PROCESSOR)
    if pieces >= device.processors:
        return None
    return (
        f"This problem is too small to fill the GPU: {pieces} groups of {_ROWS_A_PROCESSOR} rows for "
        f"{device.processors} multiprocessors. Raise --batch or --heads to see its rates."
    )


@cache
def _station(files: tuple[int, int]) -> Station:
    return Station(*files)


def in_worker(files: tuple[int, int], method: str, *arguments: Any) -> Any:
    return getattr(_station(files), method)(*arguments)

"""The steps of a run that touch masks, tensors or kernels. From the command line they run in a worker process."""

from collections.abc import Mapping
from typing import Any

from attnbench.bench import selection
from attnbench.bench.last_value import LastValue
from attnbench.bench.messages import CaseDescription, KernelDescription, KernelEditedError, Measured, Trial
from attnbench.bench.workload import Workload
from attnbench.conformance import suite
from attnbench.devices.device import Device
from attnbench.devices.lookup import get_device, why_unavailable
from attnbench.disturbance import wait_until_idle
from attnbench.errors import InputError
from attnbench.kernels.digest import library_versions
from attnbench.kernels.out_of_memory import as_too_large
from attnbench.kernels.protocol import Backend, Kernel
from attnbench.kernels.registry import is_built_in
from attnbench.measure.harness import Findings, Harness
from attnbench.measure.machine import describe_cpu_code, describe_machine
from attnbench.measure.progress import announce
from attnbench.measure.threads import limited_to
from attnbench.measure.timer import Schedule
from attnbench.problem.case import Case
from attnbench.problem.dtypes import INT8
from attnbench.problem.problem import Problem
from attnbench.results.record import (
    CheckFields,
    CostFields,
    DeviceFields,
    KernelFields,
    MachineFields,
    Outcome,
    failed,
    rounded,
    skipped_for,
    tuning_text,
)

_ROWS_A_PROCESSOR = 64


class Executor:
    def __init__(self, mask_file: int | None = None, gold_file: int | None = None) -> None:
        """The last mask and gold pass between processes through these open files."""
        self._masks, self._golds, self._workloads = LastValue(mask_file), LastValue(gold_file), LastValue()
        self._digests: dict[tuple[str, str], str] = {}  # of each kernel as this process first met it
        self._last_kernel: tuple[str, str] | None = None

    def describe_machine(self) -> MachineFields:
        return describe_machine()

    def describe_case(self, case: Case) -> CaseDescription:
        """Raises InputError for a case that is bad or too large."""
        workload = self._workload(case)
        return CaseDescription(describe_machine(), workload.mask_fields, workload.problem_fields)

    def list_kernels(self, case: Case) -> dict[str, bool]:
        """The names of the case's kernels, and whether each is built in."""
        return {spec: is_built_in(spec) for spec in selection.specs_of(case)}

    def load_kernel(self, case: Case, spec: str) -> None:
        """Raises InputError for one that cannot be had."""
        with limited_to(case.thread_count):
            selection.kernels_of(case, spec)

    def describe_kernel(self, case: Case, spec: str) -> list[KernelDescription]:
        """One for each backend that it has."""
        with limited_to(case.thread_count):
            self._workload(case)
            return [self._describe(case, spec, kernel) for kernel in selection.kernels_of(case, spec)]

    def wait_until_idle(self, spec: str = "", backend: str = "") -> bool:
        """Wait for the threads of the last kernel, unless it is this one. False if they never stop."""
        last, self._last_kernel = self._last_kernel, (spec, backend) if spec else None
        return last in (None, self._last_kernel) or wait_until_idle()

    def measure(self, case: Case, spec: str, backend: Backend, patience: float) -> Trial:
        with limited_to(case.thread_count):
            workload, kernel = self._workload(case), self._kernel(case, spec, backend)
            description = self._describe(case, spec, kernel)
            if description.refusal:
                return Trial(description, description.refusal)
            schedule = Schedule(case.warmup, case.iters, case.budget, patience)
            try:
                harness = workload.harness(get_device(backend))
                found = harness.examine(kernel, _tuning(case, kernel), schedule, description.device["cache"])
            except Exception as error:
                if not isinstance(refused := as_too_large(error) or error, InputError):
                    raise
                return Trial(description, skipped_for(refused))
        if found.timing and found.timing.too_many_threads:
            _add_note(
                description.device, f"{spec} used more threads than it was given, so it was held to as many cores."
            )
        outcome = failed("wrong", found.fault) if found.fault else Outcome(status="ok", reason=None, cause=None)
        return Trial(description, outcome, _measured(found, harness, workload))

    def profile(self, case: Case, spec: str, backend: Backend) -> str:
        """Call the kernel with no harness around it, and return its detail."""
        workload, kernel, device = self._workload(case), self._kernel(case, spec, backend), get_device(backend)
        tensors = workload.tensors(device)
        announce("running", limited=True)
        prepared = kernel.prepare(workload.problem, tensors, **_tuning(case, kernel))
        for _ in range(case.iters or 1):
            prepared.call()
        device.synchronise()
        return prepared.detail

    def check(self, case: Case, spec: str, name: str) -> suite.Outcome:
        """One case of the conformance suite, with this case's type, mode, seed, threads and tuning."""
        tuning = dict(case.kernel_arg)
        return suite.check_case(
            spec, name, case.dtype, case.backend, case.thread_count, case.seed, tuning, mode=case.mode
        )

    def release_memory(self) -> None:
        for cache in (self._workloads, self._golds, self._masks):
            cache.forget()

    def _workload(self, case: Case) -> Workload:
        key = case.gold_key, case.layout, case.threads, case.tolerance
        return self._workloads.get(key, lambda: Workload(case, self._masks, self._golds))

    def _kernel(self, case: Case, spec: str, backend: Backend) -> Kernel:
        return next(kernel for kernel in selection.kernels_of(case, spec) if kernel.backend == backend)

    def _describe(self, case: Case, spec: str, kernel: Kernel) -> KernelDescription:
        problem, digest = self._workload(case).problem, kernel.source_digest()
        if self._digests.setdefault((spec, kernel.backend), digest) != digest:
            del self._digests[spec, kernel.backend]
            raise KernelEditedError(f"the files of {spec} changed after it was loaded")
        refusal = selection.refusal(case, spec, kernel, problem)
        fields = KernelFields(
            kernel=spec,
            backend=kernel.backend,
            kernel_arg=tuning_text(tuple(_tuning(case, kernel).items())),
            kernel_hash=digest,
            libraries=library_versions(kernel.libraries) or None,
            threads_used=kernel.threads_used(problem),
        )
        announce("describing the device")  # the libraries that this loads do not count against the kernel's timeout
        device = DeviceFields() if why_unavailable(kernel.backend) else _describe_device(case, problem, kernel.backend)
        if fields["threads_used"] != problem.threads:
            _add_note(
                device,
                f"{spec} runs on {fields['threads_used']} threads, as its library cannot be held to {problem.threads}.",
            )
        if unused := self._workload(case).unused_inputs:
            _add_note(
                device,
                f"Unused in {case.inputs}: {', '.join(unused)}. It may hold q, k, v, mask, bias, causal and scale.",
            )
        is_named = selection.is_named(case, spec)
        return KernelDescription(self.describe_case(case), fields, device, refusal, tuple(kernel.tunables), is_named)


def _add_note(fields: DeviceFields, note: str) -> None:
    fields["note"] = " ".join(filter(None, (fields.get("note"), note)))


def _tuning(case: Case, kernel: Kernel) -> Mapping[str, Any]:
    return {key: value for key, value in case.kernel_arg if key in kernel.tunables}


def _describe_device(case: Case, problem: Problem, backend: Backend) -> DeviceFields:
    device = get_device(backend)
    facts, notes = device.describe(), _too_small(problem, device)
    fields = DeviceFields(device=facts["device"], driver=facts.get("driver"), cuda=facts.get("cuda"))
    if backend == "cpu":
        fields["target"], fields["blas"], warnings = describe_cpu_code()
        notes += warnings
    return fields | DeviceFields(cache=case.cache or device.default_cache, note=" ".join(notes) or None)


def _too_small(problem: Problem, device: Device) -> list[str]:
    pieces = problem.batch * problem.heads * -(-problem.m // _ROWS_A_PROCESSOR)
    if pieces >= device.processors:
        return []
    return [
        f"This problem is too small to fill the GPU: {pieces} groups of {_ROWS_A_PROCESSOR} rows for "
        f"{device.processors} multiprocessors. Raise --batch or --heads to see its rates."
    ]


def _measured(found: Findings, harness: Harness, workload: Workload) -> Measured:
    problem, given = workload.problem, harness.reference.given
    check = CheckFields(
        tolerance=rounded(found.tolerance),
        checked_rows=problem.m if given.gold.rows is None else len(given.gold.rows),
        probed=harness.reference.probe is not None,
    )
    if accuracy := found.accuracy:
        check["error"] = rounded(accuracy.error)
        check["max_abs_error"], check["max_rel_error"] = rounded(accuracy.max_abs), rounded(accuracy.max_rel)
    if found.loss and not found.fault:
        check["cosine"], check["relative_l1"] = rounded(found.loss[0], 10), rounded(found.loss[1])
    if problem.dtype is INT8:
        check["q_scale"], check["k_scale"], check["v_scale"], check["out_scale"] = given.inputs.scales
    cost = CostFields(
        detail=found.detail or None,
        peak_bytes=found.peak_bytes,
        stages_ms={name: rounded(ms, 4) for name, ms in found.stages_ms.items()} or None,
        gold_s=rounded(workload.gold_seconds, 4),
        plan_s=rounded(found.set_up.get("plan"), 4),
        compile_s=rounded(found.set_up.get("compile"), 4),
        prepare_s=rounded(found.set_up.get("prepare"), 4),
        first_call_s=rounded(found.set_up.get("first_call"), 4),
    )
    dense_flops = workload.operation.flops_a_pair * problem.batch * problem.heads * problem.m * problem.n
    samples, disturbed = (found.timing.samples, found.timing.disturbed) if found.timing else ([], False)
    return Measured(check, cost, samples, disturbed, dense_flops)

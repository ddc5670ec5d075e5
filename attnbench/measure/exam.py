"""Checking and timing one kernel, trusting nothing that it does."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from time import perf_counter
from typing import Any

from attnbench.devices.device import Device, Stopwatch
from attnbench.kernels.protocol import Kernel, Prepared
from attnbench.measure.error import Accuracy, measure_error, measure_loss
from attnbench.measure.progress import announce
from attnbench.measure.reference import Answer, Reference, probe_inputs
from attnbench.measure.timer import Schedule, take_samples
from attnbench.problem.inputs import Inputs, bits, rewritten
from attnbench.problem.layouts import allocate, tensor_bytes
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Scales, Tensors
from attnbench.stages import record_stages, stage

_MEMO_RATIO, _MEMO_MS, _MEMO_TRIES = 4, 0.2, 5


@dataclass
class Findings:
    tolerance: float
    fault: str | None = None  # why the kernel is wrong
    accuracy: Accuracy | None = None
    loss: tuple[float, float] | None = None  # cosine similarity and relative L1
    samples: list[float] = field(default_factory=list)  # none for a wrong kernel
    seconds: dict[str, float] = field(default_factory=dict)  # of each set-up stage
    detail: str = ""


class _WrongError(Exception):
    pass


def place(problem: Problem, inputs: Inputs, scales: Scales, device: Device) -> Tensors:
    """The inputs on the device in the problem's layout, beside a poisoned output."""
    device.require_memory(2 * tensor_bytes(problem), "holding and checking Q, K, V and the output")
    tensors = allocate(problem, scales, device.xp)
    _write(tensors, inputs, device)
    return tensors


def _write(tensors: Tensors, inputs: Inputs, device: Device, poison: bool = True) -> None:
    for tensor, array in zip(tensors, inputs.arrays, strict=False):
        bits(tensor)[...] = device.upload(bits(array))
    if poison:  # all ones is NaN in every float type, and -128 is outside the symmetric int8 range
        out = bits(tensors.out)
        out.fill(out.dtype.type(0x80 if out.itemsize == 1 else 256**out.itemsize - 1))
    device.synchronise()


class Exam:
    """One problem on one device. Its kernels all get the same buffers, freshly filled."""

    def __init__(
        self, problem: Problem, inputs: Inputs, reference: Reference, device: Device, tolerance: float | None = None
    ) -> None:
        self.problem, self.inputs, self.reference, self.device = problem, inputs, reference, device
        self.tolerance = tolerance
        self.tensors = place(problem, inputs, reference.given.scales, device)

    @cached_property
    def _rewritten(self) -> Inputs:
        return rewritten(self.inputs)

    @cached_property
    def _probe(self) -> Inputs:
        return probe_inputs(self.problem)

    def examine(
        self,
        kernel: Kernel,
        tuning: Mapping[str, Any] | None = None,
        schedule: Schedule | None = None,
        cache: str = "warm",
    ) -> Findings:
        """Check the kernel and, given a schedule, time it. What the kernel raises is passed on."""
        found = Findings(self.tolerance or self.reference.given.tolerance)
        # Copies of the masks hold no plans, so each kernel is charged for its own, whatever ran before it.
        copies = {mask: copy(mask) for mask in self.problem.distinct_masks}
        problem = replace(self.problem, masks=tuple(copies[mask] for mask in self.problem.masks))

        def prepare(scales: Scales) -> Prepared:
            announce("preparing", limited=True)
            return kernel.prepare(problem, replace(self.tensors, scales=scales), **(tuning or {}))

        try:
            prepared = self._check_first_call(prepare, found)
            if (probe := self.reference.probe) is not None:
                _write(self.tensors, self._probe, self.device)
                call = prepared.call if probe.scales == self.tensors.scales else prepare(probe.scales).call
                self._judge(self._run(call), probe, found, "on the harness's own inputs, ")
                _write(self.tensors, self.inputs, self.device)
            self._time_and_check_again(prepared, schedule, cache, found)
        except _WrongError as wrong:
            found.fault, found.samples = str(wrong), []
        return found

    def _check_first_call(self, prepare: Callable[[Scales], Prepared], found: Findings) -> Prepared:
        _write(self.tensors, self.inputs, self.device)
        with record_stages() as found.seconds:
            with stage("prepare"):
                prepared = prepare(self.tensors.scales)
            with stage("first_call"):
                out = self._run(prepared.call)
        found.detail = str(prepared.detail)
        self._require_unchanged(self.inputs)
        self._judge(out, self.reference.given, found)
        if self.reference.unrounded is not None:
            found.loss = measure_loss(out, self.reference.unrounded, self.tensors.scales.out, self.device)
        return prepared

    def _time_and_check_again(self, prepared: Prepared, schedule: Schedule | None, cache: str, found: Findings) -> None:
        def sample() -> float:
            announce("timing", limited=True)
            return stopwatch.sample()

        announce("timing", limited=True)
        stopwatch = self.device.stopwatch(prepared, cache)
        if schedule is not None:
            found.samples = take_samples(sample, schedule)
            self._require_unchanged(self.inputs)
        _write(self.tensors, self._rewritten, self.device)
        start = perf_counter()
        out = self._run(stopwatch.replay)
        suspect = found.samples and _far_slower(1e3 * (perf_counter() - start), median(found.samples))
        self._judge(out, self.reference.rewritten, found, "after Q, K and V were rewritten in place, ")
        if suspect and self._remembers(stopwatch):
            raise _WrongError("it is far faster on inputs that it has seen before: it caches results between calls")

    def _remembers(self, stopwatch: Stopwatch) -> bool:
        """Whether new inputs are slow every time, beside the same inputs written again."""
        for turn in range(2, 2 + _MEMO_TRIES):
            inputs, times = rewritten(self.inputs, turn), []
            for poison in (True, False):
                _write(self.tensors, inputs, self.device, poison)
                times.append(self._run(stopwatch.sample))
            if not _far_slower(*times):
                return False
        return True

    def _run(self, call: Callable[[], Any]) -> Any:
        announce("running", limited=True)
        out = call()
        self.device.synchronise()
        announce("checking")
        return out

    def _require_unchanged(self, inputs: Inputs) -> None:
        announce("checking")
        for name, tensor, array in zip("QKV", self.tensors, inputs.arrays, strict=False):
            if not (bits(tensor) == self.device.upload(bits(array))).all():
                raise _WrongError(f"it changed its input {name}")

    def _judge(self, out: Any, answer: Answer, found: Findings, occasion: str = "") -> None:
        wanted = self.tensors.out
        if not isinstance(out, type(wanted)):
            raise _WrongError(f"it returned {type(out).__name__}, not a {self.device.xp.__name__} array")
        if (out.shape, out.dtype) != (wanted.shape, wanted.dtype):
            raise _WrongError(f"it returned {out.dtype} {out.shape}, not {wanted.dtype} {wanted.shape}")
        accuracy = measure_error(out, answer.gold, self.problem.dtype, answer.scales.out, self.device)
        tolerance = self.tolerance or answer.tolerance
        if occasion:  # a tight --tolerance is meant for the user's inputs
            tolerance = max(tolerance, answer.tolerance)
        passed = accuracy.error <= tolerance
        if not occasion or not passed:
            found.accuracy, found.tolerance = accuracy, tolerance
        if not passed:
            raise _WrongError(f"{occasion}{accuracy.fault} (tolerance {tolerance:.2g})")


def _far_slower(milliseconds: float, usual: float) -> bool:
    return milliseconds > _MEMO_RATIO * usual + _MEMO_MS

"""Checking and timing one kernel, trusting nothing that it does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from attnbench.devices.device import Device, Outputs, Stopwatch
from attnbench.kernels.protocol import Kernel, Prepared
from attnbench.measure.buffers import Buffers, Signs, WrongError
from attnbench.measure.error import Accuracy, measure_error, measure_loss
from attnbench.measure.footprint import Footprint
from attnbench.measure.operations import Operation
from attnbench.measure.progress import announce
from attnbench.measure.reference import Answer, Reference
from attnbench.measure.threads import confined_to
from attnbench.measure.timer import Schedule, Timing, sample_undisturbed, take_samples
from attnbench.stages import record_stages, stage

_FEWEST_AUDITS, _MOST_AUDITS, _AUDIT_SECONDS = 2, 64, 0.02
_SLOWER = 1.5  # how much longer a call on new inputs may take
_CLEARED, _CAUGHT = -3, 24  # a pair of calls counts +1 if the one on new inputs is slower, and -2 if it is not
_STAGE_CALLS, _STAGE_SECONDS = 9, 0.05
_SET_UP_STAGES = ("plan", "compile")


@dataclass
class Findings:
    tolerance: float
    fault: str | None = None  # why the kernel is wrong
    accuracy: Accuracy | None = None
    loss: tuple[float, float] | None = None  # cosine similarity and relative L1
    timing: Timing | None = None  # none for a wrong kernel
    set_up: dict[str, float] = field(default_factory=dict)  # seconds of plan, compile, prepare and first_call
    stages_ms: dict[str, float] = field(default_factory=dict)
    peak_bytes: int | None = None
    detail: str = ""


class Harness:
    """One problem on one device. Its kernels all get the same buffers, freshly filled."""

    def __init__(
        self, operation: Operation, reference: Reference, device: Device, tolerance: float | None = None
    ) -> None:
        self.problem, self.reference, self.device, self.tolerance = operation.problem, reference, device, tolerance
        self._buffers = Buffers(operation, device)
        self._random = np.random.default_rng()  # unseeded, so that no process has seen an audit's inputs

    def examine(
        self,
        kernel: Kernel,
        tuning: Mapping[str, Any] | None = None,
        schedule: Schedule | None = None,
        cache: str = "warm",
        inspect: Callable[[Outputs], str | None] = lambda outputs: None,
    ) -> Findings:
        """Check the kernel and, given a schedule, time it. What the kernel raises is passed on.

        `inspect` may find a fault of its own in the first call's outputs.
        """
        found = Findings(self.tolerance or self.reference.given.gold.tolerance)
        # Copies of the masks hold no plans, so each kernel is charged for its own, whatever ran before it.
        copies = {mask: copy(mask) for mask in self.problem.distinct_masks}
        problem = replace(self.problem, masks=tuple(copies[mask] for mask in self.problem.masks))

        def prepare(answer: Answer) -> Prepared:
            announce("preparing", limited=True)
            prepared = kernel.prepare(problem, self._buffers.scaled(answer.inputs.scales), **(tuning or {}))
            if not hasattr(prepared, "call"):
                raise WrongError(f"its set-up returned {type(prepared).__name__}, not attnbench.Prepared(call)")
            return prepared

        try:
            footprint = Footprint(self.device)
            prepared, marks_stages = self._check_first_call(prepare, inspect, footprint, found)
            announce("timing", limited=True)
            stopwatch = self.device.stopwatch(prepared, cache)
            self._observe_on(self.reference.altered, stopwatch, found)
            if schedule is not None:
                found.timing = self._time(stopwatch, schedule, found)
                found.stages_ms = self._time_stages(prepared) if marks_stages else {}
                if footprint.may_be_low:
                    self._measure_memory_again(prepared, footprint, found)
            # Last, since preparing again may replace what a kernel keeps on itself.
            if (probe := self.reference.probe) is not None:
                self._write_afresh(probe)
                has_own_set_up = probe.inputs.scales != self.reference.given.inputs.scales or problem.features
                outputs = self._call(prepare(probe) if has_own_set_up else prepared)
                self._judge(outputs, probe, found, "on the harness's own inputs, ")
        except WrongError as wrong:
            found.fault, found.timing = str(wrong), None
        return found

    def _check_first_call(
        self,
        prepare: Callable[[Answer], Prepared],
        inspect: Callable[[Outputs], str | None],
        footprint: Footprint,
        found: Findings,
    ) -> tuple[Prepared, bool]:
        """The prepared kernel, and whether its call marks stages."""
        given = self.reference.given
        self._write_afresh(given)
        with footprint.watching():
            with record_stages(footprint.watch_stage) as preparing, stage("prepare"):
                prepared = prepare(given)
            footprint.note_peak()
            with record_stages(footprint.watch_stage) as calling, stage("first_call"):
                outputs = self._call(prepared)
        if footprint.peak_bytes is not None:
            found.peak_bytes = max(0, footprint.peak_bytes - self._allocated_bytes(outputs))
        found.detail = str(prepared.detail)
        found.set_up = {name: preparing.pop(name, 0) + calling.pop(name, 0) for name in _SET_UP_STAGES}
        found.set_up |= {"prepare": sum(preparing.values()), "first_call": sum(calling.values())}
        self._buffers.require_unchanged(given.inputs)
        try:
            self._judge(outputs, given, found, occasion="")
        finally:  # its fault says more than the error does
            if fault := inspect(outputs):
                raise WrongError(fault)
        if (unrounded := self.reference.unrounded) is not None:
            scale = given.inputs.scales.out
            found.loss = measure_loss(outputs["out"], unrounded.outputs["out"], unrounded.rows, scale, self.device)
        return prepared, len(calling) > 1

    def _measure_memory_again(self, prepared: Prepared, footprint: Footprint, found: Findings) -> None:
        """On one more call, whose code is in memory by now."""
        with footprint.watching():
            outputs = self._call(prepared)
        both_outputs = 2 * self._allocated_bytes(outputs)  # the first call's count as kept
        found.peak_bytes = max(found.peak_bytes or 0, (footprint.peak_bytes or 0) - both_outputs)

    def _allocated_bytes(self, outputs: Outputs) -> int:
        """Of the outputs that are not in the harness's buffers."""
        in_place = self.device.xp.may_share_memory
        return sum(x.nbytes for name, x in outputs.items() if not in_place(x, getattr(self._buffers.tensors, name)))

    def _time(self, stopwatch: Stopwatch, schedule: Schedule, found: Findings) -> Timing:
        def sample() -> float:
            announce("timing", limited=True)
            return stopwatch.sample()

        given, threads = self.reference.given, self.problem.threads
        self._buffers.write(given.inputs)
        with ExitStack() as confinement:
            if self.device.backend == "gpu":  # its clock does not see the host
                timing = Timing(take_samples(sample, schedule))
            elif (timing := sample_undisturbed(sample, schedule, threads)).too_many_threads:
                confinement.enter_context(confined_to(threads))
                timing = sample_undisturbed(sample, schedule, threads)._replace(too_many_threads=True)
            self._observe(stopwatch, given, found, "in a timed call, ")
            self._buffers.require_unchanged(given.inputs)
            start, audits = perf_counter(), list[float]()
            most = min(_MOST_AUDITS, max(_FEWEST_AUDITS, len(timing.samples)))
            while len(audits) < (most if perf_counter() - start < _AUDIT_SECONDS else _FEWEST_AUDITS):
                audits.append(self._audit(stopwatch, found))
            if max(audits) > _SLOWER * median(timing.samples):
                self._require_no_memory(stopwatch, found)
        return timing

    def _audit(self, stopwatch: Stopwatch, found: Findings) -> float:
        """One timed call on inputs that were never seen before, and that take the same work as the given ones."""
        return self._observe_on(self.reference.given, stopwatch, found)

    def _observe_on(self, answer: Answer, stopwatch: Stopwatch, found: Findings) -> float:
        """Time and check a call on these inputs with random signs. The old outputs are left as they are.

        Negating a channel in Q and K alike changes no score, and negating one in V negates it in the output. So one
        gold serves for any choice of signs.
        """
        self._buffers.write(answer.inputs, signs := self._signs(chance=0.5))
        return self._observe(stopwatch, answer, found, "after its inputs were rewritten in place, ", signs)

    def _signs(self, chance: float) -> Signs:
        sizes = {"d": self.problem.d, "dv": self.problem.dv}
        return {name: self.device.upload(self._random.random(size) < chance) for name, size in sizes.items()}

    def _require_no_memory(self, stopwatch: Stopwatch, found: Findings) -> None:
        """Set audits against calls on the timed inputs that follow the same steps.

        The samples would not do: writing and checking leave the caches cold and the kernel's threads asleep.
        """
        given, tally = self.reference.given, 0
        while _CLEARED < tally < _CAUGHT:
            self._buffers.write(given.inputs)
            for _ in range(self._random.integers(1, 3)):  # so that no rhythm of the kernel's can match ours
                self._observe(stopwatch, given, found, "in a timed call, ")
            self._buffers.write(given.inputs, self._signs(chance=0))  # an audit's very steps, with nothing changed
            usual = self._observe(stopwatch, given, found, "in a timed call, ")
            tally += 1 if self._audit(stopwatch, found) > _SLOWER * usual else -2
        if tally >= _CAUGHT:
            raise WrongError("it is faster on inputs that it has seen before: it caches results between calls")

    def _time_stages(self, prepared: Prepared) -> dict[str, float]:
        @contextmanager
        def synchronised(name: str) -> Iterator[None]:
            yield
            self.device.synchronise()

        start, calls = perf_counter(), list[dict[str, float]]()
        while len(calls) < (_STAGE_CALLS if perf_counter() - start < _STAGE_SECONDS else 1):
            with record_stages(synchronised) as seconds:
                self._call(prepared)
            calls.append(seconds)
        return {name: 1e3 * median(seconds[name] for seconds in calls) for name in list(calls[0])}

    def _write_afresh(self, answer: Answer) -> None:
        self._buffers.write(answer.inputs)
        self._buffers.poison_outputs()

    def _call(self, prepared: Prepared) -> Outputs:
        announce("running", limited=True)
        returned = prepared.call()
        self.device.synchronise()
        announce("checking")
        return self._buffers.outputs(returned)

    def _observe(
        self, stopwatch: Stopwatch, answer: Answer, found: Findings, occasion: str, signs: Signs | None = None
    ) -> float:
        announce("running", limited=True)
        milliseconds, outputs = stopwatch.observe(self._buffers.outputs)
        announce("checking")
        restored = {name: self._buffers.with_signs(name, array, signs) for name, array in outputs.items()}
        self._judge(restored, answer, found, occasion)
        return milliseconds

    def _judge(self, outputs: Outputs, answer: Answer, found: Findings, occasion: str) -> None:
        gold, scale = answer.gold, answer.inputs.scales.out
        errors = {
            name: measure_error(x, gold.outputs[name], gold.rows, scale, self.device) for name, x in outputs.items()
        }
        name = max(errors, key=lambda name: errors[name].error)
        tolerance = self.tolerance or gold.tolerance
        if answer is not self.reference.given:  # a tight --tolerance is meant for the user's inputs
            tolerance = max(tolerance, gold.tolerance)
        passed = errors[name].error <= tolerance
        if found.accuracy is None or not passed:  # the record has the first call's error, or the one that failed
            found.accuracy, found.tolerance = errors[name], tolerance
        if not passed:
            output = "" if name == "out" else f"in {name}, "
            raise WrongError(f"{occasion}{output}{errors[name].fault} (tolerance {tolerance:.2g})")

"""One case end to end: a result for each of its kernels, whatever they do."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from statistics import median
from typing import TYPE_CHECKING, Any, Self, TypeVar

from attnbench.bench.messages import KernelDescription, KernelEditedError, Measured, Trial, WorkerError, as_failure
from attnbench.bench.worker_pool import BUILT_IN, WorkerPool
from attnbench.errors import InputError
from attnbench.measure.progress import about
from attnbench.problem.case import Case
from attnbench.problem.options import suggestion
from attnbench.results.record import MachineFields, Result, SpeedFields, failed, new_result, rounded, skipped_for
from attnbench.results.speedup import Baselines
from attnbench.results.spread import NOISY_SPREAD, relative_spread

if TYPE_CHECKING:
    from attnbench.bench.executor import Executor
    from attnbench.conformance import Outcome

T = TypeVar("T")
PATIENCE = 2.0


class Runner:
    """Kernels run in worker processes or, with `isolate` off, in the caller's own.

    A disturbed timing is tried again for `patience` seconds. `withheld` names variables to keep from workers.
    """

    def __init__(self, isolate: bool = True, patience: float = PATIENCE, withheld: Collection[str] = ()) -> None:
        self._pool = WorkerPool(withheld) if isolate else None
        self._patience, self._baselines = patience, Baselines()
        self._built_in: set[str] = set()
        self.left_out: list[Result] = []  # of the last case: kernels that nobody named, and that do not suit it
        if not isolate:
            from attnbench.bench.executor import Executor

            self._local = Executor()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def restart(self) -> None:
        """Later calls run in fresh processes."""
        if self._pool:
            self._pool.restart_all()

    def machine(self, case: Case) -> MachineFields:
        return self._ask(case, None, lambda executor: executor.describe_machine())

    def vet(self, case: Case) -> None:
        """Raise InputError for a backend or a kernel that cannot be had, without reading the mask."""
        with suppress(WorkerError):  # a kernel that crashes as it loads gets its rows like any other
            for spec in self._list_kernels(case):
                self._vet_kernel(case, spec)

    def entries(self, case: Case) -> list[Result]:
        """The case's results before any kernel runs; those still to measure have no status. Raises for bad input."""
        specs = self._list_kernels(case)
        shared = self._ask(case, None, lambda executor: executor.describe_case(case))
        entries: list[Result] = []
        tunables: set[str] = set()
        self.left_out = []
        for spec in specs:
            try:
                descriptions = self._describe_kernel(case, spec)
            except WorkerError as error:
                kernel = {"kernel": spec, "backend": case.backend or "cpu"}
                entries.append(_result(case, *shared, kernel, failed(error.status, error.reason)))
                continue
            for one in descriptions:
                tunables.update(one.tunables)
                listed = entries if one.is_named or not one.refusal else self.left_out
                listed.append(_described(case, one, one.refusal or {}))
        for key, _ in case.kernel_arg:
            if key not in tunables and all(entry["status"] in (None, "skipped") for entry in entries):
                hint = suggestion(key, tunables) if tunables else "they have no tuning values"
                raise InputError(f"--kernel-arg {key}: none of the chosen kernels takes it; {hint}")
        # The GPU goes first, since it makes the gold that all share.
        return sorted(entries, key=lambda entry: (entry["kernel"] != case.baseline, entry["backend"] != "gpu"))

    def results(
        self, case: Case, entries: Sequence[Result], done: Mapping[str, Result] | None = None
    ) -> Iterator[tuple[Result, bool]]:
        """Each result as it is finished, and whether it is new. `done` holds earlier results by their keys."""
        done = done or {}
        pending = [entry for entry in entries if entry["status"] is None and entry["key"] not in done]
        rounds: dict[str, list[Trial | WorkerError]] = {entry["key"]: [] for entry in pending}
        for repeat in range(case.repeats if pending and case.repeats > 1 else 0):
            self.restart()
            for entry in pending if repeat < case.repeats - 1 else ():  # the last round is below
                self._add_round(case, entry, rounds[entry["key"]])
        for entry in entries:
            result = entry | done.get(entry["key"], {})
            if entry["key"] in rounds:
                self._add_round(case, entry, rounds[entry["key"]])
                result = _joined(case, entry, rounds[entry["key"]])
            result["speedup"] = rounded(self._baselines.next_speedup(result))
            yield result, entry["key"] not in done

    def results_or_reason(self, case: Case, done: Mapping[str, Result]) -> Iterator[tuple[Result, bool]]:
        """For a sweep, where a case that cannot start is one result with the reason."""
        try:
            entries = self.entries(case)
        except WorkerError as error:
            entries = [_result(case, self.machine(case), failed(error.status, error.reason))]
        except (InputError, OSError) as error:
            entries = [_result(case, self.machine(case), skipped_for(error))]
        return self.results(case, entries, done)

    def profile(self, case: Case, entry: Result) -> str:
        """Call the entry's kernel with no harness around it, and return its detail."""
        spec = entry["kernel"]
        return self._ask(case, spec, lambda executor: executor.profile(case, spec, entry["backend"]))

    def check(self, case: Case, spec: str, name: str) -> "Outcome":
        """One case of the conformance suite. Raises WorkerError if the kernel crashes or hangs."""
        outcome = self._ask(case, spec, lambda executor: executor.check(case, spec, name))
        if outcome.status == "failed":
            self._restart_last()
        return outcome

    def _list_kernels(self, case: Case) -> list[str]:
        specs = self._ask(case, None, lambda executor: executor.list_kernels(case))
        self._built_in.update(spec for spec, is_built_in in specs.items() if is_built_in)
        return list(specs)

    def _vet_kernel(self, case: Case, spec: str) -> None:
        self._ask(case, spec, lambda executor: executor.load_kernel(case, spec))

    def _describe_kernel(self, case: Case, spec: str) -> list[KernelDescription]:
        with about(spec):
            return self._ask(case, spec, lambda executor: executor.describe_kernel(case, spec))

    def _add_round(self, case: Case, entry: Result, rounds: list[Trial | WorkerError]) -> None:
        if rounds and (isinstance(rounds[-1], WorkerError) or rounds[-1].outcome["status"] != "ok"):
            return
        spec, backend = entry["kernel"], entry["backend"]
        try:
            if not self._ask(case, spec, lambda executor: executor.wait_until_idle(spec, backend)):
                self._restart_last()
                self._ask(case, spec, lambda executor: executor.wait_until_idle(spec, backend))
            with about(spec):
                trial = self._ask(case, spec, lambda executor: executor.measure(case, spec, backend, self._patience))
        except WorkerError as error:
            rounds.append(error)
        except (InputError, OSError) as error:
            rounds.append(WorkerError("crashed", f"{type(error).__name__}: {error}"))
        else:
            rounds.append(trial)
            if trial.outcome["status"] == "wrong":  # native code may have written anywhere
                self._restart_last()

    def _ask(self, case: Case, spec: str | None, call: Callable[["Executor"], T]) -> T:
        """Make a call on the executor of this kernel, or on any. Raises InputError, OSError or WorkerError."""

        def attempt() -> T:
            owner = BUILT_IN if spec in self._built_in else spec
            return call(self._pool.executor(case, owner) if self._pool else self._local)

        try:
            try:
                return attempt()
            except KernelEditedError:
                self._restart_last()
                return attempt()
        except Exception as error:
            if isinstance(failure := as_failure(error), WorkerError):  # such as a CUDA context that is now unusable
                self._restart_last()
            raise failure from None if failure is error else error

    def _restart_last(self) -> None:
        if self._pool:
            self._pool.restart_last()


def _result(case: Case, *parts: Mapping[str, Any]) -> Result:
    return new_result(case, *parts, {"time": datetime.now(UTC).isoformat(timespec="seconds")})


def _described(case: Case, description: KernelDescription, *parts: Mapping[str, Any]) -> Result:
    return _result(case, *description.case, description.kernel, description.device, *parts)


def _joined(case: Case, entry: Result, rounds: Sequence[Trial | WorkerError]) -> Result:
    """One result from each process's trial. A failure in any of them leaves no speed figure."""
    if isinstance(last := rounds[-1], WorkerError):
        return entry | failed(last.status, last.reason)
    result = _described(case, last.description, last.outcome)
    if last.measured is None or last.outcome["status"] != "ok":
        return result | ({**last.measured.check, **last.measured.cost} if last.measured else {})
    # A round from before a file was edited measured something else.
    same = [x for x in rounds if isinstance(x, Trial) and _described(case, x.description)["key"] == result["key"]]
    measured = [trial.measured for trial in same if trial.measured]
    undisturbed = [one for one in measured if not one.disturbed]
    return {**result, **measured[0].check, **measured[0].cost, **_speed(result, undisturbed or measured)}


def _speed(result: Result, rounds: Sequence[Measured]) -> SpeedFields:
    samples = [sample for one in rounds for sample in one.samples_ms]
    medians = [median(one.samples_ms) for one in rounds]
    middle, spread = median(medians), relative_spread(samples)

    def rate(amount: int) -> float | None:
        return rounded(amount / middle / 1e6) if middle else None

    return SpeedFields(
        median_ms=rounded(middle),
        min_ms=rounded(min(samples)),
        gflops=rate(result["flops"]),
        dense_gflops=rate(rounds[0].dense_flops),
        gbps=rate(result["bytes"]),
        spread=rounded(spread, 3),
        noisy=rounds[0].disturbed or (spread is not None and spread > NOISY_SPREAD),
        disturbed=rounds[0].disturbed,
        samples_ms=list(map(rounded, samples)),
        repeat_medians_ms=list(map(rounded, medians)),
    )

"""One case end to end: a result for each of its kernels, whatever they do."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from attnbench.bench.hosts import Host
from attnbench.bench.worker import WorkerError
from attnbench.errors import EmptyMaskError, InputError, TooLargeError
from attnbench.measure.progress import about
from attnbench.measure.timer import NOISY_SPREAD, relative_spread
from attnbench.problem.case import Case
from attnbench.problem.options import suggestion
from attnbench.results.record import Result, figure, resume_key, skipped

_CAUSES = {EmptyMaskError: "empty", TooLargeError: "memory"}


class Runner:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.left_out: list[Result] = []  # of the last case: kernels that nobody named, and that do not suit it

    def entries(self, case: Case) -> list[Result]:
        """The case's results before any kernel runs; those still to measure have no status. Raises for bad input."""
        shared, specs = self.host.call(case, "open", case)
        entries: list[Result] = []
        tunables: set[str] = set()
        self.left_out = []
        for spec in specs:
            try:
                with about(spec):
                    enlisted = self.host.call(case, "enlist", case, spec)
            except WorkerError as error:
                enlisted = [({"kernel": spec, "backend": case.backend or "cpu"} | _failed(error), (), True)]
            for fields, keys, named in enlisted:
                tunables.update(keys)
                (entries if named or not fields.get("cause") else self.left_out).append(_keyed(shared | fields))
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
        done, baselines = done or {}, {}
        pending = [entry for entry in entries if entry["status"] is None and entry["key"] not in done]
        rounds: dict[str, list[Result]] = {entry["key"]: [] for entry in pending}
        for _ in range(case.repeats - 1 if pending else 0):
            self.host.renew()
            for entry in pending:
                self._add_round(case, entry, rounds[entry["key"]])
        if pending and case.repeats > 1:
            self.host.renew()
        for entry in entries:
            result = done.get(entry["key"], entry)
            if entry["key"] in rounds:
                self._add_round(case, entry, rounds[entry["key"]])
                result = _joined(entry, rounds[entry["key"]])
            if result["status"] == "ok" and entry["kernel"] == case.baseline:
                baselines[entry["backend"]] = result["median_ms"]
            if entry["key"] in rounds and result["median_ms"] and baselines:
                baseline = baselines.get(entry["backend"], next(iter(baselines.values())))
                result["speedup"] = figure(baseline / result["median_ms"])
            yield result, entry["key"] not in done

    def results_or_reason(self, case: Case, done: Mapping[str, Result]) -> Iterator[tuple[Result, bool]]:
        """For a sweep, where a case that cannot start is one result with the reason."""
        try:
            entries = self.entries(case)
        except (InputError, OSError, WorkerError) as error:
            cause = _CAUSES.get(type(error), "input")  # type: ignore[arg-type]
            fields = _failed(error) if isinstance(error, WorkerError) else skipped(cause, str(error))
            entries = [_keyed(self.host.call(case, "blank", case) | fields)]
        return self.results(case, entries, done)

    def _add_round(self, case: Case, entry: Result, rounds: list[Result]) -> None:
        if rounds and rounds[-1]["status"] != "ok":
            return
        try:
            if not self.host.call(case, "settle", entry):
                self.host.renew()
                self.host.call(case, "settle", entry)
            with about(entry["kernel"]):
                found = self.host.call(case, "measure", case, entry)
        except WorkerError as error:
            found = _failed(error)
        except OSError as error:
            found = {"status": "crashed", "reason": f"{type(error).__name__}: {error}"}
        # An error leaves a CUDA context unusable, and wrong native code may have written anywhere.
        if found["status"] == "wrong" or (found["status"] == "crashed" and entry["backend"] == "gpu"):
            self.host.renew()
        rounds.append(found)


def _keyed(entry: Result) -> Result:
    return entry | {"key": resume_key(entry)}


def _failed(error: WorkerError) -> Result:
    return {"status": error.status, "reason": error.reason}


def _joined(entry: Result, rounds: Sequence[Result]) -> Result:
    """One result from each process's findings. A failure in any of them leaves no speed figure."""
    if rounds[-1]["status"] != "ok":
        return entry | rounds[-1]
    samples = [sample for found in rounds for sample in found["samples_ms"]]
    medians = [median(found["samples_ms"]) for found in rounds]
    middle, spread = median(medians), relative_spread(samples)
    dense = 2 * (entry["d"] + entry["dv"]) * entry["batch"] * entry["heads"] * entry["m"] * entry["n"]
    work = {"gflops": entry["flops"], "gbps": entry["bytes"], "dense_gflops": dense}
    speed = {
        "samples_ms": samples,
        "repeat_medians_ms": [figure(value) for value in medians],
        "median_ms": figure(middle),
        "min_ms": min(samples),
        "spread": figure(spread, 3),
        "noisy": spread is not None and spread > NOISY_SPREAD,
    }
    rates = {name: figure(amount / middle / 1e6) if middle else None for name, amount in work.items()}
    return entry | rounds[0] | speed | rates

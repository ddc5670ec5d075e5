"""Many cases into one file, from wherever an earlier run stopped."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from attnbench.bench.runner import Runner
from attnbench.errors import InputError
from attnbench.measure.progress import about
from attnbench.problem.case import Case
from attnbench.results.file import read_results
from attnbench.results.record import Result

# A result and whether it is new, or None when a case is finished.
Event = tuple[Result, bool] | None


class Finished:
    """What a results file already holds, without the bulk."""

    _KEPT = ("key", "machine", "status", "cause", "median_ms", "timeout", "noisy", "disturbed")

    def __init__(self, path: Path) -> None:
        self._by_mask: dict[str, list[tuple[object, ...]]] = {}
        for result in read_results(path):
            self.add(result)

    def add(self, result: Result) -> None:
        self._by_mask.setdefault(result["mask"], []).append(tuple(result[name] for name in self._KEPT))

    def for_case(self, case: Case, machines: Collection[str]) -> dict[str, Result]:
        """By key, the results on this case's mask from these machines.

        A disturbed result is timed again, and so is a timeout if the limit is now longer.
        """
        found: list[Result] = [
            dict(zip(self._KEPT, row, strict=True)) for row in self._by_mask.get(case.mask_label, [])
        ]
        found = [result for result in found if result["status"] != "timeout" or result["timeout"] >= case.timeout]
        return {result["key"]: result for result in found if result["machine"] in machines and not result["disturbed"]}


def grouped(cases: Sequence[Case], parts: int) -> list[list[Case]]:
    """Units of work for this many machines: the cases of a mask if masks are plenty, else those of a gold."""
    by_mask = [list(group) for _, group in groupby(cases, lambda case: case.mask_key)]
    return by_mask if len(by_mask) >= 4 * parts else [list(group) for _, group in groupby(cases, lambda c: c.gold_key)]


def shard_of(cases: Sequence[Case], shard: str) -> list[Case]:
    """Shard n is shard 0, so job arrays may count from either 0 or 1."""
    found = re.fullmatch(r"(\d+)/([1-9]\d*)", shard)
    if not found or int(found[1]) > int(found[2]):
        raise InputError(f"--shard should be i/n, with i from 1 to n or from 0 to n - 1, not {shard!r}")
    index, count = map(int, found.groups())
    return [case for group in grouped(cases, count)[(index - 1) % count :: count] for case in group]


def vet(runner: Runner, cases: Sequence[Case]) -> None:
    """Refuse a misspelt kernel or a missing backend before anything runs."""
    for case in {(case.kernel, case.baseline, case.backend): case for case in reversed(cases)}.values():
        runner.vet(case)


def vet_names(cases: Sequence[Case]) -> None:
    """All but the backends, for a dry run: that may be on a machine without the GPU."""
    with Runner() as runner:
        vet(runner, [replace(case, backend=None) for case in cases])


def sweep_here(cases: Sequence[Case], finished: Finished) -> Iterator[Event]:
    if not cases:
        return
    with Runner() as runner:
        vet(runner, cases)
        machine = runner.machine(cases[0])["machine"]
        for case in cases:
            with about(case.mask_label):
                yield from runner.results_or_reason(case, finished.for_case(case, [machine]))
            yield None

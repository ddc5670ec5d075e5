"""Timing two kernels in turns, so that whatever else the machine does slows both alike."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from attnbench.bench.messages import WorkerError
from attnbench.bench.runner import Runner
from attnbench.errors import EmptyMaskError, InputError
from attnbench.measure.progress import about
from attnbench.problem.case import OPTIONS, Case
from attnbench.results.record import Result

_PAIRS_A_ROUND = 4
_TURN_SECONDS = 0.03
# Threads that share a core wait for each other at every barrier, and a whole turn can take a hundred times as long.
_STALL = 1.5


@dataclass
class Match:
    """The old and the new kernel on one case."""

    case: Case
    entries: tuple[Result, Result]
    turns: tuple[list[Result], list[Result]] = field(default_factory=lambda: ([], []))
    ratios: list[float] = field(default_factory=list)  # the new time over the old, one for each round

    @property
    def both_passed(self) -> bool:
        return all(turn["status"] == "ok" for side in self.turns for turn in side)


def time_in_turns(
    cases: Sequence[Case], old: str, new: str, most_rounds: int, is_decided: Callable[[Match], bool]
) -> list[Match]:
    """Each case names both kernels. A round has fresh processes: one can be a few percent faster than the next."""
    with Runner(patience=0) as runner:
        matches = unsettled = [match for case in dict.fromkeys(cases) for match in _matches(runner, case, old, new)]
        for number in range(most_rounds):
            for match in unsettled:
                with about(f"round {number + 1}, {match.case.mask_label}"):
                    _play_round(runner, match, first=number % 2)
            if not (unsettled := [match for match in unsettled if match.both_passed and not is_decided(match)]):
                break
            runner.restart()
    return matches


def _matches(runner: Runner, case: Case, old: str, new: str) -> Iterator[Match]:
    """One for each of the new kernel's backends."""
    case = replace(case, repeats=1, budget=_TURN_SECONDS if case.budget == OPTIONS["budget"].default else case.budget)
    try:
        entries = runner.entries(case)
    except EmptyMaskError:
        return
    except WorkerError as error:
        raise InputError(f"{case.mask_label}: {error}") from None
    olds, news = ([entry for entry in entries if entry["kernel"] == spec] for spec in (old, new))
    for entry in news if olds else ():
        yield Match(case, (min(olds, key=lambda other: other["backend"] != entry["backend"]), entry))


def _play_round(runner: Runner, match: Match, first: int) -> None:
    """The order is old, new, new, old and so on, so that a steady drift favours neither."""
    for pair in range(first, first + _PAIRS_A_ROUND):
        for side in (pair % 2, 1 - pair % 2):
            match.turns[side].extend(result for result, _ in runner.results(match.case, [match.entries[side]]))
        if not match.both_passed:
            return
    olds, news = (list(map(_turn_ms, side[-_PAIRS_A_ROUND:])) for side in match.turns)
    pairs = zip(olds, news, strict=True)
    unstalled = [new / old for old, new in pairs if old < _STALL * min(olds) and new < _STALL * min(news)]
    match.ratios.append(median(unstalled) if unstalled else min(news) / min(olds))


def _turn_ms(turn: Result) -> float:
    """The lower quartile. Other work only adds time, and may add it to most of a turn's calls."""
    return sorted(turn["samples_ms"])[len(turn["samples_ms"]) // 4]

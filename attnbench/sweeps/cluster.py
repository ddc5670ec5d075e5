"""Spreading a sweep over a dask.distributed cluster.

Cases are placed from here and not by dask's scheduler, which would put two of them on one node.
"""

import os
import re
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, wait

from attnbench.errors import InputError
from attnbench.measure.progress import announce
from attnbench.problem.case import Case
from attnbench.results.record import failed, new_result
from attnbench.sweeps import node
from attnbench.sweeps.sweep import Event, Finished, grouped

_PATIENCE = 0.25  # seconds between looks for workers that came or went
_MOST_LOSSES = 3


@dataclass
class _Seat:
    """A dask worker."""

    machine: str
    host: str
    gpu: str
    cases: deque[Case] = field(default_factory=deque)  # its share; the first is running while there is a future
    future: Any = None
    files: list[str] = field(default_factory=list)  # the ones it holds


def sweep_on_cluster(cases: Sequence[Case], finished: Finished, address: str) -> Iterator[Event]:
    announce(f"connecting to {address}")
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise InputError(f"--cluster {address}: no dask scheduler can be reached there: {error}") from None
    with client:
        dispatcher = _Dispatcher(client, cases, finished)
        try:
            yield from dispatcher.events()
        finally:
            with suppress(OSError):
                client.run(node.leave, dispatcher.token, on_error="ignore")


class _Dispatcher:
    def __init__(self, client: Any, cases: Sequence[Case], finished: Finished) -> None:
        self.client, self.finished, self.token = client, finished, uuid.uuid4().hex
        self.waiting = deque(map(deque, grouped(cases, max(16, len(client.nthreads())))))
        self.seats: dict[str, _Seat] = {}
        self.machines: set[str] = set()
        self.losses: Counter[int] = Counter()

    def events(self) -> Iterator[Event]:
        while self.waiting or any(seat.cases for seat in self.seats.values()):
            yield from self._take_roll()
            for address, seat in self.seats.items():
                with suppress(OSError):  # it has just gone, as the next roll will show
                    self._occupy(address, seat)
            running = [seat.future for seat in self.seats.values() if seat.future is not None]
            announce(f"{len(running)} running on {len(self.seats)} workers" if self.seats else "waiting for a worker")
            if not running:
                time.sleep(_PATIENCE)
                continue
            with suppress(TimeoutError, CancelledError):
                wait(running, _PATIENCE, "FIRST_COMPLETED")
            for seat in self.seats.values():
                yield from self._collect(seat)

    def _take_roll(self) -> Iterator[Event]:
        present = self.client.nthreads()
        for address in self.seats.keys() - present.keys():
            seat = self.seats.pop(address)
            yield from self._give_up(seat)
            if seat.cases:
                self.waiting.appendleft(seat.cases)
        for address in sorted(present.keys() - self.seats.keys()):
            try:
                self.seats[address] = _Seat(*self.client.run(node.join, self.token, workers=[address])[address])
                self.machines.add(self.seats[address].machine)
            except (OSError, KeyError):
                continue  # it has gone already
            except (ImportError, AttributeError) as error:
                raise InputError(f"the cluster's worker {address} needs this attnbench installed: {error}") from None

    def _give_up(self, seat: _Seat) -> Iterator[Event]:
        """The running case stays to be run again, unless it looks like the cause."""
        if seat.future is None:
            return
        seat.future.cancel()
        seat.future = None
        self.losses[id(seat.cases[0])] += 1
        if self.losses[id(seat.cases[0])] == _MOST_LOSSES:
            reason = f"{_MOST_LOSSES} workers of the cluster were lost while they ran this case"
            yield new_result(seat.cases.popleft(), failed("crashed", reason)), True
            yield None

    def _occupy(self, address: str, seat: _Seat) -> None:
        if seat.future is not None or not (seat.cases or self.waiting):
            return
        case = (seat.cases or self.waiting[0])[0]
        for other in self.seats.values():
            if other.future is not None and other.host == seat.host:
                on_separate_gpus = other.gpu != seat.gpu and case.backend == other.cases[0].backend == "gpu"
                if not on_separate_gpus:
                    return
        seat.cases = seat.cases or self.waiting.popleft()
        if (files := _files_of(case)) != seat.files:
            self.client.run(node.receive, self.token, {f: Path(f).read_bytes() for f in files}, workers=[address])
            seat.files = files
        done = self.finished.for_case(case, self.machines)
        seat.future = self.client.submit(node.run_case, self.token, case, done, workers=[address], pure=False)

    def _collect(self, seat: _Seat) -> Iterator[Event]:
        if seat.future is None or not seat.future.done():
            return
        try:
            found = seat.future.result(timeout=10)
        except (KilledWorker, CancelledError, TimeoutError):
            yield from self._give_up(seat)
            return
        seat.future = None
        seat.cases.popleft()
        yield from found
        yield None


def _files_of(case: Case) -> list[str]:
    """The readable files that a case names: masks, inputs, and the Python files of rules and kernels."""
    named = [name for text in case.sources.values() for name in (text, *re.findall(r"(?:^|[+&])(/.+?\.py):", text))]
    return sorted({name for name in named if os.path.isfile(name) and os.access(name, os.R_OK)})

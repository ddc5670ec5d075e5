"""Spreading a sweep over a dask.distributed cluster.

Cases are placed from here and not by dask's scheduler, which would put two of them on one node.
"""

import os
import pickle
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, wait

from attnbench.errors import InputError
from attnbench.kernels.external.files import kernel_file
from attnbench.masks.text import files_of
from attnbench.measure.progress import announce
from attnbench.problem.case import DISTRIBUTIONS, Case
from attnbench.results.record import failed, new_result
from attnbench.sweeps import node
from attnbench.sweeps.config import with_full_paths
from attnbench.sweeps.sweep import Event, Finished, grouped

_POLL_SECONDS = 0.25  # between looks for workers that came or went
_MOST_LOSSES = 3
_MOST_PLACEHOLDERS = 4096


@dataclass
class _Worker:
    """A dask worker."""

    machine: str
    host: str
    gpu: str
    cases: deque[Case] = field(
        default_factory=deque
    )  # those that it has taken; the first is running while there is a future
    future: Any = None
    files: list[str] = field(default_factory=list)  # the ones it holds


def sweep_on_cluster(cases: Sequence[Case], finished: Finished, address: str) -> Iterator[Event]:
    announce(f"connecting to {address}")
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise InputError(f"--cluster {address}: no dask scheduler can be reached there: {error}") from None
    with client:
        dispatcher = _Dispatcher(client, list(map(with_full_paths, cases)), finished)
        try:
            yield from dispatcher.events()
        finally:
            with suppress(OSError):
                client.run(node.leave, dispatcher.token, on_error="ignore")


class _Dispatcher:
    def __init__(self, client: Any, cases: Sequence[Case], finished: Finished) -> None:
        self.client, self.finished, self.token = client, finished, uuid.uuid4().hex
        self.waiting = deque(map(deque, grouped(cases, max(16, len(client.nthreads())))))
        self.workers: dict[str, _Worker] = {}
        self.machines: set[str] = set()
        self.losses: Counter[int] = Counter()
        self.placeholders: list[Any] = []

    def events(self) -> Iterator[Event]:
        while self.waiting or any(worker.cases for worker in self.workers.values()):
            present = self.client.nthreads()
            yield from self._update_workers(present)
            for address, worker in self.workers.items():
                with suppress(OSError):  # it has just gone, as the next update will show
                    self._start_case(address, worker)
            self._show_demand(max(present.values(), default=1))
            running = [worker.future for worker in self.workers.values() if worker.future is not None]
            announce(
                f"{len(running)} running on {len(self.workers)} workers" if self.workers else "waiting for a worker"
            )
            if not running:
                time.sleep(_POLL_SECONDS)
                continue
            with suppress(TimeoutError, CancelledError):
                wait(running, _POLL_SECONDS, "FIRST_COMPLETED")
            for worker in self.workers.values():
                yield from self._collect(worker)

    def _update_workers(self, present: dict[str, int]) -> Iterator[Event]:
        for address in self.workers.keys() - present.keys():
            worker = self.workers.pop(address)
            yield from self._give_up(worker)
            if worker.cases:
                self.waiting.appendleft(worker.cases)
        for address in sorted(present.keys() - self.workers.keys()):
            try:
                self.workers[address] = _Worker(*self.client.run(node.join, self.token, workers=[address])[address])
                self.machines.add(self.workers[address].machine)
            except (OSError, KeyError):
                continue  # it has gone already
            except (ImportError, AttributeError) as error:
                raise InputError(f"the cluster's worker {address} needs this attnbench installed: {error}") from None

    def _give_up(self, worker: _Worker) -> Iterator[Event]:
        """The running case stays to be run again, unless it looks like the cause."""
        if worker.future is None:
            return
        worker.future.cancel()
        worker.future = None
        self.losses[id(worker.cases[0])] += 1
        if self.losses[id(worker.cases[0])] == _MOST_LOSSES:
            reason = f"{_MOST_LOSSES} workers of the cluster were lost while they ran this case"
            yield new_result(worker.cases.popleft(), failed("crashed", reason)), True
            yield None

    def _start_case(self, address: str, worker: _Worker) -> None:
        if worker.future is not None or not (worker.cases or self.waiting):
            return
        case = (worker.cases or self.waiting[0])[0]
        for other in self.workers.values():
            if other.future is not None and other.host == worker.host:
                on_separate_gpus = other.gpu != worker.gpu and case.backend == other.cases[0].backend == "gpu"
                if not on_separate_gpus:
                    return
        worker.cases = worker.cases or self.waiting.popleft()
        if (files := _files_of(case)) != worker.files:
            self.client.run(node.receive, self.token, {f: Path(f).read_bytes() for f in files}, workers=[address])
            worker.files = files
        done = self.finished.for_case(case, self.machines)
        worker.future = self._submit(partial(node.run_case, self.token, case, done), workers=[address])

    def _submit(self, call: Callable[[], Any], **restrictions: Any) -> Any:
        """The scheduler unpickles each task and may lack attnbench, so it gets bytes, and a lambda by value."""
        key = f"attnbench-{uuid.uuid4().hex}"
        return self.client.submit(lambda packed: pickle.loads(packed)(), pickle.dumps(call), key=key, **restrictions)

    def _show_demand(self, threads_a_worker: int) -> None:
        """An adaptive cluster grows with the tasks that wait at its scheduler, and cases do not wait there.

        So tasks that no worker can run wait in their place. Dask counts each as one thread's work, and a case takes a
        whole worker. One always stays, or the last worker could be stopped between two cases.
        """
        wanted = min(1 + len(self.waiting) * threads_a_worker, _MOST_PLACEHOLDERS)
        self.placeholders = [future for future in self.placeholders if not future.done()][:wanted]
        while len(self.placeholders) < wanted:
            self.placeholders.append(self._submit(int, resources={"attnbench placeholder": 1}))

    def _collect(self, worker: _Worker) -> Iterator[Event]:
        if worker.future is None or not worker.future.done():
            return
        try:
            found = worker.future.result(timeout=10)
        except (KilledWorker, CancelledError, TimeoutError):
            yield from self._give_up(worker)
            return
        worker.future = None
        worker.cases.popleft()
        yield from found
        yield None


def _files_of(case: Case) -> list[str]:
    """The readable files that a case names: masks, inputs, and the files of rules and kernels."""
    masks = [case.source(name) for name in (case.mask, *case.head_mask) if name]
    kernels = [kernel_file(case.source(name)) for name in (*case.kernel, case.baseline) if name]
    named = [file for text in masks for file in files_of(text)] + [str(file.path) for file in kernels if file]
    named += [] if case.inputs in DISTRIBUTIONS else [case.source(case.inputs)]
    return sorted({name for name in named if os.path.isfile(name) and os.access(name, os.R_OK)})

"""Which worker process a call goes to."""

import tempfile
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from attnbench.bench.messages import WorkerError
from attnbench.bench.worker import Worker
from attnbench.problem.case import Case

if TYPE_CHECKING:
    from attnbench.bench.executor import Executor

BUILT_IN = ""  # the owner of the worker that attnbench's own kernels share
_MOST_WORKERS = 8


class WorkerPool:
    """One worker for each thread count and owner. Only one works at a time.

    Libraries fix their thread counts as they load. Each of the user's kernels owns a worker, so that neither its
    modules nor its global settings reach another kernel.
    """

    def __init__(self, withheld: Collection[str] = ()) -> None:
        self._withheld = withheld
        # The last mask and gold pass from worker to worker in files with no name, which no kill can leave behind.
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        self._workers: dict[tuple[int, str | None], Worker] = {}  # the one that was used last comes last

    def executor(self, case: Case, owner: str | None = None) -> "Executor":
        """With no owner, any worker will do, and a new one is left for the first kernel to take."""
        threads, last = case.thread_count, next(reversed(self._workers.values()), None)
        if owner is None:
            owner = next((owner for count, owner in reversed(self._workers) if count == threads), None)
        worker = self._workers.pop((threads, owner), None) or self._workers.pop((threads, None), None)
        worker = worker or Worker(threads, [file.fileno() for file in self._files], self._withheld)
        self._workers[threads, owner], worker.timeout = worker, case.timeout
        if last is not None and last is not worker and last.running:
            _put_to_rest(last)
        if len(self._workers) > _MOST_WORKERS:
            self._workers.pop(next(iter(self._workers))).close()
        return worker.executor

    def restart_last(self) -> None:
        """The worker that was used last gets a fresh process."""
        next(reversed(self._workers.values())).close()

    def restart_all(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def close(self) -> None:
        self.restart_all()
        for file in self._files:
            file.close()


def _put_to_rest(worker: Worker) -> None:
    with suppress(WorkerError):
        worker.executor.release_memory()
        if worker.executor.wait_until_idle():
            return
    worker.close()

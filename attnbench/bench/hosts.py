"""Where a Station runs: in worker processes, or in the caller's own."""

import tempfile
from collections.abc import Collection
from typing import Any, Protocol

from attnbench.bench.worker import Worker, WorkerError
from attnbench.problem.case import Case


class Host(Protocol):
    def call(self, case: Case, method: str, *arguments: Any) -> Any:
        """Call a method of Station. Raises WorkerError if a kernel brings it down."""

    def renew(self) -> None:
        """Have the next call run in a fresh process."""

    def close(self) -> None: ...


class Workers:
    """One worker for each thread count, since libraries fix theirs as they load. Only one works at a time."""

    def __init__(self, withheld: Collection[str] = ()) -> None:
        self._withheld = withheld
        # The last mask and gold pass from worker to worker in files with no name, which no kill can leave behind.
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        self._descriptors = tuple(file.fileno() for file in self._files)
        self._workers: dict[int, Worker] = {}
        self._current: Worker | None = None

    def call(self, case: Case, method: str, *arguments: Any) -> Any:
        threads = case.thread_count
        if threads not in self._workers:
            self._workers[threads] = Worker(threads, shared_files=self._descriptors, withheld=self._withheld)
        worker = self._workers[threads]
        if (last := self._current) is not None and last is not worker and last.running:
            try:
                self._ask(last, "forget")
            except WorkerError:
                last.close()
        self._current, worker.timeout = worker, case.timeout
        return self._ask(worker, method, *arguments)

    def _ask(self, worker: Worker, method: str, *arguments: Any) -> Any:
        return worker.call("attnbench.bench.station:in_worker", self._descriptors, method, *arguments)

    def renew(self) -> None:
        if self._current is not None:
            self._current.close()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        for file in self._files:
            file.close()


class ThisProcess:
    def __init__(self) -> None:
        from threadpoolctl import ThreadpoolController

        from attnbench.bench.station import Station

        self._station, self._libraries = Station(), ThreadpoolController()

    def call(self, case: Case, method: str, *arguments: Any) -> Any:
        from attnbench.bench.serve import as_failure

        try:
            with self._libraries.limit(limits=case.thread_count):
                return getattr(self._station, method)(*arguments)
        except Exception as error:
            if (failure := as_failure(error)) is error:
                raise
            raise failure from error

    def renew(self) -> None:
        """The caller's process cannot be replaced."""

    def close(self) -> None:
        self._station.forget()

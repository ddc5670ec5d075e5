"""Running the harness's own array work on every core."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from attnbench.cores import usable_cores
from attnbench.kernels.thread_counts import loaded_libraries

Job = TypeVar("Job")
Answer = TypeVar("Answer")


def parallel_map(work: Callable[[Job], Answer], jobs: Iterable[Job], parallel: bool) -> Iterator[Answer]:
    """`map(work, jobs)`, drawing only a few jobs ahead. BLAS's own threads stay asleep, or they would spin on."""
    with loaded_libraries().limit(limits=1, user_api="blas"):
        if not parallel:
            yield from map(work, jobs)
            return
        with ThreadPoolExecutor(usable_cores()) as pool:
            running: deque[Future[Answer]] = deque()
            for job in jobs:
                running.append(pool.submit(work, job))
                if len(running) > 2 * usable_cores():
                    yield running.popleft().result()
            yield from (future.result() for future in running)

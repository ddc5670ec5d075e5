"""Giving every kernel the same cores."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from attnbench.affinity import allowed_cpus
from attnbench.cores import THREAD_LIMIT
from attnbench.disturbance import thread_ids
from attnbench.kernels.thread_counts import loaded_libraries


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Hold libraries and `attention` to this many threads, and afterwards undo what a kernel set for itself."""
    with ExitStack() as undo:
        undo.enter_context(loaded_libraries().limit(limits=threads))
        with suppress(FileNotFoundError):  # the current folder may have been deleted
            undo.callback(os.chdir, os.getcwd())
        if hasattr(os, "sched_getaffinity"):  # under OMP_PROC_BIND, loading OpenMP pins this thread to one core
            undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, allowed_cpus())
        if (limit := os.environ.get(THREAD_LIMIT)) is None:
            undo.callback(os.environ.pop, THREAD_LIMIT, None)
        else:
            undo.callback(os.environ.update, {THREAD_LIMIT: limit})
        os.environ[THREAD_LIMIT] = str(threads)
        yield


@contextmanager
def confined_to(cores: int) -> Iterator[None]:
    """Keep all of this process's threads on this many cores. macOS cannot."""
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    allowed, before = allowed_cpus(), {}
    for thread in thread_ids():
        with suppress(ProcessLookupError):
            before[thread] = os.sched_getaffinity(thread)
            os.sched_setaffinity(thread, sorted(allowed)[:cores])
    try:
        yield
    finally:
        for thread in thread_ids():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, before.get(thread, allowed))

"""Seeing whether other work keeps this process's threads off their cores."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from attnbench.affinity import allowed_cpus
from attnbench.cgroups import throttled_seconds

_THREADS = Path("/proc/self/task")
_TICK = 0.01  # seconds: the system counts each processor's time in steps this large
_GLANCE = 0.01
_LEAST_ACCOUNTED = 0.8  # of the process's time, that its live threads must account for


class Reading(NamedTuple):
    """Counters, in seconds."""

    wall: float
    ran: float  # this process, threads that have ended included
    threads: dict[int, tuple[float, float]]  # each live thread's time on a core, and waiting for one; Linux only
    busy: float  # all processes, on the processors that this one may use
    stolen: dict[int, float]  # from each of those processors, by a virtual machine's host
    throttled: float  # by a container's quota


def thread_ids() -> list[int]:
    """Empty on macOS."""
    return [int(thread.name) for thread in _THREADS.glob("*")]


def _of_each_thread(file: str) -> dict[int, list[bytes]]:
    """The words of one of each thread's files, after its name if that is there."""
    found = {}
    for thread in thread_ids():
        with suppress(OSError):  # it has just ended
            found[thread] = (_THREADS / str(thread) / file).read_bytes().rpartition(b") ")[2].split()
    return found


def read_counters(since: Reading | None = None) -> Reading:
    wall, ran = time.perf_counter(), time.process_time()
    if since and wall - since.wall > _TICK:
        time.sleep(0.001)  # a wait is counted only when it ends, so leave this core to any thread that still waits
    times = dict(enumerate(psutil.cpu_times(percpu=True)))
    if hasattr(os, "sched_getaffinity"):
        times = {cpu: times[cpu] for cpu in allowed_cpus() & times.keys()} or times
    busy = sum(cpu.user + cpu.nice + cpu.system for cpu in times.values())
    stolen = {number: getattr(cpu, "steal", 0.0) for number, cpu in times.items()}
    threads = {thread: (int(x[0]) / 1e9, int(x[1]) / 1e9) for thread, x in _of_each_thread("schedstat").items()}
    return Reading(wall, ran, threads, busy, stolen, throttled_seconds())


def lost_share(before: Reading, after: Reading, threads: int) -> float:
    """The time for which a kernel with this many threads was kept waiting, as a share of the time that passed."""
    wall, ran, cpus = after.wall - before.wall, after.ran - before.ran, len(after.stolen)
    waited = _counted_wait(before, after, threads) if threads <= cpus else None  # more would wait for each other
    if waited is None:
        rounding = math.sqrt(cpus) * _TICK  # of each processor's counter, and the errors partly cancel
        others, spare = after.busy - before.busy - ran - rounding, max(0, cpus - threads) * wall
        waited = others - spare
    waited = max(0, min(waited, cpus * wall - ran))  # with every processor to itself, it waited only for itself
    stolen_from_all = sum(after.stolen[cpu] - before.stolen.get(cpu, math.inf) for cpu in after.stolen)
    stolen = stolen_from_all * min(1, ran / (cpus * wall)) - _TICK
    return (waited + max(0, stolen) + after.throttled - before.throttled) / wall


def _counted_wait(before: Reading, after: Reading, threads: int) -> float | None:
    """None if the system does not count it, or if the work was done by threads that have ended since."""
    on_core, waits = 0.0, []
    for thread, (ran, waited) in after.threads.items():
        ran_before, waited_before = before.threads.get(thread, (0, 0))
        on_core += ran - ran_before
        waits.append(waited - waited_before)
    if not waits or on_core < _LEAST_ACCOUNTED * (after.ran - before.ran) - threads * _TICK:
        return None
    # One late thread holds up all the others, and it may be another each time. But the plain sum would overstate that,
    # as each of many threads waits a little whenever it wakes.
    return max(*waits, sum(waits) / math.sqrt(threads))


def used_more_than(threads: int, before: Reading, after: Reading) -> bool:
    wall = after.wall - before.wall
    return after.ran - before.ran > (threads + 0.3) * wall + threads * _TICK


def wait_until_idle(patience: float = 1.0) -> bool:
    """Wait for threads that an earlier kernel left spinning. False if they never stop."""
    deadline = time.monotonic() + patience
    while _others_are_running():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def _others_are_running() -> bool:
    if states := _of_each_thread("stat"):
        return sum(words[0] == b"R" for words in states.values()) > 1
    used = time.process_time()
    time.sleep(_GLANCE)
    return time.process_time() - used > _GLANCE / 4

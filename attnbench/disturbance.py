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


def read_counters() -> Reading:
    times = dict(enumerate(psutil.cpu_times(percpu=True)))
    if hasattr(os, "sched_getaffinity"):
        times = {cpu: times[cpu] for cpu in allowed_cpus() & times.keys()} or times
    busy = sum(cpu.user + cpu.nice + cpu.system for cpu in times.values())
    stolen = {number: getattr(cpu, "steal", 0.0) for number, cpu in times.items()}
    threads = {thread: (int(x[0]) / 1e9, int(x[1]) / 1e9) for thread, x in _of_each_thread("schedstat").items()}
    return Reading(time.perf_counter(), time.process_time(), threads, busy, stolen, throttled_seconds())


def lost_share(before: Reading, after: Reading, threads: int) -> float:
    """The time for which a kernel with this many threads was kept waiting, as a share of the time that passed."""
    wall, ran, cpus = after.wall - before.wall, after.ran - before.ran, len(after.stolen)
    spent = [
        [now - then for now, then in zip(x, before.threads.get(t, (0, 0)), strict=True)]
        for t, x in after.threads.items()
    ]
    if spent and threads <= cpus and sum(on_core for on_core, _ in spent) > 0.8 * ran - threads * _TICK:
        # One late thread holds up all the others. But each waits a little whenever it wakes, and that adds up.
        waits = [waited for _, waited in spent]
        lost = max(*waits, sum(waits) / math.sqrt(threads))
    else:  # the system does not say, or the threads have ended, or they wait for each other
        others = after.busy - before.busy - ran - math.sqrt(cpus) * _TICK
        lost = others - max(0, cpus - threads) * wall
    lost = max(0, min(lost, cpus * wall - ran))  # with every processor to itself, it waited only for itself
    stolen = sum(after.stolen[cpu] - before.stolen.get(cpu, math.inf) for cpu in after.stolen) * min(
        1, ran / wall / cpus
    )
    return (lost + max(0, stolen - _TICK) + after.throttled - before.throttled) / wall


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

"""Thread counts: the default, and telling libraries."""

import ctypes
import os
from functools import cache
from pathlib import Path

import psutil

from attnbench import cgroups
from attnbench.affinity import allowed_cpus

THREAD_LIMIT = "ATTNBENCH_THREADS"  # the harness sets it, so that a kernel which calls `attention` keeps to --threads
_getenv = ctypes.PyDLL(None).getenv  # a miss in os.environ costs 7% of a tiny attention call
_getenv.restype = ctypes.c_char_p


@cache
def usable_cores() -> int:
    """The physical cores that this process may use, given its affinity and its cgroups' CPU quotas."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    siblings = {cpu: Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus") for cpu in allowed_cpus()}
    cores = len({path.read_text() if path.exists() else cpu for cpu, path in siblings.items()})
    return max(1, int(min([cores, *cgroups.cpu_quotas()])))


def default_threads() -> int:
    """The harness's limit if there is one, or else the usable cores."""
    limit = _getenv(THREAD_LIMIT.encode())
    return int(limit) if limit else usable_cores()


def thread_environment(threads: int) -> dict[str, str]:
    """What libraries read their thread counts from, once, as they load."""
    names = [f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA")]
    return dict.fromkeys([*names, "VECLIB_MAXIMUM_THREADS", THREAD_LIMIT], str(threads))

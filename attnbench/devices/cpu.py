"""The host's processor, and its timer."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.cores import usable_cores
from attnbench.devices.device import Device, Stopwatch
from attnbench.kernels.protocol import Backend, Prepared
from attnbench.memory import require_memory

_ASSUMED_CACHE = 128 << 20  # where the system does not publish its caches


class CpuDevice(Device):
    backend: Backend = "cpu"
    default_cache = "warm"
    xp = np

    def upload(self, array: NDArray[Any]) -> Any:
        return array

    def download(self, array: Any) -> NDArray[Any]:
        return array

    def synchronise(self) -> None:
        """A CPU kernel has finished when it returns."""

    def require_memory(self, size: float, what: str) -> None:
        require_memory(size, what)

    def stopwatch(self, prepared: Prepared, cache: str) -> Stopwatch:
        call = prepared.call

        def sample() -> float:
            if cache == "cold":
                self._overwrite_caches()
            start = perf_counter_ns()
            call()
            return (perf_counter_ns() - start) / 1e6

        return Stopwatch(sample, call)

    def describe(self) -> dict[str, str]:
        return {"device": processor_name()}

    @cached_property
    def _filler(self) -> NDArray[np.int64]:
        return np.zeros((usable_cores(), 2 * _cache_bytes() // 8 // usable_cores()), np.int64)

    def _overwrite_caches(self) -> None:
        # From every core, for their private caches, and by adding, because a plain fill may bypass the cache.
        with ThreadPoolExecutor(len(self._filler)) as pool:
            list(pool.map(lambda part: np.add(part, 1, out=part), self._filler))


def _cache_bytes() -> int:
    sizes = {
        (path.parent.name, path.with_name("shared_cpu_list").read_text()): int(path.read_text().rstrip("K\n")) << 10
        for path in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*/size")
    }
    return sum(sizes.values()) or _ASSUMED_CACHE


@cache
def processor_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    with open("/proc/cpuinfo") as lines:
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(names, platform.machine())

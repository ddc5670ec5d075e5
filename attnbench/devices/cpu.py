"""The host's processor, and its timer."""

import ctypes
import platform
import re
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
from attnbench.devices.device import Collector, Device, Outputs, Stopwatch
from attnbench.kernels.protocol import Backend, Prepared
from attnbench.memory import require_memory
from attnbench.spare_memory import release_spare_memory

_ASSUMED_CACHE = 128 << 20  # where the system does not publish its caches
_C_LIBRARY = ctypes.CDLL(None)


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

    def restart_memory_peak(self) -> int | None:
        release_spare_memory()
        if trim := getattr(_C_LIBRARY, "malloc_trim", None):  # or a kernel could reuse freed memory unseen
            trim(0)
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:  # macOS, and some sandboxes
            return None
        return _resident("VmRSS") - self.code_bytes()

    def memory_peak(self) -> int:
        return _resident("VmHWM") - self.code_bytes()  # Linux keeps no peak that leaves the code out

    def code_bytes(self) -> int:
        return _resident("RssFile")

    def stopwatch(self, prepared: Prepared, cache: str) -> Stopwatch:
        call = prepared.call

        def timed_call() -> tuple[float, Any]:
            if cache == "cold":
                self._overwrite_caches()
            start = perf_counter_ns()
            returned = call()
            return (perf_counter_ns() - start) / 1e6, returned

        def observe(collect: Collector) -> tuple[float, Outputs]:
            milliseconds, returned = timed_call()
            return milliseconds, collect(returned)

        return Stopwatch(lambda: timed_call()[0], observe)

    def describe(self) -> dict[str, str]:
        return {"device": processor_name()}

    @cached_property
    def _filler(self) -> NDArray[np.int64]:
        return np.zeros((usable_cores(), 2 * _cache_bytes() // 8 // usable_cores()), np.int64)

    def _overwrite_caches(self) -> None:
        # From every core, for their private caches, and by adding, because a plain fill may bypass the cache.
        with ThreadPoolExecutor(len(self._filler)) as pool:
            list(pool.map(lambda part: np.add(part, 1, out=part), self._filler))


def _resident(counter: str) -> int:
    (kilobytes,) = re.findall(rf"(?m)^{counter}:\s+(\d+) kB", Path("/proc/self/status").read_text(errors="replace"))
    return int(kilobytes) << 10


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
    return name_in_cpuinfo(Path("/proc/cpuinfo").read_text())


def name_in_cpuinfo(text: str) -> str:
    """Arm processors have no name there, only the numbers of their maker and model. LLVM knows most of those."""
    facts = dict(reversed(re.findall(r"(?m)^(.+?)\s*:[ \t]*(.*)$", text)))
    if "CPU part" not in facts:
        return facts.get("model name", platform.machine()).strip()
    from llvmlite.binding import get_host_cpu_name

    return f"{platform.machine()} {get_host_cpu_name()} (maker {facts['CPU implementer']}, part {facts['CPU part']})"

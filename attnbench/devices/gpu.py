"""An NVIDIA GPU, through CuPy, and its timer."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Collector, Device, Outputs, Stopwatch
from attnbench.kernels.cuda.program import Program
from attnbench.kernels.cuda.runtime import Gpu, current_gpu
from attnbench.kernels.protocol import Backend, Prepared

HOLD = Program("hold", threads=1)
_CYCLES_A_SECOND = 2e9  # near enough: a hold that proves too short is lengthened
_FIRST_HOLD, _LONGEST_HOLD = 1e-4, 1e-2  # seconds


class GpuDevice(Device):
    backend: Backend = "gpu"
    default_cache = "cold"

    def __init__(self) -> None:
        self._gpu = current_gpu()
        self.xp, self.processors = self._gpu.xp, self._gpu.specs.processors

    def upload(self, array: NDArray[Any]) -> Any:
        return self._gpu.upload(array, "a tensor")

    def download(self, array: Any) -> NDArray[Any]:
        return self._gpu.download(array)

    def synchronise(self) -> None:
        self._gpu.synchronise()

    def require_memory(self, size: float, what: str) -> None:
        self._gpu.require_memory(size, what)

    def restart_memory_peak(self) -> int:
        self.synchronise()
        self._gpu.release_cached_memory()
        return self.memory_peak()

    def memory_peak(self) -> int:
        """CuPy's allocator and PyTorch's keep all that they have taken, so what is in use now is the peak."""
        free, total = self.xp.cuda.runtime.memGetInfo()
        return total - free

    def stopwatch(self, prepared: Prepared, cache: str) -> Stopwatch:
        timer = _Timer(self._gpu, _as_graph(self._gpu, prepared.call) if prepared.capturable else prepared.call, cache)
        return Stopwatch(timer.sample, timer.observe)

    def describe(self) -> dict[str, str]:
        return {
            "device": self._gpu.specs.name,
            "driver": self._gpu.specs.driver,
            "cuda": "{}.{}".format(*self.xp.cuda.nvrtc.getVersion()),  # the release that compiles the kernels
        }


def _as_graph(gpu: Gpu, call: Callable[[], Any]) -> Callable[[], Any]:
    """The call's launches, replayed with no Python between them."""
    stream = gpu.xp.cuda.Stream(non_blocking=True)  # the default stream cannot capture
    gpu.xp.cuda.runtime.deviceSynchronize()
    with stream:
        stream.begin_capture()
        try:
            out = call()
        finally:
            graph = stream.end_capture()

    def replay(_owner: object = call) -> Any:  # the graph holds bare addresses of what the call keeps alive
        graph.launch()
        return out

    return replay


class _Timer:
    """Times a call between two events on the current stream.

    The GPU would stamp the first event at once and then wait for Python, so a kernel that only spins goes first and
    holds the stream until the events and the call are all queued.
    """

    def __init__(self, gpu: Gpu, call: Callable[[], Any], cache: str) -> None:
        self._gpu, self._cuda, self._call = gpu, gpu.xp.cuda, call
        self._spin, self._hold_seconds = gpu.load(HOLD).function, _FIRST_HOLD
        self._start, self._stop = self._cuda.Event(), self._cuda.Event()
        self._filler = None
        if cache == "cold":
            self._filler = gpu.empty((2 * gpu.specs.l2_bytes,), np.uint8, "overwriting the L2 cache")
        self._returned: Any = None

    def _hold(self) -> None:
        self._gpu.bind(self._spin, (1,), (1,), [np.int64(self._hold_seconds * _CYCLES_A_SECOND)])()

    def sample(self) -> float:
        while (milliseconds := self._time(lambda: None, lambda: None)) is None:
            pass
        return milliseconds

    def observe(self, collect: Collector) -> tuple[float, Outputs]:
        """The outputs as the timed stream sees them, which is how work that the events would miss shows up as wrong.

        Work on another stream that ends during the hold is undone, and work that ends late is not in the copy.
        """
        before = [(array, array.copy()) for array in collect(self._returned).values()]
        seen: Outputs = {}

        def undo() -> None:
            while before:  # and let go of each, so that the kernel can reuse its memory
                array, values = before.pop()
                array[...] = values

        def copy() -> None:
            seen.update((name, array.copy()) for name, array in collect(self._returned).items())

        self._cuda.runtime.deviceSynchronize()
        self._time(undo, copy)  # never repeated, since only the first call meets new inputs
        return self._cuda.get_elapsed_time(self._start, self._stop), seen

    def _time(self, before: Callable[[], None], after: Callable[[], None]) -> float | None:
        """None if the hold was too short, and has been lengthened."""
        self._returned = None  # a kernel that allocates its output can then reuse the last one
        began = perf_counter()
        self._hold()
        before()
        if self._filler is not None:
            self._filler.data.memset_async(0, self._filler.nbytes)
        self._start.record()
        self._returned = self._call()
        self._stop.record()
        late, queueing = self._start.done, perf_counter() - began
        after()
        self._cuda.runtime.deviceSynchronize()
        # A call that synchronises is late whatever the hold, and its waiting is its own cost.
        if not late or self._hold_seconds >= _LONGEST_HOLD:
            return self._cuda.get_elapsed_time(self._start, self._stop)
        self._hold_seconds = min(_LONGEST_HOLD, 2 * max(self._hold_seconds, queueing))
        return None

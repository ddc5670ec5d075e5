"""An NVIDIA GPU, through CuPy, and its timer."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device, Stopwatch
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

    def stopwatch(self, prepared: Prepared, cache: str) -> Stopwatch:
        timer = _Timer(self._gpu, _as_graph(self._gpu, prepared.call) if prepared.capturable else prepared.call, cache)
        return Stopwatch(timer.sample, timer.replay)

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
        self._out: Any = None

    def _hold(self) -> None:
        self._gpu.bind(self._spin, (1,), (1,), [np.int64(self._hold_seconds * _CYCLES_A_SECOND)])()

    def sample(self) -> float:
        while True:
            self._out = None  # a kernel that allocates its output can then reuse the last one
            began = perf_counter()
            self._hold()
            if self._filler is not None:
                self._filler.data.memset_async(0, self._filler.nbytes)
            self._start.record()
            self._out = self._call()
            self._stop.record()
            late, queueing = self._start.done, perf_counter() - began
            self._cuda.runtime.deviceSynchronize()
            # A call that synchronises is late whatever the hold, and its waiting is its own cost.
            if not late or self._hold_seconds >= _LONGEST_HOLD:
                return self._cuda.get_elapsed_time(self._start, self._stop)
            self._hold_seconds = min(_LONGEST_HOLD, 2 * max(self._hold_seconds, queueing))

    def replay(self) -> Any:
        """The output as the timed stream sees it, which is how work that the events would miss shows up as wrong.

        Work on another stream that ends during the hold is overwritten, and work that ends late is not in the copy.
        """
        self._hold()
        if self._out is not None:
            self._out.fill(np.nan if self._out.dtype != np.int8 else -128)
        self._out = self._call()
        seen = self._out.copy()
        self._cuda.runtime.deviceSynchronize()
        return seen

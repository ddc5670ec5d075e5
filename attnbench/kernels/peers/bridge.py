"""Running PyTorch on attnbench's arrays with no copy, on the problem's threads or CuPy's stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import UnsupportedError
from attnbench.memory import require_memory
from attnbench.problem.dtypes import BF16, DType
from attnbench.problem.problem import Problem

Call = Callable[[], Any]
_TRIAL_SECONDS = 0.02
_TRIAL_ROUNDS = 5


class Bridge:
    device = "cpu"

    def __init__(self, problem: Problem) -> None:
        import torch

        self.torch = torch
        self.dtype: DType = problem.dtype
        self.threads = problem.threads

    def share(self, array: Any) -> Any:
        """Q, K or V as a tensor over the same memory. NumPy and CuPy cannot export bfloat16, so it goes as integers."""
        if min(array.strides) < 0:
            raise UnsupportedError("PyTorch cannot read an array with a negative stride")
        if self.dtype == BF16:
            return self._import(array.view(np.int16)).view(self.torch.bfloat16)
        return self._import(array)

    def table(self, array: NDArray[Any]) -> Any:
        """A host array as a tensor on the device."""
        return self.torch.as_tensor(array, device=self.device)

    def require_memory(self, size: float, what: str) -> None:
        require_memory(size, what)

    @contextmanager
    def active(self) -> Iterator[None]:
        if self.torch.get_num_threads() != self.threads:
            self.torch.set_num_threads(self.threads)
        with self.torch.no_grad():
            yield

    def launcher(self, call: Call, as_graph: bool) -> Call:
        """Run `call` once, which compiles it, and return it as a function that gives our kind of array."""

        def launch() -> Any:
            with self.active():
                return self._unshare(call())

        launch()
        return launch

    def fastest(self, calls: list[tuple[str, Call]]) -> tuple[str, Call]:
        """They take turns and each keeps its best time, so that a passing disturbance decides nothing."""
        times: list[list[float]] = [[] for _ in calls]
        for _ in range(_TRIAL_ROUNDS):
            for (_, call), found in zip(calls, times, strict=True):
                found.append(self._seconds(call))
            best, second = sorted(map(min, times))[:2]
            if second > 2 * best:
                break
        return calls[int(np.min(times, axis=1).argmin())]

    def _seconds(self, call: Call) -> float:
        count, start = 0, perf_counter()
        while not count or perf_counter() - start < _TRIAL_SECONDS:
            call()
            self._wait()
            count += 1
        return (perf_counter() - start) / count

    def _unshare(self, tensor: Any) -> Any:
        if self.dtype == BF16:
            return self._export(tensor.view(self.torch.int16)).view(BF16.stored)
        return self._export(tensor)

    def _import(self, array: Any) -> Any:
        return self.torch.from_numpy(array)

    def _export(self, tensor: Any) -> Any:
        return tensor.numpy()

    def _wait(self) -> None:
        """A CPU call is over when it returns."""


class CudaBridge(Bridge):
    def __init__(self, problem: Problem) -> None:
        import cupy

        super().__init__(problem)
        if not self.torch.cuda.is_available():
            raise UnsupportedError("PyTorch sees no CUDA device: install a build that suits the driver")
        self.cupy = cupy
        self.device = f"cuda:{cupy.cuda.Device().id}"
        cupy.get_default_memory_pool().free_all_blocks()  # PyTorch has an allocator of its own

    def require_memory(self, size: float, what: str) -> None:
        """PyTorch's own error gives the size that it needs."""

    @contextmanager
    def active(self) -> Iterator[None]:
        cuda, pointer = self.torch.cuda, self.cupy.cuda.get_current_stream().ptr
        # CuPy's default stream is a null pointer, which ExternalStream may take for no pointer at all.
        stream = cuda.ExternalStream(pointer, self.device) if pointer else cuda.default_stream(self.device)
        with cuda.stream(stream), super().active():
            yield

    def launcher(self, call: Call, as_graph: bool) -> Call:
        """A graph keeps Python's delay between launches out of its time.

        PyTorch has to capture it itself: only then does its allocator keep the temporaries for the graph.
        """
        eager = super().launcher(call, as_graph)
        if not as_graph:
            return eager
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            output = call()
        shared = self._unshare(output)

        def launch(keeps_tables_alive: Call = call) -> Any:
            with self.active():
                graph.replay()
            return shared

        return launch

    def _import(self, array: Any) -> Any:
        return self.torch.from_dlpack(array)

    def _export(self, tensor: Any) -> Any:
        return self.cupy.from_dlpack(tensor)

    def _wait(self) -> None:
        self.torch.cuda.synchronize(self.device)

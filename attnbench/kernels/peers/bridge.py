"""Running PyTorch on attnbench's arrays with no copy, on the problem's threads or CuPy's stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from numpy.typing import NDArray

from attnbench.errors import UnsupportedError
from attnbench.kernels.out_of_memory import as_too_large
from attnbench.kernels.thread_counts import torch_threads
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

TorchCall = Callable[[], dict[str, Any]]  # gives torch tensors, named as in `Tensors`


class Bridge:
    device = "cpu"

    def __init__(self, problem: Problem) -> None:
        import torch

        from attnbench.kernels import torch_arrays

        self.torch, self._arrays, self._threads = torch, torch_arrays, problem.threads
        self.stored, self.summed = (getattr(torch, x.name) for x in (problem.dtype.stored, problem.dtype.summed))

    def share(self, tensors: Tensors) -> Tensors:
        """Torch tensors over the same memory."""
        shared = replace(tensors)
        for field in fields(tensors):
            if hasattr(array := getattr(tensors, field.name), "strides"):
                if min(array.strides) < 0:
                    raise UnsupportedError("PyTorch cannot read an array with a negative stride")
                setattr(shared, field.name, self._arrays.as_tensor(array))
        return shared

    def table(self, array: NDArray[Any]) -> Any:
        """A host array as a tensor on the device."""
        return self.torch.as_tensor(array, device=self.device)

    def require_memory(self, size: float, what: str) -> None:
        require_memory(size, what)

    @contextmanager
    def active(self) -> Iterator[None]:
        """All work with PyTorch happens in here."""
        try:
            # A caller's inference mode would keep autograd from recording the pass that gives lse.
            with torch_threads(self.torch, self._threads), self.torch.inference_mode(False), self.torch.no_grad():
                yield
        except RuntimeError as error:
            if too_large := as_too_large(error):
                raise too_large from error
            raise

    def launcher(self, call: TorchCall, as_graph: bool) -> Callable[[], Any]:
        """Run `call` once, which compiles it, and return it as the call of a `Prepared`."""

        def launch() -> Any:
            with self.active():
                return self._results(call())

        launch()
        return launch

    def _results(self, tensors: dict[str, Any]) -> Any:
        arrays = {name: self._arrays.as_array(tensor) for name, tensor in tensors.items()}
        return arrays if len(arrays) > 1 else arrays["out"]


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

    def launcher(self, call: TorchCall, as_graph: bool) -> Callable[[], Any]:
        """A graph keeps Python's delay between launches out of its time.

        PyTorch has to capture it itself: only then does its allocator keep the temporaries for the graph.
        """
        eager = super().launcher(call, as_graph)
        if not as_graph:
            return eager
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            outputs = call()
        results = self._results(outputs)

        def launch(keeps_tables_alive: TorchCall = call) -> Any:
            with self.active():
                graph.replay()
            return results

        return launch

"""What the harness needs from the place where a kernel runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from numpy.typing import NDArray

from attnbench.kernels.protocol import Backend, Prepared

Outputs = dict[str, Any]  # a call's output arrays, by name
Collector = Callable[[Any], Outputs]  # finds them, given what the call returned


class Stopwatch(NamedTuple):
    """One kernel call in the form in which it is timed: on a GPU, often a graph."""

    sample: Callable[[], float]  # run it once; return milliseconds
    observe: Callable[
        [Collector], tuple[float, Outputs]
    ]  # the same, with the outputs as they were when the clock stopped


class Device(ABC):
    backend: Backend
    default_cache: str  # "cold" or "warm"
    xp: ModuleType  # numpy or cupy
    processors = 0  # a GPU's multiprocessors, each of which needs work of its own

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Any:
        """A contiguous host array as an array of this device; the same memory on a CPU."""

    @abstractmethod
    def download(self, array: Any) -> NDArray[Any]:
        """An array of this device as a host array; the same memory on a CPU."""

    @abstractmethod
    def synchronise(self) -> None:
        """Wait for the whole device, on every stream."""

    @abstractmethod
    def require_memory(self, size: float, what: str) -> None:
        """Raise TooLargeError unless `size` more bytes fit on the device."""

    @abstractmethod
    def restart_memory_peak(self) -> int | None:
        """Give back what allocators merely cache, and return the bytes in use; None if the system does not say."""

    @abstractmethod
    def memory_peak(self) -> int:
        """The most bytes that were in use since then."""

    def code_bytes(self) -> int:
        """What `memory_peak` leaves out as libraries' code."""
        return 0

    @abstractmethod
    def stopwatch(self, prepared: Prepared, cache: str) -> Stopwatch:
        """With `cache` "cold", the last-level cache is overwritten before each sample."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """For the result record: `device`, and on a GPU `driver` and `cuda`."""

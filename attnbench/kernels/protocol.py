"""What a kernel is. Kernels only compute: timing, checking and counting are the harness's job."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from attnbench.problem.problem import Problem, Tensors

Backend = Literal["cpu", "gpu"]
LONGEST_CALL_SECONDS = 5  # beyond this a kernel is impractical, since a benchmark makes a dozen calls or more


class Prepared(NamedTuple):
    """A kernel made ready for one problem and its tensors."""

    # Reads Q, K and V afresh each time, and returns the output: `tensors.out`, or an array of that shape and type.
    call: Callable[[], Any]
    detail: str = ""  # what was chosen, in a few words: "numba-tile, 64 rows, fill 0.81"
    capturable: bool = False  # on a GPU: neither allocates nor synchronises, so a CUDA graph can hold it
    # The same work on other q, k, v and out with the same shapes and strides. It keeps no tensor alive.
    rerun: Callable[[Any, Any, Any, Any], None] | None = None


class Kernel(ABC):
    name: str
    backend: Backend = "cpu"
    summary: str = ""
    tunables: tuple[str, ...] = ()  # the `--kernel-arg` keys that `prepare` takes

    def unavailable(self) -> str | None:
        """Why this machine cannot run the kernel at all, and what to install."""
        return None

    def unsupported(self, problem: Problem) -> str | None:
        """Why the kernel cannot compute this problem, and the option that would bring it in."""
        return None

    def impractical(self, problem: Problem) -> str | None:
        """Why the kernel is left out unless named: it would take minutes, or too much memory."""
        return None

    def source_digest(self) -> str:
        """A hash that changes whenever the kernel's source, its binary or a library under it does."""
        from attnbench.kernels.digest import class_digest

        return class_digest(type(self))

    @abstractmethod
    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        """Plan and compile, inside `attnbench.stages.stage("plan")` and `stage("compile")`.

        Nothing here may depend on the values in Q, K or V. Raises InputError for a bad tuning value, and
        TooLargeError where memory is short.
        """

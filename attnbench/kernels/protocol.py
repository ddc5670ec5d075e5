"""What a kernel is. Kernels only compute: timing, checking and counting are the harness's job."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from attnbench.problem.dtypes import DTYPES
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

Backend = Literal["cpu", "gpu"]
LONGEST_CALL_SECONDS = 5  # beyond this a kernel is impractical, since a benchmark makes a dozen calls or more


class Prepared(NamedTuple):
    """A kernel made ready for one problem and its tensors."""

    # Reads the inputs afresh each time, and writes the outputs into the tensors. A kernel that makes arrays of its own
    # returns them instead: the array for `out`, or a dict by name, such as {"grad_q": ...}.
    call: Callable[[], Any]
    detail: str = ""  # what was chosen, in a few words: "numba-tile, 64 rows, fill 0.81"
    capturable: bool = False  # on a GPU: neither allocates nor synchronises, so a CUDA graph can hold it


# Binds any tensors of the problem's shapes and type, whatever their strides. It is cheap, keeps no tensor alive, and
# may be called from several threads.
Plan = Callable[[Tensors], Prepared]


class Kernel:
    """A subclass defines `plan` or, if its set-up needs the tensors themselves, `prepare`."""

    name: str
    backend: Backend = "cpu"
    summary: str = ""
    tunables: tuple[str, ...] = ()  # the `--kernel-arg` keys that it takes
    dtypes: Collection[str] = tuple(DTYPES)
    features: Collection[str] = ()  # those of `problem.FEATURES` that it computes
    libraries: tuple[str, ...] = ()  # the modules that shape its speed; their versions go into its hash and its results

    def unavailable(self) -> str | None:
        """Why this machine cannot run the kernel at all, and what to install."""
        return None

    def unsupported(self, problem: Problem) -> str | None:
        """Why the kernel cannot compute a problem whose type and features it takes."""
        return None

    def impractical(self, problem: Problem) -> str | None:
        """Why the kernel is left out unless named: it would take minutes, or too much memory."""
        return None

    def threads_used(self, problem: Problem) -> int:
        """The count to record, where a library under the kernel cannot be held to the problem's."""
        return problem.threads

    def source_digest(self) -> str:
        """A hash that changes whenever the kernel's source, its binary or a library under it does."""
        from attnbench.kernels.digest import class_digest

        return class_digest(type(self), self.libraries)

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        """Plan and compile, inside `attnbench.stages.stage("plan")` and `stage("compile")`.

        Raises InputError for a bad tuning value, and TooLargeError where memory is short.
        """
        raise NotImplementedError(f"{type(self).__name__} must define plan or prepare")

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        """Plan and bind in one step. Nothing here may depend on the values in the tensors."""
        return self.plan(problem, **tuning)(tensors)


def plan_of(kernel: Kernel, problem: Problem, tuning: Mapping[str, Any]) -> Plan:
    """A kernel that defines `prepare` is set up again for each set of tensors."""
    if type(kernel).prepare is Kernel.prepare:
        return kernel.plan(problem, **tuning)
    return partial(kernel.prepare, problem, **tuning)


def why_unsupported(kernel: Kernel, problem: Problem) -> str | None:
    """The one check of what a kernel takes. No problem may reach a kernel without it."""
    if problem.dtype.name not in kernel.dtypes:
        return f"it takes only {', '.join(kernel.dtypes)}; use --dtype"
    if missing := [feature for feature in problem.features if feature not in kernel.features]:
        return f"it does not take {', '.join(missing)}"
    return kernel.unsupported(problem)

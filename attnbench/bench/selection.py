"""Which kernels a case means, on which backends, and why one cannot run."""

from typing import Any

from attnbench.devices.lookup import BACKENDS, get_device, why_unavailable
from attnbench.errors import naming
from attnbench.kernels.protocol import Backend, Kernel, why_unsupported
from attnbench.kernels.registry import find_kernel, kernel_names
from attnbench.measure.progress import announce
from attnbench.problem.case import Case
from attnbench.problem.problem import Problem
from attnbench.results.record import Outcome, skipped


def backends_of(case: Case) -> list[Backend]:
    if case.backend is None:
        return [backend for backend in BACKENDS if why_unavailable(backend) is None]
    with naming(f"--backend {case.backend}"):
        return [get_device(case.backend).backend]


def specs_of(case: Case) -> list[str]:
    """The baseline goes first, so that each other result has its speed-up as soon as it is finished."""
    specs = [spec for spec in (case.baseline, *case.kernel) if spec not in (None, "all")]
    backends = backends_of(case)
    if not case.kernel or "all" in case.kernel:
        announce("finding the kernels", limited=True)
        specs += [name for backend in backends for name in kernel_names(backend)]
    return [spec for spec in dict.fromkeys(map(str, specs)) if spec not in case.excluded]


def is_named(case: Case, spec: str) -> bool:
    return spec == case.baseline or bool({spec, "all"} & set(case.kernel))


def kernels_of(case: Case, spec: str) -> list[Kernel]:
    """The kernel on each of the case's backends or, if it has none of those, on the one where it belongs."""
    wanted = backends_of(case)
    announce("loading", limited=True)

    def on(backends: Any) -> list[Kernel]:
        return [kernel for backend in backends if (kernel := find_kernel(case.source(spec), backend))]

    return on(wanted) or on(BACKENDS)


def why_missing(kernel: Kernel) -> str | None:
    return why_unavailable(kernel.backend) or kernel.unavailable()


def refusal(case: Case, spec: str, kernel: Kernel, problem: Problem) -> Outcome | None:
    if case.backend not in (None, kernel.backend):
        return skipped("unsupported", f"it needs --backend {kernel.backend}")
    if reason := why_missing(kernel):
        return skipped("unavailable", reason)
    if reason := why_unsupported(kernel, problem):
        return skipped("unsupported", reason)
    if not is_named(case, spec) and (reason := kernel.impractical(problem)):
        return skipped("impractical", f"{reason}; --kernel {spec} runs it all the same")
    return None


def list_kernels() -> list[dict[str, Any]]:
    """Every kernel with a name, and whether it can run here."""
    found = [(name, find_kernel(name, backend)) for backend in reversed(BACKENDS) for name in kernel_names(backend)]
    return [
        {"kernel": name, "backend": kernel.backend, "summary": kernel.summary, "reason": why_missing(kernel)}
        | {"tunables": list(kernel.tunables)}
        for name, kernel in found
        if kernel
    ]

"""What the PyTorch peers share: each offers its ways to compute a problem, and the fastest that works is kept."""

import re
import warnings
from abc import abstractmethod
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple

from attnbench.errors import InputError, TooLargeError, UnsupportedError
from attnbench.kernels.peers.bridge import Bridge, Call, CudaBridge
from attnbench.kernels.protocol import LONGEST_CALL_SECONDS, Backend, Kernel, Prepared
from attnbench.problem.dtypes import INT8
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage


class Way(NamedTuple):
    detail: str
    build: Callable[[], Call]  # does the set-up; the call gives a torch tensor
    is_fallback: bool = False  # tried only while no earlier way has worked


class TorchKernel(Kernel):
    as_graph = True  # on a GPU

    def __init__(self, name: str, backend: Backend, summary: str) -> None:
        self.name, self.backend, self.summary = name, backend, summary

    @abstractmethod
    def ways(self, problem: Problem, bridge: Bridge, q: Any, k: Any, v: Any, **tuning: Any) -> list[Way]:
        """The ways worth trying, on torch tensors. One that PyTorch refuses is passed over."""

    def unavailable(self) -> str | None:
        if find_spec("torch") is None:
            return 'PyTorch is not installed: pip install ".[torch]"'
        if self.backend == "gpu" and any(
            found.version.endswith("+cpu") for found in metadata.distributions(name="torch")
        ):
            return "this is PyTorch's CPU build: install one for CUDA"
        return None

    def unsupported(self, problem: Problem) -> str | None:
        return "PyTorch has no int8 attention; use a float --dtype" if problem.dtype == INT8 else None

    def too_slow(self, problem: Problem, scores: int, slowdown: float = 1) -> str | None:
        """A modest guess at the rate, good enough to tell seconds from minutes."""
        flops_per_second = 5e10 * problem.threads if self.backend == "cpu" else 2e13
        if scores * 2 * (problem.d + problem.dv + 32) * slowdown < LONGEST_CALL_SECONDS * flops_per_second:
            return None
        return f"computing {scores:.2g} scores in every call would take minutes"

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        with stage("compile"):
            bridge = Bridge(problem) if self.backend == "cpu" else CudaBridge(problem)
        working: list[tuple[str, Call]] = []
        failures: list[InputError] = []
        with stage("plan"), bridge.active():
            q, k, v = map(bridge.share, tensors[:3])
            for way in self.ways(problem, bridge, q, k, v, **tuning):
                if working and way.is_fallback:
                    continue
                with warnings.catch_warnings(record=True) as remarks:
                    warnings.simplefilter("always")
                    try:
                        call = way.build()
                        with stage("compile"):
                            working.append((way.detail, bridge.launcher(call, self.as_graph)))
                    except Exception as error:
                        failures.append(_refusal(error, remarks))
        if not working:
            raise failures[0]
        with stage("plan"):
            detail, call = working[0] if len(working) == 1 else bridge.fastest(working)
        return Prepared(call, detail)


def _refusal(error: Exception, remarks: list[warnings.WarningMessage]) -> InputError:
    """PyTorch's reason for refusing. Any other error is a fault, and is raised."""
    if isinstance(error, InputError):
        return error
    if not isinstance(error, RuntimeError | ValueError) and not type(error).__module__.startswith("torch"):
        raise error
    message = str(error).strip().partition("\n")[0]
    if "illegal" in message or "device-side assert" in message:  # the CUDA context is lost
        raise error
    if "out of memory" in message or "can't allocate memory" in message:
        return TooLargeError(f"PyTorch: {message[:200]}")
    # SDPA raises "No available kernel", and gives the causes as warnings.
    causes = [re.sub(r"\s*\(Triggered internally.*", "", str(remark.message), flags=re.DOTALL) for remark in remarks]
    causes = [cause for cause in causes if "kernel" in message and not re.search("because:$|runtime disabled", cause)]
    return UnsupportedError(f"PyTorch: {' '.join(dict.fromkeys(causes))[:300] or message[:300]}")

"""What PyTorch's peers share. Their ways work on torch tensors, and a call gives a dict of them by name."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from typing import Any

from attnbench.errors import UnsupportedError
from attnbench.kernels.out_of_memory import as_too_large
from attnbench.kernels.peers.base import Bind, Call, Peer, Way
from attnbench.kernels.peers.bridge import Bridge, CudaBridge
from attnbench.kernels.protocol import Backend
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

# SDPA refuses with a plain RuntimeError, which is also what a fault of ours would raise. Only its words differ.
_SDPA_REFUSAL = re.compile("No available kernel|No viable backend|cuDNN Frontend error|Explicit attn_mask should not")


class TorchPeer(Peer):
    extra, needs = "torch", ("torch",)
    libraries = ("torch", "triton")
    dtypes: tuple[str, ...] = ("fp64", "fp32", "fp16", "bf16")

    def __init__(self, name: str, backend: Backend, summary: str) -> None:
        self.name, self.backend, self.summary = name, backend, summary

    def torch_ways(self, problem: Problem, bridge: Bridge, **tuning: Any) -> list[Way]:
        raise NotImplementedError

    def runs_as_graph(self, problem: Problem) -> bool:
        """On a GPU. Autograd runs a backward pass on the stream of its forward pass, outside any capture."""
        return not problem.backward

    def unavailable(self) -> str | None:
        if (reason := super().unavailable()) or self.backend == "cpu":
            return reason
        is_cpu_build = any(found.version.endswith("+cpu") for found in metadata.distributions(name="torch"))
        return "this is PyTorch's CPU build: install one for CUDA" if is_cpu_build else None

    def wait(self) -> None:
        if self.backend == "gpu":
            sys.modules["cupy"].cuda.Device().synchronize()

    def ways(self, problem: Problem, **tuning: Any) -> list[Way]:
        with stage("compile"):
            bridge = Bridge(problem) if self.backend == "cpu" else CudaBridge(problem)

        def plan(way: Way) -> Bind:
            with bridge.active(), _telling_refusals():
                return partial(bind, way.plan())

        def bind(bind_torch: Bind, tensors: Tensors) -> Call:
            with stage("compile"), bridge.active(), _telling_refusals():
                return bridge.launcher(bind_torch(bridge.share(tensors)), self.runs_as_graph(problem))

        return [way._replace(plan=partial(plan, way)) for way in self.torch_ways(problem, bridge, **tuning)]


@contextmanager
def _telling_refusals() -> Iterator[None]:
    """PyTorch's refusals become UnsupportedError. Any other error is a fault, and is left as it is."""
    with warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        try:
            yield
        except RuntimeError as error:
            message = str(error).strip().partition("\n")[0]
            if _SDPA_REFUSAL.search(message):
                raise UnsupportedError(f"PyTorch: {(_causes(remarks) or message)[:300]}") from error
            if isinstance(error, (NotImplementedError, *_compiler_refusals())):
                raise as_too_large(error) or UnsupportedError(f"PyTorch: {message[:300]}") from error
            raise


def _compiler_refusals() -> list[type]:
    errors = sys.modules.get("torch._dynamo.exc")  # loaded with the compiler
    return [errors.Unsupported, errors.UncapturedHigherOrderOpError, errors.BackendCompilerFailed] if errors else []


def _causes(remarks: list[warnings.WarningMessage]) -> str:
    """SDPA gives its reasons as warnings."""
    causes = [re.sub(r"\s*\(Triggered internally.*", "", str(remark.message), flags=re.DOTALL) for remark in remarks]
    return " ".join(dict.fromkeys(cause for cause in causes if not re.search("because:$|runtime disabled", cause)))

"""The log-sum-exp, sinks and the backward pass of a fused PyTorch operator, through what it saves for autograd.

SDPA shows its log-sum-exp nowhere else. And a backward pass must read the output and the log-sum-exp that it is given,
so those take the place of the saved ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from attnbench.errors import UnsupportedError
from attnbench.kernels.peers.bridge import Bridge, TorchCall
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

Attend = Callable[[Any, Any, Any], Any]  # from q, k and v to the output


class _Graph:
    """One forward pass, recorded for autograd."""

    def __init__(self, torch: Any, attend: Attend, tensors: Tensors) -> None:
        self.saved: list[Any] = []
        saved = self.saved  # the hooks must not hold `self`, or a cycle through the graph would never be freed

        def save(tensor: Any) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        self.inputs = [x.detach().requires_grad_() for x in tensors[:3]]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(save, saved.__getitem__):
            self.out = attend(*self.inputs)
        addresses, (batch, heads, m, _) = [x.data_ptr() for x in saved], self.out.shape
        own = {x.data_ptr() for x in (*self.inputs, self.out)}
        # CUDA's backends may pad the rows, or add an axis of size 1. Outputs are saved after any mask.
        like_lse = [
            x
            for x in saved
            if x.data_ptr() not in own and x.is_floating_point() and x.shape[:2] == (batch, heads)
            if x.shape[3:] in ((), (1,)) and x.ndim > 2 and x.shape[2] >= m
        ]
        if not like_lse or not own <= set(addresses):
            raise UnsupportedError("PyTorch has no fused kernel that works on these tensors in place")
        self.lse = like_lse[-1].flatten(2)[..., :m]
        self.out_index = addresses.index(self.out.data_ptr())


def forward_call(problem: Problem, bridge: Bridge, attend: Attend, tensors: Tensors) -> TorchCall:
    """It gives `lse` too where the problem needs it, which is not to be trusted in a row with no key."""
    if not (problem.lse or problem.sinks):
        return lambda: {"out": attend(tensors.q, tensors.k, tensors.v)}

    def call() -> dict[str, Any]:
        graph = _Graph(bridge.torch, attend, tensors)
        return {"out": graph.out.detach(), "lse": graph.lse.contiguous()}

    return call


def backward_call(bridge: Bridge, attend: Attend, tensors: Tensors, lse_unit: float = 1) -> TorchCall:
    """`lse_unit` turns a natural logarithm into the operator's own. Sinks need nothing: they are in out and lse."""
    torch, graph = bridge.torch, _Graph(bridge.torch, attend, tensors)
    saved_out = graph.saved[graph.out_index]
    if saved_out.stride() == tensors.out.stride():
        graph.saved[graph.out_index] = saved_out = tensors.out
    gradients = partial(torch.autograd.grad, graph.out, graph.inputs, tensors.grad, retain_graph=True)

    def call() -> dict[str, Any]:
        if saved_out is not tensors.out:
            saved_out.copy_(tensors.out)
        graph.lse.copy_((tensors.lse * lse_unit).nan_to_num_(nan=np.nan, neginf=0))  # -inf - -inf would be NaN
        return dict(zip(("grad_q", "grad_k", "grad_v"), gradients(), strict=True))

    return call


def with_sinks(problem: Problem, bridge: Bridge, tensors: Tensors, call: TorchCall) -> TorchCall:
    """A sink only adds to each row's total, so it scales the output afterwards."""
    if problem.backward or not problem.sinks:
        return call
    torch = bridge.torch

    def scaled() -> dict[str, Any]:
        results = call()
        lse = torch.logaddexp(results["lse"], tensors.sinks[:, None])
        out = results["out"].mul_((results["lse"] - lse.clamp_min(torch.finfo(lse.dtype).min)).exp_()[..., None])
        return {"out": out, "lse": lse} if problem.lse else {"out": out}

    return scaled

"""`attention` on tensors, as autograd, autocast and torch.compile expect an operator to behave."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnbench.api.backward import Gradients
from attnbench.api.forward import bind_forward
from attnbench.errors import InputError
from attnbench.pytorch.shortcut import is_transformed, plain_attention
from attnbench.pytorch.tensors import (
    Arguments,
    as_tensors,
    beside_pytorch,
    request_for,
    tensor_backward,
    tensor_forward,
)
from attnbench.torch_compile import outside_graphs


def shortcut(q: Tensor, k: Any, v: Any, mask: Any, causal: bool, scale: float | None) -> Tensor | None:
    if torch.compiler.is_compiling():
        return None
    return plain_attention(q, k, v, mask, "bottom right" if causal else None, scale, enable_gqa=True)


def tensor_attention(arguments: Arguments) -> Any:
    if torch._C._is_any_autocast_enabled():
        arguments.update({name: autocast(arguments[name]) for name in "qkv"})
    if torch.compiler.is_compiling():
        from attnbench.pytorch.compiled import traced_attention

        return traced_attention(arguments)
    return eager_attention(arguments)


def autocast(x: Any) -> Any:
    """As PyTorch's own attention does, leave float64 alone."""
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.dtype is not torch.float64):
        return x
    device = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def require_untransformed() -> None:
    if is_transformed():
        raise InputError("attnbench does not run under torch.jit.trace, make_fx, torch.func or forward-mode autograd")


@outside_graphs
def eager_attention(arguments: Arguments) -> Any:
    require_untransformed()
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()):
        out, lse = _Attention.apply(arguments, *tensors.values())
        return (out, lse) if arguments.get("return_lse") else out
    return tensor_forward(arguments)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: Arguments, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.names = [name for name, x in arguments.items() if isinstance(x, Tensor)]
        ctx.settings = {name: x for name, x in arguments.items() if name not in ctx.names}
        with beside_pytorch(arguments):
            request = request_for(arguments | {"return_lse": True})
            # Autograd notices a tensor that changes before the backward pass. Any other mask or padding is fixed now.
            if ctx.settings.get("mask") is not None and 0 not in request.scores:
                ctx.settings["mask"] = request.masks()
            if "key_padding" in ctx.settings:
                ctx.settings["key_padding"] = request.padding
            out, lse = as_tensors(bind_forward(request, keep_layout=True)())
        ctx.save_for_backward(out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        needed = [name for name, needs in zip(ctx.names, ctx.needs_input_grad[1:], strict=True) if needs]
        arguments = ctx.settings | dict(zip(ctx.names, tensors, strict=True))
        found = input_gradients(tensor_backward, arguments, needed, grad, grad_lse, out, lse)
        if torch.is_grad_enabled():  # as it is under create_graph=True
            found = {name: _NoSecondDerivative.apply(x, grad, grad_lse, *tensors) for name, x in found.items()}
        return None, *map(found.get, ctx.names)


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to all that it came from. With `once_differentiable`, most second derivatives would be zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise InputError("attnbench's attention has no second derivative")


def input_gradients(
    backward: Callable[..., Gradients],
    arguments: Arguments,
    needed: list[str],
    grad: Tensor | None,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
) -> dict[str, Tensor]:
    """By name. `backward` is called like `tensor_backward`."""
    if other := [name for name in needed if name not in Gradients._fields]:
        raise InputError(f"attention has no gradient for {other[0]}: detach it")
    terms, found = [name for name in needed if name not in ("q", "k", "v")], {}
    if grad is not None:
        gradients = backward(arguments, grad, out, lse, terms)
        found = {name: getattr(gradients, name) for name in needed}
    if grad_lse is not None:
        # A score's gradient is p * (grad . v - grad . out). With v = 0 and out = -1 that is p * grad, as for the lse.
        v, grad = arguments["v"], grad_lse[..., None].to(out.dtype)
        gradients = backward(arguments | {"v": v.new_zeros(*v.shape[:-1], 1)}, grad, -torch.ones_like(grad), lse, terms)
        found |= {name: found.get(name, 0) + getattr(gradients, name) for name in needed if name != "v"}
    return found

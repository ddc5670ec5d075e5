"""`attention` as a pair of custom operators, which torch.compile keeps whole in its graphs.

An operator takes only tensors and plain values, so the other arguments travel as JSON, with a digest for each Mask.
"""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from attnbench.api.backward import Gradients
from attnbench.masks.mask import Mask
from attnbench.pytorch.autograd import eager_attention, input_gradients
from attnbench.pytorch.tensors import Arguments, tensor_backward, tensor_forward

_masks: dict[str, Mask] = {}  # of compiled graphs, which may run at any time


def traced_attention(arguments: Arguments) -> Any:
    tensors, settings = {}, {}
    for name, x in arguments.items():
        if isinstance(x, (Tensor, np.ndarray)):
            tensors[name] = torch.as_tensor(x)
        elif isinstance(x, (bool, int, float)):
            settings[name] = guard_scalar(x)
        elif x is None or isinstance(x, (str, dict)):
            settings[name] = x
        elif isinstance(x, Mask):
            settings[name] = {"digest": _register(x)}
        else:  # a list, a function or a kernel
            return eager_attention(arguments)
    return_lse = bool(arguments.get("return_lse"))
    settings["return_lse"] = return_lse or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()))
    out, lse = _attention(list(tensors.values()), _encode(list(tensors), settings, return_lse))
    return (out, lse) if return_lse else out


@torch.compiler.assume_constant_result
def _register(mask: Mask) -> str:
    _masks.setdefault(mask.digest, mask)
    return mask.digest


@torch.compiler.assume_constant_result
def _encode(names: list[str], settings: dict[str, Any], lse_is_used: bool) -> str:
    return json.dumps([names, settings, lse_is_used])


def _decode(tensors: list[Tensor], encoded: str) -> Arguments:
    names, settings, _ = json.loads(encoded)
    if isinstance(settings.get("mask"), dict):
        settings["mask"] = _masks[settings["mask"]["digest"]]
    return settings | dict(zip(names, tensors, strict=True))


@torch.library.custom_op("attnbench::attention", mutates_args=())
def _attention(tensors: list[Tensor], encoded: str) -> tuple[Tensor, Tensor]:
    """The output, and the lse or else an empty tensor."""
    arguments = _decode(tensors, encoded)
    results = tensor_forward(arguments, keep_layout=False)
    return results if arguments["return_lse"] else (results, results.new_empty(0))


@_attention.register_fake
def _(tensors: list[Tensor], encoded: str) -> tuple[Tensor, Tensor]:
    arguments = _decode(tensors, encoded)
    q, rows = arguments["q"], arguments["q"].shape[:-1]
    lse = q.new_empty(rows, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(*rows, arguments["v"].shape[-1]), lse if arguments["return_lse"] else q.new_empty(0)


@torch.library.custom_op("attnbench::attention_backward", mutates_args=())
def _backward(tensors: list[Tensor], encoded: str, grad: Tensor, out: Tensor, lse: Tensor, terms: str) -> list[Tensor]:
    """The gradients of q, k, v and the terms named."""
    gradients = tensor_backward(_decode(tensors, encoded), grad, out, lse, terms.split(), keep_layout=False)
    return [getattr(gradients, name) for name in ("q", "k", "v", *terms.split())]


@_backward.register_fake
def _(tensors: list[Tensor], encoded: str, grad: Tensor, out: Tensor, lse: Tensor, terms: str) -> list[Tensor]:
    arguments = _decode(tensors, encoded)
    return [arguments[name].new_empty(arguments[name].shape) for name in ("q", "k", "v", *terms.split())]


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.encoded = inputs
    ctx.save_for_backward(*output, *tensors)


def _differentiate(ctx: Any, grad: Tensor, grad_lse: Tensor) -> tuple[list[Tensor | None], None]:
    (names, _, lse_is_used), (out, lse, *tensors) = json.loads(ctx.encoded), ctx.saved_tensors

    def backward(arguments: Arguments, grad: Tensor, out: Tensor, lse: Tensor, terms: list[str]) -> Gradients:
        found = _backward([arguments[name] for name in names], ctx.encoded, grad, out, lse, " ".join(terms))
        return Gradients(**dict(zip(("q", "k", "v", *terms), found, strict=True)))

    needed = [name for name, needs in zip(names, ctx.needs_input_grad[0], strict=True) if needs]
    arguments = dict(zip(names, tensors, strict=True))
    found = input_gradients(backward, arguments, needed, grad, grad_lse if lse_is_used else None, out, lse)
    return [found.get(name) for name in names], None


_attention.register_autograd(_differentiate, setup_context=_save)

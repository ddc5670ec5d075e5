"""Sending a model's calls of PyTorch's attention elsewhere, for the length of a `with` block.

The function's name is rebound, in PyTorch and in every module that imported it. A TorchFunctionMode would see each
tensor operation of the model, and that costs more than attention does while generating.
"""

import sys
import threading
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnbench.errors import InputError
from attnbench.pytorch.sdpa import scaled_dot_product_attention

_NAME = "scaled_dot_product_attention"
_pytorch_attention = torch.nn.functional.scaled_dot_product_attention
_open: list["Redirect"] = []  # the innermost comes last
_lock = threading.Lock()

Call = tuple[Any, ...]  # all the arguments of the function, in order


class Redirect:
    """While the block is open, it gets the calls of every thread."""

    def __enter__(self) -> Self:
        with _lock:
            _open.append(self)
            _rebind(_pytorch_attention, _redirected)
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _open.remove(self)
            if not _open:
                _rebind(_redirected, _pytorch_attention)

    def attend(self, call: Call, outer: list["Redirect"]) -> Tensor:
        """`outer` holds the blocks around this one. It is a copy, since other threads may close them meanwhile."""
        raise NotImplementedError


def pass_on(call: Call, blocks: list[Redirect]) -> Tensor:
    """To the innermost of these blocks, or else to PyTorch."""
    if blocks:
        return blocks[-1].attend(call, blocks[:-1])
    if is_compiling() or not torch.overrides.has_torch_function(call[:4]):
        return _in_pytorch(call)
    # Subclasses of Tensor, such as CausalBias, recognise the function by comparing it with what its name holds.
    setattr(torch.nn.functional, _NAME, _pytorch_attention)
    try:
        return _in_pytorch(call)
    finally:
        with _lock:
            setattr(torch.nn.functional, _NAME, _redirected if _open else _pytorch_attention)


def _redirected(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return pass_on((query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa), _open[:])


def _in_pytorch(call: Call) -> Tensor:
    return _pytorch_attention(*call[:6], scale=call[6], enable_gqa=call[7])


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        # Of PyTorch's own names only the public one changes, since its compiler knows the function by the others.
        if type(module) is ModuleType and vars(module).get(_NAME) is old and module is not torch._C._nn:
            setattr(module, _NAME, new)


class use_attnbench(Redirect):
    """Inside this block, `scaled_dot_product_attention` runs on attnbench's kernels.

    A call that they cannot do goes to PyTorch. `taken` and `passed_on` count the two kinds, outside compiled code,
    and `reasons` says why calls were passed on.
    """

    def __init__(self) -> None:
        self.taken = self.passed_on = 0
        self.reasons: set[str] = set()

    def attend(self, call: Call, outer: list[Redirect]) -> Tensor:
        try:
            out = scaled_dot_product_attention(*call)
        except InputError as refusal:
            if not is_compiling():  # a count that changes would have every call compiled again
                self.passed_on += 1
                self.reasons.add(str(refusal))
        else:
            if not is_compiling():
                self.taken += 1
            return out
        return pass_on(call, outer)

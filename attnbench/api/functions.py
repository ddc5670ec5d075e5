"""`attention`, `prepare` and `attention_backward`."""

from collections.abc import Callable, Collection
from typing import Any, TypedDict, Unpack

import numpy as np

from attnbench.api.arrays import is_tensor
from attnbench.api.backward import Gradients, gradients
from attnbench.api.forward import bind_forward
from attnbench.api.request import Request
from attnbench.kernels.registry import KernelSpec


class Options(TypedDict, total=False):
    """The keyword arguments, which `attention` explains."""

    bias: Any
    edge_bias: Any
    alibi: Any
    softcap: float | None
    sinks: Any
    return_lse: bool
    threads: int | None
    kernel_args: dict[str, Any] | None
    out_scale: float | None


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    key_padding: Any = None,
    scale: float | None = None,
    kernel: KernelSpec = "auto",
    **options: Unpack[Options],
) -> Any:
    """`softmax(scale * q k^T, over the mask's entries) v`, as a new array. With tensors it is differentiable.

    q, k, v: NumPy arrays, CuPy arrays or PyTorch tensors of one type, (batch, heads, length, d) or without the leading
        axes. For int8, pass `quantise(x)` for each; the output is then `Quantised` too.
    mask: anything that `load_mask` takes, a list of those with one for each head, or booleans that broadcast to
        (batch, heads, m, n). None attends to every key.
    causal: keep only `key <= query + n - m`.
    key_padding: (batch, n) booleans, true for a key to ignore.
    bias: floats that broadcast to (batch, heads, m, n), added to the scores.
    edge_bias: (entries,) or (heads, entries), added to the scores in the order of `mask.to_scipy()`.
    alibi: True for ALiBi with the usual slopes, or (heads,) slopes.
    softcap: scores become `softcap * tanh(score / softcap)` before anything is added.
    sinks: (heads,) logits that join each row's softmax and have no value.
    return_lse: return `(out, lse)`, with the natural log of each row's softmax denominator.
    threads, kernel_args: the thread count, and the kernel's tuning values.
    out_scale: the scale of an int8 output, which is otherwise calibrated.
    """
    if type(q) is not np.ndarray and is_tensor(q):
        from attnbench.pytorch.autograd import shortcut, tensor_attention

        is_plain = key_padding is None and kernel == "auto" and not options
        if is_plain and (out := shortcut(q, k, v, mask, causal, scale)) is not None:
            return out
        return tensor_attention(_named(q, k, v, mask, causal, key_padding, scale, kernel) | options)
    return bind_forward(Request(q, k, v, mask, causal, key_padding, scale, kernel, **options))()


def prepare(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    key_padding: Any = None,
    scale: float | None = None,
    kernel: KernelSpec = "auto",
    **options: Unpack[Options],
) -> Callable[[], Any]:
    """Plan and compile `attention` once.

    The call that this returns reads q, k, v and the terms afresh, and overwrites its last output. Autograd does not
    see it.
    """
    if is_tensor(q):
        from attnbench.pytorch.tensors import tensor_prepare

        return tensor_prepare(_named(q, k, v, mask, causal, key_padding, scale, kernel) | options)
    return bind_forward(Request(q, k, v, mask, causal, key_padding, scale, kernel, **options), once=False)


def attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    mask: Any = None,
    causal: bool = False,
    key_padding: Any = None,
    scale: float | None = None,
    kernel: KernelSpec = "auto",
    *,
    term_gradients: Collection[str] | None = None,
    **options: Unpack[Options],
) -> Gradients:
    """The gradients of `attention`'s inputs, given `grad`, the gradient of its output.

    out, lse: what `attention` returned with `return_lse=True`. The other arguments must be those of that call.
    term_gradients: which of "bias", "edge_bias" and "sinks" get a gradient. By default, all that are given do.
    """
    if is_tensor(q):
        from attnbench.pytorch.tensors import tensor_backward

        arguments = _named(q, k, v, mask, causal, key_padding, scale, kernel) | options
        return tensor_backward(arguments, grad, out, lse, term_gradients)
    request = Request(q, k, v, mask, causal, key_padding, scale, kernel, **options)
    return gradients(request, grad, out, lse, term_gradients)


def _named(*arguments: Any) -> dict[str, Any]:
    return dict(zip(("q", "k", "v", "mask", "causal", "key_padding", "scale", "kernel"), arguments, strict=True))

"""PyTorch's `scaled_dot_product_attention`, in terms of `attention`."""

import math

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnbench.api.masks import broadcasts
from attnbench.errors import InputError
from attnbench.pytorch.additive import split_additive
from attnbench.pytorch.autograd import autocast, require_untransformed, tensor_attention
from attnbench.pytorch.shortcut import are_plain, plain_attention
from attnbench.pytorch.tensors import Arguments


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on attnbench's kernels.

    Raises InputError for a call that they cannot do, such as one with dropout.
    """
    if not (dropout_p or is_compiling()):
        out = plain_attention(query, key, value, attn_mask, "top left" if is_causal else None, scale, enable_gqa)
        if out is not None:
            return out
    arguments, shape = translate(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    out = tensor_attention(arguments)
    return out if len(shape) == 4 else out.reshape(shape)


def translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Arguments, tuple[int, ...]]:
    """The arguments of the equal call of `attention`, whose tensors have four axes, and the shape of the result."""
    if dropout_p:
        raise InputError(f"attnbench has no dropout, so dropout_p must be 0, not {dropout_p}")
    is_exporting = is_compiling() and not torch.compiler.is_dynamo_compiling()  # with fake tensors
    if not (is_exporting or are_plain(query, key, value, attn_mask)):
        raise InputError("attnbench takes plain dense tensors, not nested or sparse ones or a subclass of Tensor")
    if not is_compiling():
        require_untransformed()
    if min(query.ndim, key.ndim, value.ndim) < 2 or not query.is_floating_point():
        raise InputError("query, key and value must be floats with at least two axes")
    leading, kv_heads = _leading_axes(query, key, value, enable_gqa)
    (m, n), kv_leading = (query.shape[-2], key.shape[-2]), (*leading[:-1], kv_heads)
    q, k, v = _with_four_axes(query, leading), _with_four_axes(key, kv_leading), _with_four_axes(value, kv_leading)

    mask = None if attn_mask is None else _checked_mask(attn_mask, query, (*leading, m, n))
    # PyTorch's triangle starts at the top left, and attnbench's ends at the bottom right. They agree on a square.
    if is_causal and n > m:
        k, v, mask = k[:, :, :m], v[:, :, :m], None if mask is None else mask[..., :m]
    if mask is None or mask.dtype is torch.bool:
        bias = None
    else:
        # Which rows hold only the type's minimum depends on the triangle too, so the kernel must judge that.
        mask, bias = (None, mask) if is_causal else split_additive(mask)
    if is_causal and n < m:
        triangle = torch.ones(m, n, dtype=torch.bool, device=q.device).tril()
        mask, is_causal = triangle if mask is None else mask & triangle, False
    arguments = {"q": q, "k": k, "v": v, "mask": mask, "bias": bias, "causal": is_causal, "scale": scale}
    return arguments, (*leading, m, v.shape[3])


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[tuple[int, ...], int]:
    """The result's axes before the last two, and the number of KV heads."""
    shapes = [x.shape[:-2] for x in (query, key, value)]
    heads, k_heads, v_heads = (shape[-1] if shape else 1 for shape in shapes)
    if enable_gqa and k_heads and v_heads:
        if heads % k_heads or heads % v_heads:
            raise InputError(f"the heads of key and value ({k_heads} and {v_heads}) must divide query's ({heads})")
        shapes[1:] = [(*shape[:-1], heads) if shape else shape for shape in shapes[1:]]
    try:
        leading = shapes[0] if shapes[0] == shapes[1] == shapes[2] else torch.broadcast_shapes(*shapes)
    except RuntimeError:
        found = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise InputError(
            f"the leading axes of query, key and value must broadcast, and those of {found} do not; "
            "for fewer heads in key and value, pass enable_gqa=True"
        ) from None
    return leading, k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)


def _with_four_axes(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    """Broadcast `x` to these leading axes, and join all of them but the heads into one."""
    if len(leading) == 2 and x.shape[:-2] == leading:
        return x
    heads = leading[-1] if leading else 1
    if x.ndim > 2 and 1 < x.shape[-3] < heads:  # key and value are grouped differently
        x = x.repeat_interleave(heads // x.shape[-3], dim=-3)
    return x.expand(*leading[:-1], heads, -1, -1).reshape(math.prod(leading[:-1]), heads, *x.shape[-2:])


def _checked_mask(mask: Tensor, query: Tensor, scores: tuple[int, ...]) -> Tensor:
    if mask.dtype not in (torch.bool, torch.float32, query.dtype) and autocast(mask).dtype != autocast(query).dtype:
        raise InputError(f"attn_mask must be booleans, float32 or of query's type, {query.dtype}, not {mask.dtype}")
    if not mask.ndim or not broadcasts(mask.shape, scores):
        raise InputError(f"attn_mask must broadcast to {scores}, but its shape is {tuple(mask.shape)}")
    if len(scores) <= 4:
        return mask
    return _with_four_axes(mask, (*scores[:-3], mask.shape[-3] if mask.ndim > 2 else 1))

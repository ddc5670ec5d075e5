"""The commonest call of attention on CPU tensors, straight from the tensors' addresses to the kernels.

While a model generates, a whole call takes less time than turning its tensors into arrays would. So a call with no
gradient, no broadcasting and no additive mask skips the API. Any other call, good or bad, is left to the API.
"""

import math
import struct
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnbench.api.masks import broadcasts
from attnbench.kernels.cpu.arguments import LOG2_E, pack_call
from attnbench.kernels.cpu.direct.choice import Launch
from attnbench.kernels.cpu.direct.launch import find_launch, run_launch
from attnbench.pytorch.tensors import OnPytorchThreads, default_tensor_threads

_DTYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_START = struct.Struct("5q")  # of the block of arguments: `spoiled`, and the addresses of q, k, v and the output
_PLAIN = Tensor, torch.nn.Parameter
_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE

Axes = tuple[int, ...]
Causal = Literal["top left", "bottom right"] | None  # the corner that the triangle is aligned with


def are_plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if type(x) not in _PLAIN or x.is_nested or x.layout is not torch.strided:
            return False
    return True


def is_transformed() -> bool:
    """Whether something follows each tensor operation, and would miss ours."""
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        return True
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: Causal, scale: float | None, enable_gqa: bool
) -> Tensor | None:
    """None for a call that is not plain."""
    if not are_plain(q, k, v, mask) or is_transformed() or not (scale is None or type(scale) is float):
        return None
    if not (q.is_cpu and k.is_cpu and v.is_cpu and (dtype := q.dtype) is k.dtype is v.dtype):
        return None
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return None
    if torch._C._is_any_autocast_enabled() or not (mask is None or (mask.dtype is torch.bool and mask.is_cpu)):
        return None
    out = torch.empty_like(q)
    strides = q.stride() + k.stride() + v.stride() + out.stride()
    keep = None if mask is None else (mask.data_ptr(), mask.shape, mask.stride())
    threads = default_tensor_threads()
    found = _launch_for(q.shape, k.shape, v.shape, strides, dtype, keep, causal, scale, enable_gqa, threads)
    if found is None:
        return None
    launch, rest = found
    fields = _START.pack(0, q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr()) + rest
    if launch.threads == 1:
        run_launch(launch, fields)
    else:
        with OnPytorchThreads():
            run_launch(launch, fields)
    return out


@lru_cache(maxsize=8)
def _launch_for(
    q_shape: Axes,
    k_shape: Axes,
    v_shape: Axes,
    strides: Axes,
    dtype: torch.dtype,
    keep: tuple[int, Axes, Axes] | None,
    causal: Causal,
    scale: float | None,
    enable_gqa: bool,
    threads: int,
) -> tuple[Launch, bytes] | None:
    """Kept for the model's other layers. The bytes are the block of arguments, without its start."""
    if not (len(q_shape) == len(k_shape) == 4 and v_shape == k_shape and all(q_shape) and all(k_shape)):
        return None
    (batch, heads, m, d), (k_batch, kv_heads, n, k_channels) = q_shape, k_shape
    if k_batch != batch or k_channels != d or (heads % kv_heads if enable_gqa else heads != kv_heads):
        return None
    scale = d**-0.5 if scale is None else scale
    if dtype not in _DTYPES or strides[3::4] != (1, 1, 1, 1) or not math.isfinite(scale):
        return None
    if keep and not (
        len(shape := keep[1]) == 4 and shape[3] == n and keep[2][3] == 1 and broadcasts(shape, (batch, heads, m, n))
    ):
        return None
    high = {None: n, "top left": 1, "bottom right": n - m + 1}[causal]
    launch, rest = find_launch(_DTYPES[dtype], (), q_shape, k_shape, -m, high, keep, threads)
    fields = pack_call(0, 0, 0, 0, 0, *(dtype.itemsize * x for x in strides), 0, 0, 0, scale * LOG2_E, 1.0)
    return launch and (launch, fields[_START.size :] + rest)

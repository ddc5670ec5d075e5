"""`scaled_dot_product_attention`, with its own choice of backend or held to one."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import TooLargeError
from attnbench.kernels.peers.base import TorchKernel, Way
from attnbench.kernels.peers.bridge import Bridge, Call
from attnbench.kernels.protocol import Backend
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.problem.dtypes import BF16, FP16, FP64
from attnbench.problem.problem import Problem

_BIAS_ALIGNMENT = 16  # otherwise the memory-efficient backend pads a copy of the bias in every call


class _Part(NamedTuple):
    """Batch items that need no mask, or only `is_causal`, once the keys that they do not use are taken away."""

    items: slice
    keys: NDArray[np.int64]
    is_causal: bool


class SdpaKernel(TorchKernel):
    def __init__(self, name: str, backend: Backend, summary: str, method: str | None = None) -> None:
        super().__init__(name, backend, summary)
        self.method = method  # a member of SDPBackend

    def unsupported(self, problem: Problem) -> str | None:
        if reason := super().unsupported(problem):
            return reason
        if self.method == "FLASH_ATTENTION" and problem.d != problem.dv:
            return "FlashAttention needs --dv equal to --d"
        if self.backend == "cpu" or self.method is None:
            return None
        if self.method == "EFFICIENT_ATTENTION":
            return "it has no fp64; use --dtype fp32" if problem.dtype == FP64 else None
        if problem.dtype not in (FP16, BF16):
            return "it needs --dtype fp16 or bf16"
        if self.method == "FLASH_ATTENTION" and not (_parts(problem) or _is_lower_right(problem)):
            return "FlashAttention takes no mask but a dense or a causal one"
        return None

    def impractical(self, problem: Problem) -> str | None:
        if self.backend == "cpu" and self.method:
            return "on a CPU it is the kernel that torch-sdpa runs"
        scores = problem.batch * problem.heads * problem.m * problem.n
        if reason := self.too_slow(problem, scores):
            return reason
        try:
            if not _parts(problem) and not (self.backend == "gpu" and _is_lower_right(problem)):
                require_memory(_bias_bytes(problem), "a dense mask")
            if self.backend == "cpu":
                require_memory(_unfused_bytes(problem), "holding all the scores")
        except TooLargeError as error:
            return str(error)
        return None

    def ways(self, problem: Problem, bridge: Bridge, q: Any, k: Any, v: Any, **tuning: Any) -> list[Way]:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention

        bridge.require_memory(_unfused_bytes(problem), "holding all the scores")
        backend = partial(sdpa_kernel, getattr(SDPBackend, self.method)) if self.method else nullcontext

        def attend(q: Any, k: Any, v: Any, **masking: Any) -> Any:
            with backend():
                return scaled_dot_product_attention(
                    q, k, v, scale=problem.scale, enable_gqa=problem.group > 1, **masking
                )

        def lower_right() -> Call:
            from torch.nn.attention.bias import causal_lower_right

            return partial(attend, q, k, v, attn_mask=causal_lower_right(problem.m, problem.n))

        biased = partial(_biased, problem, bridge, partial(attend, q, k, v), q.dtype)
        if parts := _parts(problem):
            detail = "is_causal" if any(part.is_causal for part in parts) else "no mask"
            unmasked = partial(_unmasked, parts, bridge, attend, q, k, v)
            if len(parts) == 1 and len(parts[0].keys) == problem.n:
                return [Way(detail, unmasked)]
            is_cheap = _bias_bytes(problem) < 1 << 28
            return [Way(f"unused keys dropped, {detail}", unmasked), Way("additive mask", biased, not is_cheap)]
        if self.backend == "gpu" and _is_lower_right(problem):
            return [Way("causal_lower_right", lower_right), Way("additive mask", biased, is_fallback=True)]
        return [Way("additive mask", biased)]


def _parts(problem: Problem) -> list[_Part]:
    """Empty where some batch item does need a mask."""
    if len({mask.digest for mask in problem.distinct_masks}) > 1:
        return []
    mask, padding = problem.masks[0], _distinct_padding(problem)
    from_first_key = not mask.starts.any()
    parts = []
    for item, padded in enumerate(padding):
        keys, degrees = np.flatnonzero((mask.key_degrees > 0) & ~padded), mask.degrees_without(padded)
        is_causal = not (degrees == len(keys)).all()
        if is_causal and not (from_first_key and (degrees == np.arange(1, problem.m + 1).clip(max=len(keys))).all()):
            return []
        parts.append(_Part(slice(item, item + 1) if len(padding) > 1 else slice(None), keys, is_causal))
    return parts


def _distinct_padding(problem: Problem) -> NDArray[np.bool_]:
    """One row where all batch items have the same."""
    padding = np.zeros((1, problem.n), bool) if problem.key_padding is None else problem.key_padding
    return padding[:1] if (padding == padding[0]).all() else padding


def _is_lower_right(problem: Problem) -> bool:
    m, n = problem.m, problem.n
    triangle = Mask.from_ranges((m, n), 0, n).causal().digest
    return m < n and not _distinct_padding(problem).any() and all(x.digest == triangle for x in problem.distinct_masks)


def _unmasked(parts: list[_Part], bridge: Bridge, attend: Any, q: Any, k: Any, v: Any) -> Call:
    def of_part(part: _Part) -> Call:
        queries, keys, values = q[part.items], k[part.items], v[part.items]
        if not len(part.keys):
            return partial(queries.new_zeros, (*queries.shape[:3], v.shape[3]))
        if part.keys[-1] - part.keys[0] < len(part.keys):
            kept = slice(int(part.keys[0]), int(part.keys[-1]) + 1)
            return partial(attend, queries, keys[:, :, kept], values[:, :, kept], is_causal=part.is_causal)
        index = bridge.table(part.keys)
        return lambda: attend(
            queries, keys.index_select(2, index), values.index_select(2, index), is_causal=part.is_causal
        )

    calls = [of_part(part) for part in parts]
    return calls[0] if len(calls) == 1 else lambda: bridge.torch.cat([call() for call in calls])


def _bias_shape(problem: Problem) -> tuple[int, int, int, int]:
    """Each axis along which nothing differs is broadcast."""
    same_rows = all(np.isin(mask.key_degrees, (0, problem.m)).all() for mask in problem.distinct_masks)
    heads = problem.heads if len(problem.distinct_masks) > 1 else 1
    return len(_distinct_padding(problem)), heads, 1 if same_rows else problem.m, problem.n


def _bias_bytes(problem: Problem) -> int:
    items, heads, rows, n = _bias_shape(problem)
    return (items * heads * problem.dtype.stored.itemsize + 2) * rows * n


def _unfused_bytes(problem: Problem) -> int:
    """Where dv differs from d, the CPU has only the textbook method."""
    scores = problem.batch * problem.heads * problem.m * problem.n
    return 0 if problem.d == problem.dv else 3 * scores * problem.dtype.summed.itemsize


def _biased(problem: Problem, bridge: Bridge, attend: Any, dtype: Any) -> Call:
    items, heads, rows, n = _bias_shape(problem)
    bridge.require_memory(_bias_bytes(problem), f"a dense {problem.m:,} x {n:,} mask")
    padding = _distinct_padding(problem)
    pitch = -(-n // _BIAS_ALIGNMENT) * _BIAS_ALIGNMENT
    bias = bridge.torch.zeros((items, heads, rows, pitch), dtype=dtype, device=bridge.device)[..., :n]
    empty = np.zeros((items, heads, problem.m, 1), bool)
    for head in range(heads):
        mask = problem.mask_of(head)
        bias[:, head].masked_fill_(bridge.table(~mask.slice_rows(0, rows).to_dense()), -np.inf)
        empty[:, head, :, 0] = [mask.degrees_without(padded) == 0 for padded in padding]
    if padding.any():
        bias.masked_fill_(bridge.table(padding[:, None, None].copy()), -np.inf)
    if bridge.device == "cpu" or not empty.any():
        return partial(attend, attn_mask=bias)
    blank = bridge.table(empty)  # not every CUDA backend gives zeros for a row with no key
    return lambda: attend(attn_mask=bias).masked_fill_(blank, 0)


_OWN_CHOICE = "PyTorch's scaled_dot_product_attention, with its own choice of backend"
CPU_SDPA = SdpaKernel("torch-sdpa", "cpu", _OWN_CHOICE)
GPU_SDPA = SdpaKernel("torch-sdpa", "gpu", _OWN_CHOICE)
CPU_FLASH = SdpaKernel("torch-flash", "cpu", "PyTorch's SDPA, held to its fused CPU kernel", "FLASH_ATTENTION")
GPU_FLASH = SdpaKernel("torch-flash", "gpu", "PyTorch's SDPA, held to FlashAttention", "FLASH_ATTENTION")
GPU_CUDNN = SdpaKernel("torch-cudnn", "gpu", "PyTorch's SDPA, held to cuDNN", "CUDNN_ATTENTION")
GPU_EFFICIENT = SdpaKernel("torch-efficient", "gpu", "PyTorch's SDPA, held to memory-efficient", "EFFICIENT_ATTENTION")

"""`scaled_dot_product_attention`, with its own choice of backend or held to one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from attnbench.errors import UnsupportedError
from attnbench.kernels.impractical import too_large
from attnbench.kernels.peers.additive import AdditiveMask, additive_bytes, has_additive_terms
from attnbench.kernels.peers.base import Bind, Way
from attnbench.kernels.peers.bridge import Bridge, TorchCall
from attnbench.kernels.peers.fused import backward_call, forward_call, with_sinks
from attnbench.kernels.peers.mask_forms import (
    UnmaskedItems,
    causal_window,
    describe_unmasked,
    is_table_cheap,
    is_within_triangle,
    unmasked_items,
    uses_every_key,
)
from attnbench.kernels.peers.torch_base import TorchPeer
from attnbench.kernels.protocol import Backend
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_GPU_DTYPES = {
    "FLASH_ATTENTION": ("fp16", "bf16"),
    "CUDNN_ATTENTION": ("fp16", "bf16"),
    "EFFICIENT_ATTENTION": ("fp32", "fp16", "bf16"),
}


class SdpaPeer(TorchPeer):
    features = ("item_masks", "bias", "edge_bias", "alibi", "sinks", "lse", "backward")

    def __init__(self, name: str, backend: Backend, summary: str, method: str | None = None) -> None:
        super().__init__(name, backend, summary)
        self.method = method  # a member of SDPBackend
        if backend == "gpu" and method:
            self.dtypes = _GPU_DTYPES[method]

    def unsupported(self, problem: Problem) -> str | None:
        is_flash = self.method == "FLASH_ATTENTION"
        if problem.d != problem.dv and is_flash:
            return "FlashAttention needs --dv equal to --d"
        if problem.d != problem.dv and self.backend == "cpu" and (problem.lse or problem.sinks or problem.backward):
            return "on a CPU, PyTorch's lse, sinks and fused backward pass need --dv equal to --d"
        if is_flash and self.backend == "gpu" and self._needs_table(problem):
            return "FlashAttention takes no bias, and no mask but a dense or a causal one"
        return None

    def impractical(self, problem: Problem) -> str | None:
        if self.backend == "cpu" and self.method:
            return "on a CPU it is the kernel that torch-sdpa runs"
        if reason := self.too_slow(problem, problem.batch * problem.heads * problem.m * problem.n):
            return reason
        table = additive_bytes(problem) if self._needs_table(problem) else 0
        if reason := too_large(lambda: require_memory(table, "a dense mask")):
            return reason
        unfused = _unfused_bytes(problem) if self.backend == "cpu" else 0
        return too_large(lambda: require_memory(unfused, "holding all the scores"))

    def runs_as_graph(self, problem: Problem) -> bool:
        return super().runs_as_graph(problem) and not problem.alibi  # whose slopes are compared on the host

    def _needs_table(self, problem: Problem) -> bool:
        return has_additive_terms(problem) or not (unmasked_items(problem) or self._is_lower_right(problem))

    def _is_lower_right(self, problem: Problem) -> bool:
        return self.backend == "gpu" and problem.m < problem.n and causal_window(problem) == problem.n

    def torch_ways(self, problem: Problem, bridge: Bridge, **tuning: Any) -> list[Way]:
        bridge.require_memory(_unfused_bytes(problem), "holding all the scores")
        sdpa, parts = _Sdpa(problem, bridge, self.method), unmasked_items(problem)
        is_whole = uses_every_key(problem, parts)
        direct = []
        if not has_additive_terms(problem) and parts:
            direct = [Way(describe_unmasked(problem, parts), partial(sdpa.unmasked, parts))]
            if is_whole:
                return direct
        elif not has_additive_terms(problem) and self._is_lower_right(problem):
            direct = [Way("causal_lower_right", sdpa.lower_right)]
        elif is_whole and _takes_bias_as_given(problem, bridge):
            detail = "the bias as given, is_causal" if parts[0].is_causal else "the bias as given"
            direct = [Way(detail, partial(sdpa.bias_as_given, parts[0].is_causal))]
        is_fallback = bool(direct) and (is_whole or not is_table_cheap(problem))
        table = Way("additive mask", partial(sdpa.additive, False), is_fallback)
        if not is_within_triangle(problem):
            return [*direct, table]
        causal_table = Way("additive mask, is_causal", partial(sdpa.additive, True), is_fallback)
        return [*direct, causal_table, table._replace(is_fallback=True)]


def _unfused_bytes(problem: Problem) -> int:
    """Where dv differs from d, the CPU has only the textbook method."""
    scores = problem.batch * problem.heads * problem.m * problem.n
    return 0 if problem.d == problem.dv else 3 * scores * problem.dtype.summed.itemsize


def _takes_bias_as_given(problem: Problem, bridge: Bridge) -> bool:
    """Not where lse is wanted, since then the rows that the bias and the mask leave empty have to be found."""
    if not problem.bias or problem.edge_bias or problem.alibi or (problem.lse and not problem.backward):
        return False
    # A GPU needs Q's type. It may also pad a copy, which a backward pass would go on reading.
    return bridge.device == "cpu" or (problem.bias.dtype == problem.dtype.stored and not problem.backward)


class _Sdpa:
    """The ways to call SDPA on one problem. Each public method plans one."""

    def __init__(self, problem: Problem, bridge: Bridge, method: str | None) -> None:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        self.problem, self.bridge, self.torch = problem, bridge, bridge.torch
        self._backend: Callable[[], AbstractContextManager[Any]] = nullcontext
        if method:
            self._backend = partial(sdpa_kernel, getattr(SDPBackend, method))

    def _call(self, tensors: Tensors, **masking: Any) -> TorchCall:
        """The problem's pass, without its sinks."""
        problem, sdpa = self.problem, self.torch.nn.functional.scaled_dot_product_attention

        def attend(q: Any, k: Any, v: Any) -> Any:
            with self._backend():
                return sdpa(q, k, v, scale=problem.scale, enable_gqa=problem.group > 1, **masking)

        if problem.backward:
            return backward_call(self.bridge, attend, tensors)
        return forward_call(problem, self.bridge, attend, tensors)

    def _with_sinks(self, bind: Bind) -> Bind:
        return lambda tensors: with_sinks(self.problem, self.bridge, tensors, bind(tensors))

    def bias_as_given(self, is_causal: bool) -> Bind:
        return self._with_sinks(lambda tensors: self._call(tensors, attn_mask=tensors.bias, is_causal=is_causal))

    def lower_right(self) -> Bind:
        from torch.nn.attention.bias import causal_lower_right

        def bind(tensors: Tensors) -> TorchCall:
            cuda = self.torch.backends.cuda
            parameters = cuda.SDPAParams(*tensors[:3], None, 0.0, False, self.problem.group > 1)
            with self._backend():
                if not (cuda.can_use_flash_attention(parameters) or cuda.can_use_efficient_attention(parameters)):
                    raise UnsupportedError("for any other backend, PyTorch builds this mask again in every call")
            return self._call(tensors, attn_mask=causal_lower_right(self.problem.m, self.problem.n))

        return self._with_sinks(bind)

    def additive(self, is_causal: bool) -> Bind:
        problem, additive = self.problem, AdditiveMask(self.problem, self.bridge)

        def bind(tensors: Tensors) -> TorchCall:
            mask, update = additive.bind(tensors)
            attend = self._call(tensors, attn_mask=mask, is_causal=is_causal)

            def call() -> dict[str, Any]:
                update()
                results, empty_rows = attend(), additive.empty_rows
                if problem.backward:
                    return results
                if problem.lse and (problem.bias or problem.edge_bias):
                    empty_rows = mask.amax(3) == -np.inf
                if empty_rows is not None and "lse" in results:
                    results["lse"].masked_fill_(empty_rows, -np.inf)
                if empty_rows is not None and self.bridge.device != "cpu":  # not every CUDA backend gives zeros there
                    results["out"].masked_fill_(empty_rows[..., None], 0)
                return results

            return call

        return self._with_sinks(bind)

    def unmasked(self, parts: list[UnmaskedItems]) -> Bind:
        indices = [self.bridge.table(part.keys) for part in parts]

        def bind(tensors: Tensors) -> TorchCall:
            calls = [
                self._on_keys(part, index, part.heads.of(tensors)) for part, index in zip(parts, indices, strict=True)
            ]

            def joined() -> dict[str, Any]:
                results = [call() for call in calls]
                return {name: self.torch.cat([result[name] for result in results]) for name in results[0]}

            return calls[0] if len(calls) == 1 else joined

        return self._with_sinks(bind)

    def _on_keys(self, part: UnmaskedItems, index: Any, tensors: Tensors) -> TorchCall:
        if len(index) == self.problem.n:
            return self._call(tensors, is_causal=part.is_causal)
        if not len(index):
            return partial(self._without_keys, tensors)
        whole, span = (tensors.k, tensors.v), part.span
        kept = [x[:, :, span] if span else x.index_select(2, index) for x in whole]
        attend = self._call(replace(tensors, k=kept[0], v=kept[1]), is_causal=part.is_causal)

        def call() -> dict[str, Any]:
            if span is None:
                for source, copy in zip(whole, kept, strict=True):
                    self.torch.index_select(source, 2, index, out=copy)
            results = attend()
            if self.problem.backward:
                for name, source in zip(("grad_k", "grad_v"), whole, strict=True):
                    results[name] = source.new_zeros(source.shape).index_copy_(2, index, results[name])
            return results

        return call

    def _without_keys(self, tensors: Tensors) -> dict[str, Any]:
        if self.problem.backward:
            return {f"grad_{name}": self.torch.zeros_like(x) for name, x in zip("qkv", tensors, strict=False)}
        results = {"out": self.torch.zeros_like(tensors.out)}
        if self.problem.lse or self.problem.sinks:
            results["lse"] = tensors.q.new_full(tensors.q.shape[:3], -np.inf, dtype=self.bridge.summed)
        return results


_OWN_CHOICE = "PyTorch's scaled_dot_product_attention, with its own choice of backend"
CPU_SDPA = SdpaPeer("torch-sdpa", "cpu", _OWN_CHOICE)
GPU_SDPA = SdpaPeer("torch-sdpa", "gpu", _OWN_CHOICE)
CPU_FLASH = SdpaPeer("torch-flash", "cpu", "PyTorch's SDPA, held to its fused CPU kernel", "FLASH_ATTENTION")
GPU_FLASH = SdpaPeer("torch-flash", "gpu", "PyTorch's SDPA, held to FlashAttention", "FLASH_ATTENTION")
GPU_CUDNN = SdpaPeer("torch-cudnn", "gpu", "PyTorch's SDPA, held to cuDNN", "CUDNN_ATTENTION")
GPU_EFFICIENT = SdpaPeer("torch-efficient", "gpu", "PyTorch's SDPA, held to memory-efficient", "EFFICIENT_ATTENTION")

"""A call's arguments, checked. `attention`, `prepare` and `attention_backward` all start here."""

from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from attnbench.api import terms
from attnbench.api.arrays import Copies, library_of, readable, with_four_axes
from attnbench.api.masks import Loaded, checked_padding, load
from attnbench.cores import default_threads
from attnbench.errors import InputError
from attnbench.kernels.protocol import Prepared
from attnbench.kernels.registry import KernelSpec
from attnbench.problem.dtypes import INT8, dtype_of
from attnbench.problem.quantise import Quantised
from attnbench.problem.tensors import Tensors


class Request:
    """`tensors` holds the inputs as kernels take them. One pass, forward or backward, then adds its own."""

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        mask: Any = None,
        causal: bool = False,
        key_padding: Any = None,
        scale: float | None = None,
        kernel: KernelSpec = "auto",
        *,
        bias: Any = None,
        edge_bias: Any = None,
        alibi: Any = False,
        softcap: float | None = None,
        sinks: Any = None,
        return_lse: bool = False,
        threads: int | None = None,
        kernel_args: dict[str, Any] | None = None,
        out_scale: float | None = None,
    ) -> None:
        self.given = q, k, v
        if plain := type(q) is type(k) is type(v) is np.ndarray:
            library = np
        else:
            q, k, v = (x.values if isinstance(x, Quantised) else x for x in self.given)
            library = library_of(q, k, v)
        if not q.dtype == k.dtype == v.dtype:
            raise InputError(f"q, k and v must have one type, not {q.dtype}, {k.dtype} and {v.dtype}")
        if not 2 <= q.ndim == k.ndim == v.ndim <= 4:
            raise InputError(f"q, k and v must all have 2, 3 or 4 axes, not {q.ndim}, {k.ndim} and {v.ndim}")
        self.library, self.dtype, self.axes = library, dtype_of(q), q.ndim
        if q.ndim < 4:
            q, k, v = with_four_axes(q), with_four_axes(k), with_four_axes(v)
        (batch, heads, m, d), (v_batch, kv_heads, n, dv) = q.shape, v.shape
        if k.shape != (batch, kv_heads, n, d) or v_batch != batch or not (heads and kv_heads and d and dv):
            raise InputError(
                "q, k and v must be (batch, heads, m, d), (batch, kv_heads, n, d) and (batch, kv_heads, n, dv), with "
                f"at least one head and channel, not {', '.join(str(x.shape[-self.axes :]) for x in (q, k, v))}"
            )
        if heads % kv_heads:
            raise InputError(f"kv_heads ({kv_heads}) must divide heads ({heads})")
        self.scores = batch, heads, m, n
        self.mask, self.causal, self.kernel, self.tuning = mask, bool(causal), kernel, kernel_args or {}
        self.padding = None if key_padding is None else checked_padding(key_padding, batch, n)
        self.scale = d**-0.5 if scale is None else _finite("scale", scale)
        self.softcap = None if softcap is None else _finite("softcap", softcap, positive=True)
        self.threads = default_threads() if threads is None else _thread_count(threads)
        self.return_lse, self.out_scale = return_lse, out_scale

        self.copies: Copies = []
        if not q.strides[3] == k.strides[3] == v.strides[3] == q.itemsize:
            q, k, v = (readable(library, x, x.dtype, self.copies) for x in (q, k, v))
        self.tensors = Tensors(q, k, v, None)
        self.terms: dict[str, Any] = {}  # as given
        if bias is not None or edge_bias is not None or sinks is not None or alibi is not False:
            self._add_terms(bias, edge_bias, alibi, sinks)
        if self.dtype is INT8 or out_scale is not None or not plain:
            self._check_quantised()

    def _add_terms(self, bias: Any, edge_bias: Any, alibi: Any, sinks: Any) -> None:
        library, tensors, heads, summed = self.library, self.tensors, self.scores[1], self.dtype.summed
        packed = partial(readable, library, dtype=summed, copies=self.copies, contiguous=True)
        given = {"bias": bias, "edge_bias": edge_bias, "sinks": sinks}
        self.terms = {name: terms.float_array(library, name, x) for name, x in given.items() if x is not None}
        if bias is not None:
            bias = terms.checked_bias(self.terms["bias"], self.scores)
            dtype = bias.dtype if bias.dtype == self.dtype.stored else summed
            tensors.bias = readable(library, bias, dtype, self.copies)
        if edge_bias is not None and 0 not in self.scores:
            entries = self.masks().given.masks[0].nnz
            tensors.edge_bias = packed(terms.checked_edge_bias(self.terms["edge_bias"], heads, entries))
        if sinks is not None:
            tensors.sinks = packed(terms.one_for_each_head("sinks", self.terms["sinks"], heads))
        if (slopes := terms.slopes(library, alibi, heads)) is not None:
            tensors.slopes = packed(slopes)

    def _check_quantised(self) -> None:
        if any(isinstance(x, Quantised) != (self.dtype is INT8) for x in self.given):
            raise InputError("int8 needs a scale for each of q, k and v: pass attnbench.quantise(x) for all three")
        if self.dtype is not INT8 and self.out_scale is not None:
            raise InputError("out_scale is for int8 only")

    def masks(self) -> Loaded:
        self.mask = load(self.mask, self.scores, find_padding="edge_bias" not in self.terms)
        return self.mask

    def run(self, prepared: Prepared) -> Tensors:
        """The tensors after the call, with any outputs that the kernel made itself."""
        for copy, original in self.copies:
            copy[...] = original
        if (made := prepared.call()) is None or made is self.tensors.out:
            return self.tensors
        return replace(self.tensors, **made if isinstance(made, dict) else {"out": made})


def _finite(name: str, number: Any, positive: bool = False) -> float:
    if getattr(number, "shape", None) == ():  # torch.compile turns `1 / np.sqrt(d)` into an array
        number = number.item()
    if not isinstance(number, (float, Real)) or not (0 if positive else -np.inf) < float(number) < np.inf:
        raise InputError(f"{name} must be a {'positive and ' if positive else ''}finite number, not {number!r}")
    return float(number)


def _thread_count(threads: Any) -> int:
    if not isinstance(threads, (int, Integral)) or threads < 1:
        raise InputError(f"threads must be a whole number from 1 up, not {threads!r}")
    return int(threads)

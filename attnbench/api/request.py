"""The one path from a caller's arguments to a kernel: check them, find a plan, and bind the arrays to it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from attnbench.api import terms
from attnbench.api.arrays import Copies, empty, empty_like_layout, library_of, readable, with_four_axes
from attnbench.api.masks import Loaded, as_booleans, band_of, checked_padding, either, load
from attnbench.api.plans import PLANS, new_plan
from attnbench.cores import default_threads
from attnbench.errors import InputError
from attnbench.kernels.cpu.direct.launch import bind_directly
from attnbench.kernels.protocol import Plan, Prepared
from attnbench.kernels.registry import KernelSpec
from attnbench.problem.dtypes import INT8, dtype_of
from attnbench.problem.problem import Bias, EdgeBias, Problem
from attnbench.problem.quantise import Quantised, quantise
from attnbench.problem.tensors import Scales, Tensors


class Gradients(NamedTuple):
    """Each has its input's shape and type. A term's is None unless the term was given and its gradient is wanted."""

    q: Any
    k: Any
    v: Any
    bias: Any = None
    edge_bias: Any = None
    sinks: Any = None


class Request:
    """One call's arguments, checked. `forward` or `backward` may be used once."""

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
        if type(q) is type(k) is type(v) is np.ndarray:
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
        if self.dtype is INT8 or out_scale is not None or isinstance(self.given[0], Quantised):
            self._check_quantised()

    def _add_terms(self, bias: Any, edge_bias: Any, alibi: Any, sinks: Any) -> None:
        library, tensors, heads, summed = self.library, self.tensors, self.scores[1], self.dtype.summed
        packed = partial(readable, library, dtype=summed, copies=self.copies, contiguous=True)
        given = {"bias": bias, "edge_bias": edge_bias, "sinks": sinks}
        self.terms = {name: terms.float_array(library, name, x) for name, x in given.items() if x is not None}
        if bias is not None:
            bias = terms.checked_bias(self.terms["bias"], self.scores)
            tensors.bias = readable(
                library, bias, bias.dtype if bias.dtype == self.dtype.stored else summed, self.copies
            )
        if edge_bias is not None and 0 not in self.scores:
            tensors.edge_bias = packed(
                terms.checked_edge_bias(self.terms["edge_bias"], heads, self.masks().masks.masks[0].nnz)
            )
        if sinks is not None:
            tensors.sinks = packed(terms.one_for_each_head("sinks", self.terms["sinks"], heads))
        if (slopes := terms.slopes(library, alibi, heads)) is not None:
            tensors.slopes = packed(slopes)

    def _check_quantised(self) -> None:
        if any(isinstance(x, Quantised) != (self.dtype is INT8) for x in self.given):
            raise InputError("int8 needs a scale for each of q, k and v: pass attnbench.quantise(x) for all three")
        if self.dtype is not INT8:
            raise InputError("out_scale is for int8 only")

    def masks(self) -> Loaded:
        self.mask = load(self.mask, self.scores, find_padding="edge_bias" not in self.terms)
        return self.mask

    def forward(self, keep_layout: bool = False, once: bool = True) -> "Request":
        """Make ready to be called, `once` or often. With `keep_layout`, the output's axes lie in memory as q's do."""
        tensors, (batch, heads, m, _) = self.tensors, self.scores
        shape = batch, heads, m, tensors.v.shape[3]
        tensors.out = self._output(shape, tensors.q, keep_layout)
        if self.return_lse:
            tensors.lse = self.library.empty(shape[:3], self.dtype.summed)
        if self.dtype is INT8:
            tensors.scales = self._scales()
        self.prepared = (once and self._bind_directly()) or self._plan(backward=False)(tensors)
        return self

    def _bind_directly(self) -> Prepared | None:
        """On a CPU, `auto` can do without a plan for a band or an array of booleans."""
        tensors, (_, _, m, n), padding, keep = self.tensors, self.scores, self.padding, None
        if self.kernel != "auto" or self.library is not np or self.tuning or 0 in self.scores:
            return None
        if tensors.edge_bias is not None or (self.dtype is INT8 and self._has_terms()):
            return None
        low, high = -m, n
        if self.mask is not None and (keep := as_booleans(self.mask, self.scores)) is None:
            loaded = self.masks()
            if (band := band_of(loaded.masks)) is None:
                return None
            (low, high), padding = band, either(loaded.padding, padding)
        elif keep is not None and (keep.strides[3] != 1 or keep.shape[3] != n):
            keep = np.ascontiguousarray(np.broadcast_to(keep, (*keep.shape[:3], n)))
        if self.causal:
            high = max(low, min(high, n - m + 1))
        return bind_directly(
            tensors, self.dtype.name, (low, high), keep, padding, self.softcap, self.scale, self.threads
        )

    def _has_terms(self) -> bool:
        return bool(self.terms or self.softcap or self.return_lse or self.tensors.slopes is not None)

    def __call__(self) -> Any:
        tensors = self._run()
        out, lse = tensors.out, tensors.lse
        if self.axes < 4:
            added = (0,) * (4 - self.axes)
            out, lse = out[added], lse if lse is None else lse[added]
        if self.dtype is INT8:
            out = Quantised(out, tensors.scales.out)
        return (out, lse) if self.return_lse else out

    def backward(
        self, grad: Any, out: Any, lse: Any, wanted: Collection[str] | None, keep_layout: bool = False
    ) -> Gradients:
        if self.dtype is INT8:
            raise InputError("int8 has no backward pass: dequantise q, k and v, and use a float type")
        library, tensors, wanted = self.library, self.tensors, self._wanted(wanted)
        shape = *self.scores[:3], tensors.v.shape[3]
        tensors.grad, tensors.out = (self._of_output(name, x, shape) for name, x in (("grad", grad), ("out", out)))
        lse = terms.float_array(library, "lse", lse)
        if lse.shape != shape[4 - self.axes : 3] or lse.itemsize < 4:
            raise InputError(
                f"lse must be what return_lse gave, {self.dtype.summed} of shape {shape[4 - self.axes : 3]}, "
                f"not {lse.dtype} of shape {lse.shape}"
            )
        tensors.lse = readable(library, lse[(None,) * (4 - self.axes)], self.dtype.summed, self.copies, contiguous=True)
        for name in "qkv":
            setattr(tensors, f"grad_{name}", self._output((x := getattr(tensors, name)).shape, x, keep_layout))
        if "bias" in wanted:  # the gradient of an expanded view has the view's shape
            expanded = library.broadcast_to(tensors.bias, with_four_axes(self.terms["bias"]).shape)
            tensors.bias = readable(library, expanded, expanded.dtype, self.copies)
        for name in wanted:
            term = self.terms[name] if getattr(tensors, name) is None else getattr(tensors, name)
            setattr(tensors, f"grad_{name}", library.empty(term.shape, self.dtype.summed))
        self.prepared = self._plan(backward=True, term_gradients=wanted)(tensors)
        tensors = self._run()
        inputs = dict(zip("qkv", self.given, strict=True)) | {name: self.terms[name] for name in wanted}
        found = {name: getattr(tensors, f"grad_{name}").reshape(x.shape) for name, x in inputs.items()}
        return Gradients(**{name: x.astype(inputs[name].dtype, copy=False) for name, x in found.items()})

    def _wanted(self, names: Collection[str] | None) -> tuple[str, ...]:
        if names is None:
            return tuple(self.terms)
        names = [names] if isinstance(names, str) else names
        if other := [name for name in names if name not in self.terms]:
            raise InputError(f"term_gradients may name bias, edge_bias or sinks, if that is given, not {other[0]!r}")
        return tuple(name for name in self.terms if name in names)

    def _of_output(self, name: str, x: Any, shape: tuple[int, ...]) -> Any:
        shape, dtype = shape[4 - self.axes :], self.dtype.stored
        if not isinstance(x, self.library.ndarray) or x.shape != shape or x.dtype != dtype:
            found = f"{x.dtype} of shape {x.shape}" if isinstance(x, self.library.ndarray) else type(x).__name__
            raise InputError(f"{name} must be like the output, {dtype} of shape {shape}, not {found}")
        return readable(self.library, with_four_axes(x), dtype, self.copies)

    def _output(self, shape: tuple[int, ...], model: Any, keep_layout: bool) -> Any:
        return empty_like_layout(self.library, shape, model) if keep_layout else empty(self.library, shape, model.dtype)

    def _scales(self) -> Scales:
        (q, k, v), out_scale = self.given, self.out_scale
        if out_scale is None:
            floats = q.dequantise(), k.dequantise(), v.dequantise()
            exact = Request(*floats, self.mask, self.causal, self.padding, self.scale, threads=self.threads).forward()()
            out_scale = quantise(exact).scale if exact.size else 1.0
        scales = Scales(q.scale, k.scale, v.scale, out_scale)
        if not all(isinstance(step, Real) and 0 < step < np.inf for step in scales):
            raise InputError(f"int8 scales must be positive and finite, not {scales}")
        return scales

    def _plan(self, backward: bool, term_gradients: tuple[str, ...] = ()) -> Plan:
        if 0 in self.scores:
            return _no_entries
        (given, padding), tensors = self.masks(), self.tensors
        q, v, padding = tensors.q, tensors.v, either(padding, self.padding)
        if not any(len(mask.starts) for mask in given.masks):
            return _no_entries
        fields = {
            "batch": q.shape[0],
            "heads": q.shape[1],
            "kv_heads": v.shape[1],
            "d": q.shape[3],
            "dv": v.shape[3],
            "dtype": self.dtype,
            "scale": self.scale,
            "threads": self.threads,
            "bias": None if tensors.bias is None else Bias(tensors.bias.shape, tensors.bias.dtype),
            "alibi": tensors.slopes is not None,
            "softcap": self.softcap,
            "sinks": tensors.sinks is not None,
            "lse": bool(self.return_lse) and not backward,
            "backward": backward,
            "term_gradients": term_gradients,
        }
        edge_heads = 0 if tensors.edge_bias is None else len(tensors.edge_bias)

        def make() -> tuple[Plan, Problem]:
            masks, item_masks, *_ = given.causal() if self.causal else given
            edge_bias = (
                EdgeBias(edge_heads, np.concatenate(([0], np.cumsum(given.masks[0].degrees)))) if edge_heads else None
            )
            problem = Problem(masks, item_masks=item_masks, key_padding=padding, edge_bias=edge_bias, **fields)
            return new_plan(self.kernel, "cpu" if self.library is np else "gpu", problem, self.tuning), problem

        if not isinstance(self.kernel, str) or "." in self.kernel:  # a caller's object or file may have changed
            return make()[0]
        padded = None if padding is None else padding.tobytes()
        key = self.kernel, repr(self.tuning), str(q.device), given, self.causal, padded, edge_heads, *fields.values()
        return PLANS.get(key, self.kernel, make)

    def _run(self) -> Tensors:
        for copy, original in self.copies:
            copy[...] = original
        tensors, made = self.tensors, self.prepared.call()
        if made is None or made is tensors.out:
            return tensors
        return replace(tensors, **made if isinstance(made, dict) else {"out": made})


def _no_entries(tensors: Tensors) -> Prepared:
    """The plan of a problem with nothing to attend to. No kernel need take one."""

    def call() -> None:
        if tensors.grad is not None:
            for name in Gradients._fields:
                if (gradient := getattr(tensors, f"grad_{name}")) is not None:
                    gradient[...] = 0
            return
        tensors.out[...] = 0
        if tensors.lse is not None:
            tensors.lse[...] = -np.inf if tensors.sinks is None else tensors.sinks[:, None]

    return Prepared(call)


def _finite(name: str, number: Any, positive: bool = False) -> float:
    if not isinstance(number, (float, Real)) or not (0 if positive else -np.inf) < float(number) < np.inf:
        raise InputError(f"{name} must be a {'positive and ' if positive else ''}finite number, not {number!r}")
    return float(number)


def _thread_count(threads: Any) -> int:
    if not isinstance(threads, (int, Integral)) or threads < 1:
        raise InputError(f"threads must be a whole number from 1 up, not {threads!r}")
    return int(threads)

"""The forward pass of a request."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from attnbench.api.arrays import output
from attnbench.api.masks import as_booleans, band_of, either
from attnbench.api.plans import plan_for
from attnbench.api.request import Request
from attnbench.errors import InputError
from attnbench.kernels.cpu.direct.launch import bind_directly
from attnbench.kernels.protocol import Prepared
from attnbench.problem.dtypes import INT8
from attnbench.problem.quantise import Quantised, quantise
from attnbench.problem.tensors import Scales

# Entries times channels for each thread. Beyond it a call takes as long as planning does, and a mask keeps its plans.
_WORTH_A_PLAN = 3e7


def bind_forward(request: Request, keep_layout: bool = False, once: bool = True) -> Callable[[], Any]:
    """A call that is to be made `once` or often. With `keep_layout`, the output's axes lie in memory as q's do."""
    tensors, (batch, heads, m, _) = request.tensors, request.scores
    tensors.out = output(request.library, (batch, heads, m, tensors.v.shape[3]), tensors.q, keep_layout)
    if request.return_lse:
        tensors.lse = request.library.empty((batch, heads, m), request.dtype.summed)
    if request.dtype is INT8:
        tensors.scales = _scales(request)
    prepared = (once and _without_a_plan(request)) or plan_for(request)(tensors)

    def call() -> Any:
        done = request.run(prepared)
        out, lse = done.out, done.lse
        if request.axes < 4:
            added = (0,) * (4 - request.axes)
            out, lse = out[added], None if lse is None else lse[added]
        if request.dtype is INT8:
            out = Quantised(out, done.scales.out)
        return out if lse is None else (out, lse)

    return call


def _without_a_plan(request: Request) -> Prepared | None:
    """On a CPU, `auto` needs none for a band or an array of booleans."""
    tensors, padding, softcap, (batch, heads, m, n) = request.tensors, request.padding, request.softcap, request.scores
    if request.kernel != "auto" or request.library is not np or request.tuning or 0 in request.scores:
        return None
    if tensors.edge_bias is not None:
        return None
    if request.dtype is INT8 and (request.terms or softcap or request.return_lse or tensors.slopes is not None):
        return None  # for the kernel to decline
    low, high, keep = -m, n, None
    if request.mask is not None and (keep := as_booleans(request.mask, request.scores)) is None:
        loaded = request.masks()
        if (band := band_of(loaded.given)) is None:
            return None
        if loaded.given.masks[0].nnz * batch * heads * tensors.q.shape[3] > _WORTH_A_PLAN * request.threads:
            return None
        (low, high), padding = band, either(loaded.padding, padding)
    elif keep is not None and (keep.strides[3] != 1 or keep.shape[3] != n):
        keep = np.ascontiguousarray(np.broadcast_to(keep, (*keep.shape[:3], n)))
    if request.causal:
        high = max(low, min(high, n - m + 1))
    return bind_directly(tensors, request.dtype.name, low, high, keep, padding, softcap, request.scale, request.threads)


def _scales(request: Request) -> Scales:
    (q, k, v), out_scale = request.given, request.out_scale
    if out_scale is None:
        floats = q.dequantise(), k.dequantise(), v.dequantise()
        exact = Request(*floats, request.mask, request.causal, request.padding, request.scale, threads=request.threads)
        out = bind_forward(exact)()
        request.mask, out_scale = exact.mask, quantise(out).scale if out.size else 1.0  # a file is then read once
    scales = Scales(q.scale, k.scale, v.scale, out_scale)
    if not all(isinstance(step, Real) and 0 < step < np.inf for step in scales):
        raise InputError(f"int8 scales must be positive and finite, not {scales}")
    return scales

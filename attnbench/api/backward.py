"""The backward pass of a request."""

from collections.abc import Collection
from typing import Any, NamedTuple

from attnbench.api.arrays import output, readable, with_four_axes
from attnbench.api.plans import plan_for
from attnbench.api.request import Request
from attnbench.errors import InputError
from attnbench.problem.dtypes import INT8


class Gradients(NamedTuple):
    """Each has its input's shape and type. A term's is None unless the term was given and its gradient is wanted."""

    q: Any
    k: Any
    v: Any
    bias: Any = None
    edge_bias: Any = None
    sinks: Any = None


def gradients(
    request: Request, grad: Any, out: Any, lse: Any, wanted: Collection[str] | None, keep_layout: bool = False
) -> Gradients:
    """`wanted` names terms, and None means all that are given."""
    if request.dtype is INT8:
        raise InputError("int8 has no backward pass: dequantise q, k and v, and use a float type")
    library, tensors, dtype, wanted = request.library, request.tensors, request.dtype, _wanted_terms(request, wanted)
    rows, copies = request.scores[4 - request.axes : 3], request.copies
    for name, x in ("grad", grad), ("out", out):
        _require_array(request, name, x, (*rows, tensors.v.shape[3]), [dtype.stored])
        setattr(tensors, name, readable(library, with_four_axes(x), dtype.stored, copies))
    _require_array(request, "lse", lse, rows, [dtype.summed, "float64"])
    tensors.lse = readable(library, lse[(None,) * (4 - request.axes)], dtype.summed, copies, contiguous=True)

    for name in "qkv":
        x = getattr(tensors, name)
        setattr(tensors, f"grad_{name}", output(library, x.shape, x, keep_layout))
    if "bias" in wanted:  # the gradient of an expanded view has the view's shape
        expanded = library.broadcast_to(tensors.bias, with_four_axes(request.terms["bias"]).shape)
        tensors.bias = readable(library, expanded, expanded.dtype, copies)
    for name in wanted:
        term = request.terms[name] if 0 in request.scores else getattr(tensors, name)
        setattr(tensors, f"grad_{name}", library.empty(term.shape, dtype.summed))

    done = request.run(plan_for(request, backward=True, term_gradients=wanted)(tensors))
    inputs = dict(zip("qkv", request.given, strict=True)) | {name: request.terms[name] for name in wanted}
    found = {name: getattr(done, f"grad_{name}").reshape(x.shape) for name, x in inputs.items()}
    return Gradients(**{name: x.astype(inputs[name].dtype, copy=False) for name, x in found.items()})


def _wanted_terms(request: Request, names: Collection[str] | None) -> tuple[str, ...]:
    names = request.terms if names is None else [names] if isinstance(names, str) else names
    if other := [name for name in names if name not in request.terms]:
        raise InputError(f"term_gradients may name bias, edge_bias or sinks, if that is given, not {other[0]!r}")
    return tuple(name for name in request.terms if name in names)


def _require_array(request: Request, name: str, x: Any, shape: tuple[int, ...], dtypes: list[Any]) -> None:
    is_array = isinstance(x, request.library.ndarray)
    if not (is_array and x.shape == shape and x.dtype in dtypes):
        found = f"{x.dtype} of shape {x.shape}" if is_array else type(x).__name__
        raise InputError(f"{name} must be {dtypes[0]} of shape {shape}, as the forward pass gives, not {found}")

"""Compiling a kernel for one element type and window height, and calling SIMD steps from Numba code."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

from attnbench.kernels.cpu import simd
from attnbench.kernels.cpu.arithmetic import Arithmetic
from attnbench.kernels.cpu.target import target
from attnbench.kernels.jit import c_function
from attnbench.problem.problem import Problem

# For the helpers of a job. They are compiled into it, and cached with it.
inline = numba.njit(inline="always", error_model="numpy")


@dataclass(frozen=True)
class Variant(Arithmetic):
    """Everything that is fixed at compile time. Numba code sees its integer attributes as constants."""

    lanes: int = 1  # rows in a window
    bias: int = 0  # the bytes of one of its elements
    edge_bias: bool = False
    alibi: bool = False
    softcap: bool = False
    sinks: bool = False
    lse: bool = False
    # For the row kernel alone.
    blocked: bool = False
    keeps_entries: bool = False  # backward: dS and P are left for a second pass over the keys
    d: int = 0  # 0 leaves the head sizes to run time
    dv: int = 0

    @property
    def has_biases(self) -> bool:
        return bool(self.bias or self.edge_bias or self.alibi)

    @property
    def closes_rows(self) -> bool:
        """Whether finishing a row takes more than dividing by its total."""
        return self.sinks or self.lse

    @property
    def weighs_dropped_keys(self) -> bool:
        """Whether a row's sums may take in, with a weight of zero, floats that it does not attend to."""
        return self.dtype != "int8" and bool(self.lanes > 1 or self.bias or self.edge_bias)


def variant_for(dtype: str) -> Variant:
    return Variant(dtype, target())


def variant_of(problem: Problem) -> Variant:
    """With the problem's terms."""
    flags = {name: bool(getattr(problem, name)) for name in ("edge_bias", "alibi", "softcap", "sinks", "lse")}
    return Variant(problem.dtype.name, target(), bias=problem.bias.dtype.itemsize if problem.bias else 0, **flags)


def as_real(variant: Variant, number: simd.Value) -> simd.Value:
    """A float64 argument in the variant's precision."""
    return number.convert("fptrunc", variant.real)


class Fields:
    """A NumPy record of 64-bit fields, for `simd` code. Each use of an attribute loads it."""

    def __init__(self, address: simd.Value, dtype: Any) -> None:
        self._address, self._fields = address, dtype.fields

    def __getattr__(self, name: str) -> simd.Value:
        return self.address_of(name)[0]

    def address_of(self, name: str) -> simd.Pointer:
        dtype, offset = self._fields[name]
        return simd.Pointer(self._address, simd.F64 if dtype.kind == "f" else simd.I64) + offset // 8

    def set(self, **integers: simd.Value) -> None:
        for name, value in integers.items():
            self.address_of(name)[0] = value.convert("zext", simd.I64)


class _VariantType(types.Type):
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        super().__init__("_".join(re.findall(r"=\W*(\w*)", repr(variant))))


register_model(_VariantType)(models.OpaqueModel)


@infer_getattr
class _VariantAttributes(AttributeTemplate):
    key = _VariantType

    def generic_resolve(self, _: _VariantType, name: str) -> Any:
        return types.int64


@lower_getattr_generic(_VariantType)
def _variant_attribute(context: Any, builder: Any, kind: _VariantType, value: Any, name: str) -> Any:
    return simd.I64(int(getattr(kind.variant, name)))


def step(emit: Callable[..., simd.Value | None]) -> Any:
    """Make a function of `simd` values callable from Numba code. Other `simd` code calls its `.emit`.

    A Variant arrives as itself, a record as Fields, a named tuple with its names, and all integers as int64. A
    parameter annotated as a Pointer takes an address or a Numba pointer; an address points to the variant's floats.
    A step that is annotated as giving a Value gives an int64.
    """
    gives_value = inspect.signature(emit).return_annotation is simd.Value
    parameters = inspect.signature(emit).parameters.values()

    def typer(_: Any, *kinds: Any) -> Any:
        kinds = tuple(types.int64 if isinstance(kind, types.Integer) else types.unliteral(kind) for kind in kinds)

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            token, variant = simd.builder.set(builder), kinds[0].variant
            arguments: list[Any] = [variant]
            for parameter, kind, value in list(zip(parameters, kinds, values, strict=True))[1:]:
                if parameter.annotation is simd.Pointer:
                    element = context.get_data_type(kind.dtype) if isinstance(kind, types.CPointer) else variant.real
                    arguments.append(simd.Pointer(simd.Value(value), element))
                elif isinstance(kind, types.Record):
                    arguments.append(Fields(simd.Value(value), kind.dtype))
                elif isinstance(kind, types.BaseNamedTuple):
                    arguments.append(kind.instance_class(*map(simd.Value, cgutils.unpack_tuple(builder, value))))
                else:
                    arguments.append(simd.Value(value))
            result = emit(*arguments)
            simd.builder.reset(token)
            return context.get_dummy_value() if result is None else result.ir

        return (types.int64 if gives_value else types.none)(*kinds), lower

    typer.__name__ = typer.__qualname__ = emit.__name__
    context = inspect.Parameter("_", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    made = intrinsic(typer)
    made.emit = emit
    return made


def record_reader(dtype: Any) -> Any:
    """In Numba code, `reader(address)` is the record of this type that lies there."""
    record = numba.from_dtype(dtype)

    @intrinsic
    def record_at(_: Any, address: Any) -> Any:
        return record(types.int64), lambda context, code, _, values: code.inttoptr(
            values[0], context.get_value_type(record)
        )

    return record_at


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """In Numba code, `pointer(address, np.int32)[i]` reads memory with no bounds check or reference count."""
    kind = types.CPointer(element.instance_type)
    return kind(types.int64, element), lambda context, code, _, values: code.inttoptr(
        values[0], context.get_value_type(kind)
    )


def job_signature(variant: Variant) -> Any:
    return types.void(_VariantType(variant), types.int64, types.int64, types.int64)


@cache
def compile_job(job: Callable[..., None], variant: Variant) -> Any:
    """`job(variant, arguments, index, scratch)` as a C function, whose `.address` the thread pool calls."""
    return c_function(job, job_signature(variant))


def careful_job(job: Callable[..., None], variant: Variant) -> int:
    """The address of a slower job that gives the same bits, but for keeping NaN within the rows that attend to it."""
    return compile_job(job, replace(variant, careful=True)).address

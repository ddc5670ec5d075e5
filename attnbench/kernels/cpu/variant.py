"""Compiling a kernel for one element type and window height, and calling SIMD steps from Numba code."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

from attnbench.kernels.cpu import simd
from attnbench.kernels.cpu.arithmetic import Arithmetic
from attnbench.kernels.cpu.target import target
from attnbench.kernels.jit import c_function

# For the helpers of a job. They are compiled into it, and cached with it.
inline = numba.njit(inline="always", error_model="numpy")


@dataclass(frozen=True)
class Variant(Arithmetic):
    """Everything that is fixed at compile time. Numba code sees its integer attributes as constants."""

    lanes: int = 1  # rows in a window


def variant_for(dtype: str) -> Variant:
    return Variant(dtype, target())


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
    """Make a function of `simd` values callable from Numba code.

    A Variant arrives as itself, and all integers as int64. A parameter annotated as a Pointer takes an address or a
    Numba pointer; an address points to the variant's floats.
    """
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
                else:
                    arguments.append(simd.Value(value))
            emit(*arguments)
            simd.builder.reset(token)
            return context.get_dummy_value()

        return types.none(*kinds), lower

    typer.__name__ = typer.__qualname__ = emit.__name__
    context = inspect.Parameter("_", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    return intrinsic(typer)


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

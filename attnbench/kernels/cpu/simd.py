"""Explicit SIMD for Numba: Python operators that write LLVM IR.

Code that uses these runs once, at compile time. A Python `for` over a `range` is therefore unrolled, and its lists
live in registers; `for i in loop(...)` and `with when(...)` become a loop and a branch of the compiled kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
CACHE_LINE = 64

builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Any], Value]:
    def apply(left: Value, right: Any) -> Value:
        a, b = _alike(left, right)
        return Value(getattr(builder.get(), on_integers if a.is_integer else on_floats)(a.ir, b.ir))

    return apply


def _comparison(sign: str) -> Callable[[Value, Any], Value]:
    def apply(left: Value, right: Any) -> Value:
        a, b = _alike(left, right)
        return Value((builder.get().icmp_signed if a.is_integer else builder.get().fcmp_ordered)(sign, a.ir, b.ir))

    return apply


class Value:
    """A scalar or vector of the compiled code. Numbers and scalars are broadcast to fit the vector that they meet."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        self.width = getattr(value.type, "count", 0)  # 0 for a scalar
        self.kind = getattr(value.type, "element", value.type)
        self.is_integer = isinstance(self.kind, ir.IntType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __gt__, __ge__, equals = _comparison("<"), _comparison(">"), _comparison(">="), _comparison("==")

    def __rsub__(self, left: float) -> Value:
        return _alike(left, self)[0] - self

    def __neg__(self) -> Value:
        return 0 - self if self.is_integer else Value(builder.get().fneg(self.ir))

    def __abs__(self) -> Value:
        return library_function("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("this value is not known until the kernel runs: use when() or select()")

    def __getitem__(self, lane: int) -> Value:
        return Value(builder.get().extract_element(self.ir, I32(lane)))

    def convert(self, how: str, kind: ir.Type) -> Value:
        """Apply an LLVM conversion, such as "sext", to each element."""
        return Value(getattr(builder.get(), how)(self.ir, _shaped(kind, self.width)))

    def view(self, kind: ir.Type) -> Value:
        """The same bits as a vector of another kind."""
        count = max(self.width, 1) * bits_of(self.kind) // bits_of(kind)
        return Value(builder.get().bitcast(self.ir, ir.VectorType(kind, count)))


def bits_of(kind: ir.Type) -> int:
    return kind.width if isinstance(kind, ir.IntType) else {"double": 64, "float": 32, "half": 16}[str(kind)]


def _shaped(kind: ir.Type, width: int) -> ir.Type:
    return ir.VectorType(kind, width) if width else kind


def constant(kind: ir.Type, numbers: float | Sequence[float], width: int = 0) -> Value:
    if isinstance(numbers, Sequence):
        return Value(ir.Constant(ir.VectorType(kind, len(numbers)), list(numbers)))
    return constant(kind, [numbers] * width) if width else Value(ir.Constant(kind, numbers))


def broadcast(scalar: Value, width: int) -> Value:
    blank = ir.Constant(ir.VectorType(scalar.kind, 1), None)
    one = Value(builder.get().insert_element(blank, scalar.ir, I32(0)))
    return shuffle(one, one, [0] * width)


def _alike(*operands: Any) -> list[Value]:
    model = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.width)
    values = [x if isinstance(x, Value) else constant(model.kind, x, model.width) for x in operands]
    return [x if x.width == model.width else broadcast(x, model.width) for x in values]


def _index(number: Value | int) -> Value:
    return number if isinstance(number, Value) else constant(I64, number)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Elements of `a` followed by `b`, by position."""
    return Value(builder.get().shuffle_vector(a.ir, b.ir, constant(I32, picks).ir))


def select(condition: Value, if_true: Any, if_false: Any) -> Value:
    a, b = _alike(if_true, if_false)
    return Value(builder.get().select(condition.ir, a.ir, b.ir))


def larger(a: Any, b: Any) -> Value:
    """One x86 instruction, which gives `b` where either is NaN."""
    a, b = _alike(a, b)
    return select(a > b, a, b)


def smaller(a: Any, b: Any) -> Value:
    a, b = _alike(a, b)
    return select(a < b, a, b)


def call(name: str, result: ir.Type, *arguments: ir.Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return Value(builder.get().call(cgutils.get_or_insert_function(builder.get().module, signature, name), arguments))


def _suffix(value: Value) -> str:
    return f"{f'v{value.width}' if value.width else ''}{'i' if value.is_integer else 'f'}{bits_of(value.kind)}"


def library_function(name: str, *arguments: Value) -> Value:
    """One of LLVM's mathematical functions. Those that are no instruction, such as "log", are slow on vectors."""
    return call(f"llvm.{name}.{_suffix(arguments[0])}", arguments[0].ir.type, *(x.ir for x in arguments))


def fma(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c`, fused where the CPU can."""
    return library_function("fmuladd", *_alike(a, b, c))


def first_lanes(count: Value, width: int) -> Value:
    """A mask of the lanes below `count`."""
    return constant(I32, range(width)) < count.convert("trunc", I32)


class FirstLanes(Value):
    """The same for a count that is known at compile time. Loads and stores then use a shorter vector, not the mask.

    A masked load waits for cache lines that it does not need, and some CPUs have none.
    """

    def __init__(self, count: int, width: int) -> None:
        super().__init__(constant(I1, [int(lane < count) for lane in range(width)]).ir)
        self.count = count


def all_lanes(mask: Value) -> Value:
    return mask.view(ir.IntType(mask.width))[0].equals(-1)


def count_lanes(mask: Value) -> Value:
    return library_function("ctpop", mask.view(ir.IntType(mask.width))[0]).convert("zext", I64)


class Pointer:
    """An address with an element type. Offsets count elements, and nothing needs more than an element's alignment."""

    def __init__(self, address: Value, kind: ir.Type) -> None:
        cast = builder.get().inttoptr if address.is_integer else builder.get().bitcast
        self.ir, self.kind = cast(address.ir, kind.as_pointer()), kind
        self._size = bits_of(kind) // 8

    def __add__(self, offset: Value | int) -> Pointer:
        return Pointer(Value(builder.get().gep(self.ir, [_index(offset).ir], source_etype=self.kind)), self.kind)

    def __getitem__(self, offset: Value | int) -> Value:
        return self.load(offset, 0)

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        self.store(offset, value)

    @property
    def address(self) -> Value:
        return Value(builder.get().ptrtoint(self.ir, I64))

    def view(self, kind: ir.Type) -> Pointer:
        return Pointer(Value(self.ir), kind)

    def _to(self, offset: Value | int, shape: ir.Type) -> ir.Value:
        return builder.get().bitcast((self + offset).ir, shape.as_pointer())

    def load(self, offset: Value | int, width: int, mask: Value | None = None) -> Value:
        """Lanes outside `mask` are zero, and their memory is not touched."""
        shape = _shaped(self.kind, width)
        if mask is None:
            return Value(builder.get().load(self._to(offset, shape), align=self._size, typ=shape))
        if isinstance(mask, FirstLanes):
            picks = [min(lane, mask.count) for lane in range(width)]
            return shuffle(self.load(offset, mask.count), constant(self.kind, 0, mask.count), picks)
        zeros = constant(self.kind, 0, width)
        arguments = self._to(offset, shape), I32(self._size), mask.ir, zeros.ir
        return call(f"llvm.masked.load.{_suffix(zeros)}.p0", shape, *arguments)

    def store(self, offset: Value | int, value: Value, mask: Value | None = None) -> None:
        if isinstance(mask, FirstLanes):
            value, mask = shuffle(value, value, range(mask.count)), None
        to = self._to(offset, value.ir.type)
        if mask is None:
            builder.get().store(value.ir, to, align=self._size)
        else:
            call(f"llvm.masked.store.{_suffix(value)}.p0", ir.VoidType(), value.ir, to, I32(self._size), mask.ir)

    def prefetch(self, offset: Value | int, level: int = 2) -> None:
        """Never faults, whatever the address."""
        call("llvm.prefetch.p0", ir.VoidType(), self._to(offset, I8), I32(0), I32(4 - level), I32(1))


class Variable:
    """A value that changes inside a loop or a branch."""

    def __init__(self, initial: Value) -> None:
        self._cell = cgutils.alloca_once(builder.get(), initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder.get().load(self._cell))

    @value.setter
    def value(self, new: Value) -> None:
        builder.get().store(new.ir, self._cell)


def loop_while(condition: Callable[[], Value], unroll: int = 1) -> Iterator[None]:
    """A compiled loop. The body runs once here, so it must not `break`."""
    code = builder.get()
    test, body, done = (code.append_basic_block(name) for name in ("test", "body", "done"))
    code.branch(test)
    code.position_at_end(test)
    code.cbranch(condition().ir, body, done)
    code.position_at_end(body)
    yield
    # Left alone, LLVM unrolls short loops, whose remainders then mispredict.
    hints = ir.MDValue(code.module, [], name=str(len(code.module.metadata)))
    hints.operands = (hints, code.module.add_metadata(["llvm.loop.unroll.count", I32(unroll)]))
    code.branch(test).set_metadata("llvm.loop", hints)
    code.position_at_end(done)


def loop(start: Value | int, stop: Value | int, step: int = 1, unroll: int = 1) -> Iterator[Value]:
    """A compiled `range`."""
    index = Variable(_index(start))
    for _ in loop_while(lambda: index.value < stop, unroll):
        yield (current := index.value)
        index.value = Value(builder.get().add(current.ir, I64(step), flags=["nsw"]))


def set_bits(word: Value) -> Iterator[Value]:
    """A compiled loop over the places of a word's ones."""
    left = Variable(word)
    for _ in loop_while(lambda: left.value.equals(0) ^ 1):
        yield Value(builder.get().cttz(left.value.ir, I1(1)))
        left.value &= left.value - 1


def strips(total: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover `range(total)` with (first, size), largest sizes first. Less than the last size may be left over."""
    done = _index(0)
    for size in sizes:
        end = done + (total - done) // size * size
        for first in loop(done, end, size):
            yield first, size
        done = end


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder.get().if_then(condition.ir):
        yield


def both_ways(condition: Value) -> Iterator[bool]:
    """Compile the body twice, for a true and a false condition, and branch between the two."""
    with builder.get().if_else(condition.ir) as branches:
        for outcome, branch in zip((True, False), branches, strict=True):
            with branch:
                yield outcome

"""Numbers, vectors, memory and control flow for kernels, on llvmlite's IR builder.

Running a kernel's Python once writes its LLVM code, as tracing does in JAX: `for i in loop(...)`
and `with when(...)` become branches, and everything else unrolls.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite
from llvmlite import ir

BOOL, INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()

_builder: contextvars.ContextVar[ir.IRBuilder] = contextvars.ContextVar("builder")


def _emit(instruction: Callable[..., Any], *operands: "Value") -> "Value":
    """Writes an instruction for each part of a bundle. Operands with fewer parts are repeated."""
    parts = [x.parts for x in operands]
    return bundle(
        [Value(instruction(*(p[i % len(p)].ir for p in parts))) for i in range(max(map(len, parts)))]
    )


def _arithmetic(on_floats: str | None, on_integers: str, reflected: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: "Value | float") -> "Value":
        pair = (self, self.like(other))
        instruction = getattr(_builder.get(), on_floats or "" if self.is_float else on_integers)
        return _emit(instruction, *(pair[::-1] if reflected else pair))

    return method


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def method(self: "Value", other: "Value | float") -> "Value":
        builder = _builder.get()
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = on_floats if self.is_float else builder.icmp_signed
        return _emit(lambda a, b: compare(symbol, a, b), self, self.like(other))

    return method


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A scalar, a vector or a `bundle` of vectors. A Python number beside it takes its type."""

    ir: "llvmlite.ir.Value"
    others: tuple["Value", ...] = ()

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv"), _arithmetic("fdiv", "sdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic(None, "udiv"), _arithmetic(None, "urem")
    __and__, __or__, __xor__ = _arithmetic(None, "and_"), _arithmetic(None, "or_"), _arithmetic(None, "xor")
    __lshift__, __rshift__ = _arithmetic(None, "shl"), _arithmetic(None, "ashr")
    shift_right_logical = _arithmetic(None, "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = map(_comparison, ("==", "!="))

    def __neg__(self) -> "Value":
        return _emit(_builder.get().fneg, self) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.is_float else where(self < 0, -self, self)

    @property
    def parts(self) -> list["Value"]:
        return [Value(self.ir), *self.others]

    @property
    def lanes(self) -> int | None:
        return self.ir.type.count if isinstance(self.ir.type, ir.VectorType) else None

    @property
    def element(self) -> "llvmlite.ir.Type":
        return self.ir.type.element if self.lanes else self.ir.type

    @property
    def is_float(self) -> bool:
        return self.element in (FLOAT16, FLOAT32, FLOAT64)

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else constant(other, self.element, self.lanes)

    def reinterpret(self, element: "llvmlite.ir.Type") -> "Value":
        return self._cast("bitcast", element)

    def convert(self, element: "llvmlite.ir.Type") -> "Value":
        if element == self.element:
            return self
        if element == BOOL:
            return self.differs(0)
        if self.element == BOOL:
            return where(self, constant(1, element, self.lanes), 0)
        widens = bit_width(element) > bit_width(self.element)
        if isinstance(element, ir.IntType):
            instruction = "fptosi" if self.is_float else "sext" if widens else "trunc"
        elif self.is_float:
            instruction = "fpext" if widens else "fptrunc"
        else:
            instruction = "sitofp"
        return self._cast(instruction, element)

    def _cast(self, instruction: str, element: "llvmlite.ir.Type") -> "Value":
        return _emit(lambda x: getattr(_builder.get(), instruction)(x, type_of(element, self.lanes)), self)

    def splat(self, lanes: int) -> "Value":
        single = Value(_builder.get().insert_element(ir.VectorType(self.element, 1)(None), self.ir, INT32(0)))
        return shuffle([single], [0] * lanes)


Integer = Value | int
Number = Any
"""A Python integer while a call is planned, and a `Value` in its kernel."""


def bundle(vectors: Sequence[Value]) -> Value:
    """Independent vectors that go through arithmetic in step.

    An exponential is a long chain of dependent instructions. The processor cannot look far enough
    ahead to overlap one chain with the next, so their instructions are written alternately.
    """
    return Value(vectors[0].ir, tuple(vectors[1:]))


def bit_width(element: ir.Type) -> int:
    return (
        element.width if isinstance(element, ir.IntType) else {"half": 16, "float": 32}.get(str(element), 64)
    )


def type_of(element: ir.Type, lanes: int | None) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def constant(number: Any, element: ir.Type = INT64, lanes: int | None = None) -> Value:
    """A scalar, or a vector of one number or of a number for each lane."""
    python_type = int if isinstance(element, ir.IntType) else float
    if lanes is None:
        return Value(element(python_type(number)))
    numbers = number if isinstance(number, Sequence) else [number] * lanes
    return Value(ir.VectorType(element, lanes)([element(python_type(n)) for n in numbers]))


def integer(value: Integer) -> Value:
    return value if isinstance(value, Value) else constant(value)


def where(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    model = next((x for x in (if_true, if_false) if isinstance(x, Value)), constant(0))
    return _emit(_builder.get().select, condition, model.like(if_true), model.like(if_false))


def greater(a: Value, b: Value | float) -> Value:
    """The greater of two, or `b` if either is NaN: one instruction on x86."""
    return where(a > b, a, b)


def lesser(a: Value, b: Value | float) -> Value:
    return where(a < b, a, b)


def shuffle(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """Lanes `picks` of the vectors laid end to end. Of more than two vectors, it keeps their length."""
    first, *others = vectors
    width = first.ir.type.count
    if len(others) > 1:
        last = width * len(others)
        head = shuffle(vectors[:-1], [pick if pick < last else 0 for pick in picks])
        return shuffle([head, others[-1]], [i if p < last else p - last + width for i, p in enumerate(picks)])
    second = others[0] if others else first
    return Value(
        _builder.get().shuffle_vector(first.ir, second.ir, constant(list(picks), INT32, len(picks)).ir)
    )


def call(function: str | Value, result: ir.Type, *arguments: Value) -> Value:
    """Calls a C library function or an LLVM intrinsic by name, or any function by address."""
    builder = _builder.get()
    signature = ir.FunctionType(result, [x.ir.type for x in arguments])
    if isinstance(function, str):
        callee = builder.module.globals.get(function) or ir.Function(builder.module, signature, function)
    else:
        callee = builder.inttoptr(function.ir, ir.PointerType(signature))
    return Value(builder.call(callee, [x.ir for x in arguments]))


def function_pointer(name: str) -> Value:
    return Value(_builder.get().module.globals[name])


def _suffix(vector: ir.Type) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def intrinsic(name: str, first: Value, *others: Value | float) -> Value:
    kind = first.ir.type
    return _emit(
        lambda *xs: call(f"llvm.{name}.{_suffix(kind)}", kind, *map(Value, xs)).ir,
        first,
        *map(first.like, others),
    )


def ceil_divide(a: Number, b: Number | int) -> Number:
    return (a + b - 1) // b


def round_up(a: Number, multiple: Number | int) -> Number:
    return ceil_divide(a, multiple) * multiple


def any_lane(mask: Value) -> Value:
    return call(f"llvm.vector.reduce.or.v{mask.lanes}i1", BOOL, mask)


def fma(a: Value, b: Value | float, c: Value | float) -> Value:
    """`a * b + c`, rounded once where the processor can."""
    return intrinsic("fmuladd", a, b, c)


def offset(pointer: Value, count: Integer, element: ir.Type = INT8) -> Value:
    return Value(_builder.get().gep(pointer.ir, [integer(count).ir], source_etype=element))


def address_of(pointer: Value) -> Value:
    return Value(_builder.get().ptrtoint(pointer.ir, INT64))


def pointer_to(address: int) -> Value:
    return Value(_builder.get().inttoptr(INT64(address), POINTER))


def load(pointer: Value, element: ir.Type, lanes: int | None = None, mask: Value | None = None) -> Value:
    """Lanes that `mask` leaves out read as zero, and their memory is not touched."""
    kind = type_of(element, lanes)
    if mask is None:
        return Value(_builder.get().load(pointer.ir, align=1, typ=kind))
    return call(
        f"llvm.masked.load.{_suffix(kind)}.p0", kind, pointer, _ALIGN_1, mask, constant(0, element, lanes)
    )


def store(pointer: Value, value: Value, mask: Value | None = None) -> None:
    if mask is None:
        _builder.get().store(value.ir, pointer.ir, align=1)
    else:
        call(f"llvm.masked.store.{_suffix(value.ir.type)}.p0", VOID, value, pointer, _ALIGN_1, mask)


_ALIGN_1 = constant(1, INT32)


def prefetch(pointer: Value) -> None:
    """A hint, which never faults."""
    for_reading, keep_close, data_cache = (constant(x, INT32) for x in (0, 3, 1))
    call("llvm.prefetch.p0", VOID, pointer, for_reading, keep_close, data_cache)


def fetch_add(pointer: Value, amount: Integer) -> Value:
    return Value(_builder.get().atomic_rmw("add", pointer.ir, integer(amount).ir, "acq_rel"))


def load_acquire(pointer: Value) -> Value:
    return Value(_builder.get().load_atomic(pointer.ir, "acquire", 8, typ=INT64))


def stack_buffer(size: int) -> Value:
    """A few uninitialised bytes that last until the function returns. More belong in the `workspace`."""
    builder = _builder.get()
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(INT8, size))
    memory.align, memory.type = 64, POINTER
    return Value(memory)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value):
        builder = _builder.get()
        with builder.goto_entry_block():
            self._memory = builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(_builder.get().load(self._memory))

    @value.setter
    def value(self, value: Value) -> None:
        _builder.get().store(value.ir, self._memory)


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    with _builder.get().if_then(condition.ir):
        yield


@contextlib.contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    builder = _builder.get()
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, done)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(done)


def loop(start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Value]:
    """`range`, at run time."""
    counter = Variable(integer(start))
    with while_(lambda: counter.value < stop):
        current = counter.value
        yield current
        counter.value = current + step


def return_(value: Value | None = None) -> None:
    builder = _builder.get()
    builder.ret_void() if value is None else builder.ret(value.ir)


@contextlib.contextmanager
def function(module: ir.Module, name: str, result: ir.Type, *parameters: ir.Type) -> Iterator[list[Value]]:
    """Defines a function, whose body is the `with` block."""
    defined = ir.Function(module, ir.FunctionType(result, parameters), name)
    defined.attributes.add("noinline")
    defined.attributes.add("nounwind")
    entry, body = defined.append_basic_block(), defined.append_basic_block()
    builder = ir.IRBuilder(entry)
    builder.branch(body)
    builder.position_at_end(body)
    token = _builder.set(builder)
    try:
        yield [Value(argument) for argument in defined.args]
    finally:
        _builder.reset(token)

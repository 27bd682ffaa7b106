"""Reads, from the StableHLO lowered so far, the element-wise work that makes an operand."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import canonicalize_dtype
from jax.interpreters.mlir import ir

from jaxsoftmax._core.drift import Drift, after_step, is_half
from jaxsoftmax._core.expressions import ELEMENTWISE

Mlir = Any
"""A value, operation, block or symbol table. MLIR types these too loosely to say what each one has."""

_STEPS = {x.stablehlo: x.function for x in ELEMENTWISE.values() if x.stablehlo}
_LOGIC = {"and", "or", "not"}  # The only steps that may give integers or booleans, comparisons apart.
_DTYPES = {
    "i1": np.dtype(bool),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "bf16": np.dtype(jnp.bfloat16),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
_ARGUMENT = "argument"
# XLA writes the results of these to memory, whatever uses them.
_STORED = {"constant", "convolution", "custom_call", "dot_general", "scatter", "while"}
_OFTEN_KEPT = {"constant", "custom_call", "optimization_barrier", "while"}
_MOVES_DATA = {"dynamic_slice", "reshape", "slice", "transpose"}
_MOST_STEPS = 12  # Each is repeated in every pass over the row.


@dataclasses.dataclass(frozen=True)
class Source:
    """An array that steps start from."""

    value: Mlir
    shape: tuple[int, ...]
    """Its shape, given the operand's rank."""
    dtype: np.dtype

    @property
    def is_temporary(self) -> bool:
        return _name(_maker(_before(self.value, {"reshape"}))) not in (_ARGUMENT, *_OFTEN_KEPT)

    @property
    def drift(self) -> Drift:
        """XLA makes half-precision values in float32, and may give them to other operations unrounded."""
        origin = _before(self.value, _MOVES_DATA)
        is_given = _is_main(origin.owner) if _maker(origin) is None else _name(_maker(origin)) == "constant"
        return Drift.LAST_BITS if is_half(self.dtype) and not is_given else Drift.NONE


class Step(NamedTuple):
    function: Callable[..., Array]
    dtype: np.dtype
    inputs: tuple["Step | Source", ...]
    drift: Drift


def producer(operand: Source, widest: np.dtype, functions: Mlir) -> Step | Source | None:
    """How an operand is made from stored or smaller arrays, in floats no wider than `widest`, if it is."""
    try:
        return _Reader(operand.shape, widest, functions).read(operand.value, range(len(operand.shape)), ())
    except _Opaque:
        return None


def sources(made: Step | Source) -> list[Source]:
    return [made] if isinstance(made, Source) else [x for part in made.inputs for x in sources(part)]


def is_transposed(value: Mlir) -> bool:
    return _name(_maker(_before(value, {"convert"}))) == "transpose"


def is_lowering_main() -> bool:
    """Whether new operations go straight into the program's entry function, outside any loop or call."""
    return _is_main(ir.InsertionPoint.current.block)


def _is_main(block: Mlir) -> bool:
    owner = block.owner.operation
    return owner.name == "func.func" and ir.StringAttr(owner.attributes["sym_name"]).value == "main"


class _Opaque(Exception):
    """XLA must make this value in a pass of its own, and will do the steps around it on the way."""


class _Reader:
    def __init__(self, shape: tuple[int, ...], widest: np.dtype, functions: Mlir):
        self.shape, self.widest, self.functions = shape, widest, functions
        self.steps_left = _MOST_STEPS

    def read(self, value: Mlir, axes: Sequence[int], calls: tuple[Mlir, ...]) -> Step | Source:
        """`axes` places each of its dimensions in the operand. `calls` are the calls that it is inside."""
        operation, dtype = _maker(value), self._dtype(value)
        if operation is None and calls:
            return self.read(calls[-1].operands[value.arg_number], axes, calls[:-1])
        if _name(operation) == "convert" and operation.operands[0].type == value.type:
            return self.read(operation.operands[0], axes, calls)
        if _name(operation) == "broadcast_in_dim":
            placed = [axes[axis] for axis in operation.attributes["broadcast_dimensions"]]
            if placed == sorted(placed):
                return self.read(operation.operands[0], placed, calls)
        if calls:
            return self._step(value, axes, calls)
        sizes = dict(zip(axes, value.type.shape, strict=True))
        source = Source(value, tuple(sizes.get(axis, 1) for axis in range(len(self.shape))), dtype)
        if math.prod(source.shape) < math.prod(self.shape) or _is_stored(value):
            return source
        try:
            return self._step(value, axes, calls)
        except _Opaque:
            if dtype == np.bool_:  # Storing a mask costs a quarter of storing what it selects.
                return source
            raise

    def _step(self, value: Mlir, axes: Sequence[int], calls: tuple[Mlir, ...]) -> Step | Source:
        operation, dtype = _maker(value), self._dtype(value)
        if operation.name == "func.call":
            *_, returns = self.functions[operation.attributes["callee"].value].entry_block.operations
            return self.read(returns.operands[value.result_number], axes, (*calls, operation))
        function = _function(operation, dtype)
        self.steps_left -= 1
        if function is None or self.steps_left < 0:
            raise _Opaque
        inputs = [self.read(x, axes if x.type.rank else (), calls) for x in operation.operands]
        drift = after_step(_name(operation), [x.drift for x in inputs], inputs[0].dtype, dtype)
        if drift is None:
            raise _Opaque
        return Step(function, dtype, tuple(inputs), drift)

    def _dtype(self, value: Mlir) -> np.dtype:
        dtype = _DTYPES.get(str(value.type.element_type))
        if dtype is None or dtype != canonicalize_dtype(dtype) or not value.type.has_static_shape:
            raise _Opaque
        if _is_float(dtype) and dtype.itemsize > self.widest.itemsize:
            raise _Opaque
        return dtype


def _function(operation: Mlir, dtype: np.dtype) -> Callable[..., Array] | None:
    match _name(operation):
        case "select":
            return jnp.where
        case "compare" if _choice(operation, "compare_type") in ("FLOAT", "SIGNED"):
            return _STEPS[_choice(operation, "comparison_direction")]
        case "convert" if _is_float(dtype):
            return jnp.asarray  # Every step's result is converted to its type.
        case name:
            return _STEPS.get(name) if _is_float(dtype) or name in _LOGIC else None


def _choice(operation: Mlir, attribute: str) -> str:
    """Reads an enumerated attribute, which prints as `#stablehlo<comparison_direction GT>`."""
    return str(operation.attributes[attribute]).split()[-1].rstrip(">")


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _maker(value: Mlir) -> Mlir:
    """The operation whose result it is, or None for an argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def _name(operation: Mlir) -> str:
    return _ARGUMENT if operation is None else operation.name.removeprefix("stablehlo.")


def _before(value: Mlir, names: set[str]) -> Mlir:
    """What `value` was before any operations with these names."""
    operation = _maker(value)
    return _before(operation.operands[0], names) if _name(operation) in names else value


def _is_stored(value: Mlir) -> bool:
    return _name(_maker(_before(value, _MOVES_DATA))) in (_ARGUMENT, *_STORED)

"""Evaluates the element-wise part of a formula on vectors."""

import operator
from collections.abc import Callable, Collection, Sequence

from jaxsoftmax._core.expressions import Node, ancestors
from jaxsoftmax._cpu import simd, storage, vector_math
from jaxsoftmax._cpu.simd import Value, where


def _shift(instruction: Callable[[Value, Value], Value], saturates: bool = False) -> Callable[..., Value]:
    """XLA defines a shift by the whole width or more, and LLVM does not."""

    def shift(x: Value, bits: Value) -> Value:
        width = simd.bit_width(x.element)
        return where((bits >= 0) & (bits < width), instruction(x, bits), x >> (width - 1) if saturates else 0)

    return shift


# For each operation of `expressions.ELEMENTWISE`.
ON_VECTORS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "eq": Value.equals,
    "ne": Value.differs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": _shift(operator.lshift),
    "shift_right_logical": _shift(Value.shift_right_logical),
    "shift_right_arithmetic": _shift(operator.rshift, saturates=True),
    "max": lambda a, b: where((a > b) | a.differs(a), a, b),
    "min": lambda a, b: where((a < b) | a.differs(a), a, b),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "select_n": lambda condition, if_false, if_true: where(condition, if_true, if_false),
    "sqrt": lambda x: simd.intrinsic("sqrt", x),
    "exp": vector_math.exp,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "tanh": vector_math.tanh,
}


def apply(node: Node, inputs: Sequence[Value], lanes: int, precise: bool) -> Value:
    match node.operation:
        case "constant":
            return simd.constant(node.detail, storage.computed_as(node.dtype), lanes)
        case "convert_element_type" if node.dtype in (storage.BFLOAT16, storage.FLOAT16):
            return storage.decode(storage.encode(inputs[0], node.dtype), node.dtype)
        case "convert_element_type":
            return inputs[0].convert(storage.computed_as(node.dtype))
        case "row_exp":
            return vector_math.exp_nonpositive(*inputs, precise=precise)
    return ON_VECTORS[node.operation](*inputs)


def evaluate(
    nodes: Sequence[Node], given: Collection[Node], read: Callable[[Node], Value], lanes: int, precise: bool
) -> list[Value]:
    """The values of `nodes`, computed from those of the `given` nodes, which `read` supplies."""
    values: dict[Node, Value] = {}
    for node in ancestors(nodes, stop=given):
        values[node] = (
            read(node) if node in given else apply(node, [values[x] for x in node.inputs], lanes, precise)
        )
    return [values[node] for node in nodes]

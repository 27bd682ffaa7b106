"""Scalar JAX code as a graph that kernels can compute, and the one table of what it may contain."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params

from jaxsoftmax._core.derivatives import attached_p


class Elementwise(NamedTuple):
    function: Callable[..., Array]
    stablehlo: str | None = None
    """Its name in a lowered program, if a kernel may take it over from there. See `producers.py`."""


ELEMENTWISE = {
    "add": Elementwise(lax.add, "add"),
    "sub": Elementwise(lax.sub, "subtract"),
    "mul": Elementwise(lax.mul, "multiply"),
    "div": Elementwise(lax.div, "divide"),
    "neg": Elementwise(lax.neg, "negate"),
    "abs": Elementwise(lax.abs, "abs"),
    "max": Elementwise(lax.max, "maximum"),
    "min": Elementwise(lax.min, "minimum"),
    "and": Elementwise(lax.bitwise_and, "and"),
    "or": Elementwise(lax.bitwise_or, "or"),
    "not": Elementwise(lax.bitwise_not, "not"),
    "xor": Elementwise(lax.bitwise_xor),
    **{name: Elementwise(getattr(lax, name), name.upper()) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "shift_left": Elementwise(lax.shift_left),
    "shift_right_logical": Elementwise(lax.shift_right_logical),
    "shift_right_arithmetic": Elementwise(lax.shift_right_arithmetic),
    "select_n": Elementwise(lax.select_n),
    "sign": Elementwise(lax.sign),
    "sqrt": Elementwise(lax.sqrt),
    "exp": Elementwise(lax.exp),
    "log": Elementwise(lax.log),
    "log1p": Elementwise(lax.log1p),
    "tanh": Elementwise(lax.tanh),
}
"""By the name of JAX's primitive. Both kernel back ends compute all of these."""


def _integer_pow(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    if y < 2:
        return x if y else lax.full_like(x, 1)
    root = _integer_pow(x, y // 2)
    return root * root * x if y % 2 else root * root


COMPOSITE: dict[str, Callable[..., Array]] = {
    "integer_pow": _integer_pow,
    "square": lambda x: x * x,
    "logistic": lambda x, **_: 1 / (1 + lax.exp(-x)),
    "is_finite": lambda x: abs(x) < math.inf,
    "copy": lambda x: x,
    "stop_gradient": lambda x: x,
}
"""Primitives that are rewritten in terms of those. Each takes the primitive's parameters too."""

REDUCTIONS = ("row_max", "row_sum")
_ROW_OPERATIONS = (*REDUCTIONS, "row_index", "row_exp")
_KNOWN = {*ELEMENTWISE, *_ROW_OPERATIONS, "operand", "constant", "convert_element_type"}
_PLAIN_CALLS = ("closed_call", "custom_jvp_call", "jit")  # Each runs its body exactly once.


def _marker(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, *_, **__: ShapedArray((), x.dtype))
    return primitive


MARKERS = {name: _marker(name) for name in _ROW_OPERATIONS}
"""Stand-ins, while code is traced, for the operations that each back end does in its own way."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One value of an expression."""

    operation: str
    """Whatever kernels cannot compute has a name that `unsupported` reports."""
    dtype: np.dtype
    inputs: tuple["Node", ...] = ()
    detail: Any = None
    """An operand's position, a constant's value, or how many reductions were made earlier."""
    per_entry: bool = False
    """Whether it varies along the row."""
    stage: int = 0
    """How many passes over the row must finish before it can be computed."""


def ancestors(nodes: Iterable[Node], stop: Collection[Node] = ()) -> list[Node]:
    """`nodes` and all that they need, each after its inputs, looking no further than `stop`."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for source in () if node in stop else node.inputs:
                visit(source)
            found[node] = None

    for node in nodes:
        visit(node)
    return list(found)


def unsupported(nodes: Iterable[Node]) -> str | None:
    missing = {node.operation for node in nodes} - _KNOWN
    return f"kernels cannot compute {', '.join(sorted(missing))}" if missing else None


def trace(function: Callable[..., object], arguments: Sequence[Node]) -> list[Node]:
    traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), x.dtype) for x in arguments))
    results = _nodes(traced.jaxpr, arguments)
    if traced.effects:
        return [dataclasses.replace(x, operation="side effects", inputs=(x,)) for x in results]
    return results


def _nodes(jaxpr: Jaxpr, arguments: Sequence[Node]) -> list[Node]:
    known = {variable: Node("array constants", _dtype(variable)) for variable in jaxpr.constvars}
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Var | Literal) -> Node:
        return Node("constant", _dtype(atom), detail=atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _outputs(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _outputs(equation: JaxprEqn, inputs: list[Node]) -> list[Node]:
    name = _operation(equation)
    if name in _PLAIN_CALLS:
        return _nodes(next(jaxprs_in_params(equation.params)), inputs)
    if name in COMPOSITE:
        return trace(functools.partial(COMPOSITE[name], **equation.params), inputs)
    if equation.primitive is attached_p:
        return inputs[: len(equation.outvars)]
    reduces = name in REDUCTIONS
    node = functools.partial(
        Node,
        inputs=tuple(inputs),
        detail=equation.params.get("ordinal"),
        per_entry=name == "row_index" or (not reduces and any(x.per_entry for x in inputs)),
        stage=max((x.stage for x in inputs), default=0) + reduces,
    )
    return [node(name, _dtype(variable)) for variable in equation.outvars]


def _operation(equation: JaxprEqn) -> str:
    """The primitive's name, qualified where it is put to a use that kernels do not cover."""
    name, dtypes = equation.primitive.name, list(map(_dtype, equation.invars))
    if name == "select_n" and (dtypes[0] != np.bool_ or len(dtypes) != 3):
        return "select_n by index"
    if name in ("lt", "le", "gt", "ge", "max", "min") and dtypes[0] == np.bool_:
        return f"{name} of booleans"
    if name == "div" and dtypes[0].kind in "iu":
        return "div of integers"
    return name


def _dtype(atom: Var | Literal) -> np.dtype:
    return atom.aval.dtype  # type: ignore[attr-defined]

"""Orders a formula's work into passes over the row.

The formula is traced on scalars. Each reduction must see the whole row before anything that uses
it can start, so reductions fall into stages, and each stage takes one pass.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Literal, Primitive, jaxprs_in_params

from jaxsoftmax._backends.interface import RowCall
from jaxsoftmax._derivative_rules import attached_p

REDUCTIONS = ("row_max", "row_sum")

_PLAIN_CALLS = ("closed_call", "custom_jvp_call", "jit")  # Each runs its body exactly once.


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One value of a formula."""

    operation: str
    """A JAX primitive's name, "operand", "constant", or a `Row` operation prefixed with "row_".

    Whatever else the formula does gets a name that no kernel knows, which sends it to plain JAX.
    """
    dtype: np.dtype
    inputs: tuple["Node", ...] = ()
    detail: Any = None
    """An operand's position, a constant's value, or how many reductions the formula made earlier."""
    per_entry: bool = False
    """Whether it varies along the row."""
    stage: int = 0
    """How many passes must finish before it can be computed."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    results: tuple[Node, ...]
    stages: tuple[tuple[Node, ...], ...]
    """The reductions that each pass computes."""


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


def schedule(call: RowCall, operands: Sequence[Any]) -> Schedule:
    per_entry = tuple(any(x.shape[axis] != 1 for axis in call.axes) for x in operands)
    # Without the fields that change nothing here, more calls share a schedule, and so a kernel.
    call = RowCall(call.formula, call.operand_tree, (), call.reduces, call.result_dtypes, call.compute_dtype)
    return _schedule(call, tuple(x.dtype for x in operands), per_entry, jax.enable_x64.value)


@functools.lru_cache(maxsize=1024)
def _schedule(
    call: RowCall, dtypes: tuple[np.dtype, ...], per_entry: tuple[bool, ...], x64: bool
) -> Schedule:
    del x64  # It is part of the key, because it decides the types of constants.
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    traced: Any = jax.make_jaxpr(lambda *xs: call.evaluate(_MarkingRow(), xs))(*scalars)
    operands = [Node("operand", dtypes[i], detail=i, per_entry=per_entry[i]) for i in range(len(dtypes))]
    results = _nodes(traced.jaxpr, operands)
    if traced.effects:
        results = [Node("side effects", x.dtype, (x,), per_entry=x.per_entry, stage=x.stage) for x in results]
    reductions = [node for node in ancestors(results) if node.operation in REDUCTIONS]
    passes = sorted({node.stage for node in reductions})
    return Schedule(tuple(results), tuple(tuple(n for n in reductions if n.stage == k) for k in passes))


def _nodes(jaxpr: Any, arguments: Sequence[Node]) -> list[Node]:
    known = {variable: Node("array constants", variable.aval.dtype) for variable in jaxpr.constvars}
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Node:
        dtype = atom.aval.dtype
        return Node("constant", dtype, detail=atom.val) if isinstance(atom, Literal) else known[atom]

    equation: Any
    for equation in jaxpr.eqns:
        name, inputs = _operation(equation), list(map(read, equation.invars))
        if name in _PLAIN_CALLS:
            outputs = _nodes(next(jaxprs_in_params(equation.params)), inputs)
        elif equation.primitive is attached_p:
            outputs = inputs[: len(equation.outvars)]
        else:
            reduces = name in REDUCTIONS
            node = functools.partial(
                Node,
                inputs=tuple(inputs),
                detail=equation.params.get("ordinal"),
                per_entry=name == "row_index" or (not reduces and any(x.per_entry for x in inputs)),
                stage=max((x.stage for x in inputs), default=0) + reduces,
            )
            outputs = [node(name, variable.aval.dtype) for variable in equation.outvars]
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _operation(equation: Any) -> str:
    """The primitive's name, qualified where it is put to a use that kernels do not cover."""
    name, dtypes = equation.primitive.name, [x.aval.dtype for x in equation.invars]
    if name == "select_n" and (dtypes[0] != np.bool_ or len(dtypes) != 3):
        return "select_n by index"
    if name in ("lt", "le", "gt", "ge", "max", "min") and dtypes[0] == np.bool_:
        return f"{name} of booleans"
    if name == "div" and dtypes[0].kind in "iu":
        return "div of integers"
    return name


def _marker(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, *_, **__: ShapedArray((), x.dtype))
    return primitive


_index_p, _max_p, _sum_p, _exp_p = map(_marker, ("row_index", "row_max", "row_sum", "row_exp"))


class _MarkingRow:
    """Leaves a mark in the trace for each `Row` operation."""

    def __init__(self) -> None:
        self.ordinals: Iterator[int] = itertools.count()

    @property
    def index(self) -> Array:
        return _index_p.bind(np.int32(0))

    def max(self, values: Array) -> Array:
        return _max_p.bind(values, ordinal=next(self.ordinals))

    def sum(self, values: Array) -> Array:
        return _sum_p.bind(values, ordinal=next(self.ordinals))

    total = sum

    def exp(self, exponent: Array, lost: Array | None = None) -> Array:
        return _exp_p.bind(exponent) if lost is None else _exp_p.bind(exponent, lost)

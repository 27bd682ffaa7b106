"""Gives values derivative rules that JAX cannot drop.

JAX discards a `custom_jvp`'s rule in places, such as `jet` and the forward half of a differentiated `scan`,
and then differentiates the function's body. A primitive's rule always stays.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jaxsoftmax._core import jax_internals
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.settings import Settings

T = TypeVar("T")

Jvp = Callable[..., tuple[Tree, Tree]]
"""`jvp(static, result, operands, tangents)` returns the result and its tangent.

`tangents` is shaped like `operands`, with None for each array that is not being differentiated.
"""
FlatJvp = Callable[[list[Array], list[Array], list[Array | None]], tuple[Tree, Tree]]


def attach_jvp(jvp: Jvp, static: Hashable, result: Tree, operands: Tree) -> Tree:
    """`result`, which `jvp` differentiates in `operands`. Any derivative that it had is ignored.

    It must have been computed from `operands`, so that `vmap` gives it the batch axes of its tangent.
    """
    results, result_tree = jax.tree.flatten(result)
    flat, operand_tree = jax.tree.flatten(operands)
    rule = _Rule(jvp, static, result_tree, operand_tree, Settings.current())
    if jax_internals.is_in_pallas_kernel():
        return jax.tree.unflatten(result_tree, _attached_in_pallas(rule, results, flat))
    return jax.tree.unflatten(result_tree, attached_p.bind(*results, *flat, rule=rule, count=len(results)))


def with_jvp(function: Callable[..., Tree], jvp: Jvp) -> Callable[..., Tree]:
    """Differentiates `function(static, *operands)` by `jvp`."""
    # `function` runs in the caller's trace, where lowering can see what makes its operands.
    return lambda static, *operands: attach_jvp(
        jvp, static, function(static, *lax.stop_gradient(operands)), operands
    )


def with_derivative(function: Callable[..., Tree], derivative: Callable[..., Tree]) -> Callable[..., Tree]:
    """`with_jvp`, for a `derivative` that returns only the tangent."""
    return with_jvp(function, lambda static, result, *rest: (result, derivative(static, result, *rest)))


def with_zeros(operands: Tree, tangents: Tree) -> Tree:
    """A `Jvp`'s tangents as `jax.jvp` takes them: with zeros in place of None."""
    return jax.tree.map(lambda x, t: zero_from_primal(x) if t is None else t, operands, tangents)


def refined(rough: Array, exact: Array) -> Array:
    """The value of `exact` with the derivatives of `rough`, a plainer form of the same quantity."""
    return attach_jvp(_same_tangent, None, exact, rough)


def _same_tangent(_: None, exact: Array, rough: Array, tangent: Array) -> tuple[Array, Array]:
    return exact, tangent


def new_primitive(name: str, result_types: Callable[..., Tree]) -> Primitive:
    """A primitive with a list of results, which `jet` differentiates through its JVP rule."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)
    jet.jet_rules[primitive] = functools.partial(_taylor_series, primitive)
    return primitive


def _taylor_series(
    primitive: Primitive, operands: Tree, series: Tree, **parameters: object
) -> tuple[Tree, Tree]:
    def moved(x: Array, terms: Sequence[Array], time: Array) -> Array:
        if not jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact):
            return x
        time = time.astype(jax.typeof(x).dtype)
        return x + sum(term * time**power for power, term in enumerate(terms, 1))

    def along_path(time: Array) -> list[Array]:
        return primitive.bind(*map(functools.partial(moved, time=time), operands, series), **parameters)

    def slope(function: Callable[[Array], Tree], time: Array) -> Tree:
        tangents = jax.jvp(function, (time,), (jnp.ones_like(time),))[1]
        return [t if t.dtype != jax.dtypes.float0 else jnp.zeros(t.shape) for t in tangents]

    derivative, terms = along_path, []
    for order in range(1, len(series[0]) + 1):
        derivative = functools.partial(slope, derivative)
        terms.append([x / math.factorial(order) for x in derivative(jnp.zeros(()))])
    return primitive.bind(*operands, **parameters), list(map(list, zip(*terms, strict=True)))


@dataclasses.dataclass(frozen=True)
class _Rule:
    """A `Jvp` on flat lists."""

    jvp: Jvp
    static: Hashable
    result_tree: PyTreeDef
    operand_tree: PyTreeDef
    settings: Settings

    def __repr__(self) -> str:
        return "jvp"

    def __call__(
        self, results: list[Array], operands: list[Array], tangents: list[Array | None]
    ) -> tuple[Tree, Tree]:
        primals, moving = map(self.operand_tree.unflatten, (operands, tangents))
        with self.settings.restored():
            # Attached again, the rule serves the derivatives of every order that are taken around this one.
            result = attach_jvp(self.jvp, self.static, self.result_tree.unflatten(results), primals)
            result, tangent = self.jvp(self.static, result, primals, moving)
        return jax.tree.leaves(result), jax.tree.leaves(tangent)


@dataclasses.dataclass(frozen=True)
class _MappedRule:
    """A rule under `vmap`, whose axis it may name."""

    rule: FlatJvp
    dims: tuple[int | None, ...]
    axis: Any = dataclasses.field(repr=False)

    def __call__(
        self, results: list[Array], operands: list[Array], tangents: list[Array | None]
    ) -> tuple[Tree, Tree]:
        result_dims, operand_dims = list(self.dims[: len(results)]), list(self.dims[len(results) :])
        return jax.vmap(
            self.rule,
            in_axes=(result_dims, operand_dims, operand_dims),
            out_axes=(result_dims, result_dims),
            axis_name=self.axis.name,
            axis_size=self.axis.size,
            spmd_axis_name=self.axis.spmd_name,
        )(results, operands, tangents)


def _results(*arrays: T, rule: FlatJvp, count: int) -> list[T]:
    return list(arrays[:count])


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Array], *, rule: FlatJvp, count: int
) -> tuple[Tree, Tree]:
    results, operands = list(arrays[:count]), list(arrays[count:])
    moving = _moving(tangents[count:])
    if all(t is None for t in moving):
        zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
        return attached_p.bind(*arrays, rule=rule, count=count), zeros
    return rule(results, operands, moving)


def _moving(tangents: Sequence[Array]) -> list[Array | None]:
    return [None if isinstance(t, ad.Zero) or t.dtype == jax.dtypes.float0 else t for t in tangents]


def _batch(
    axis: Any, arrays: Sequence[Array], dims: Sequence[int | None], *, rule: FlatJvp, count: int
) -> Tree:
    mapped = _MappedRule(rule, tuple(dims), axis)
    return attached_p.bind(*arrays, rule=mapped, count=count), list(dims[:count])


attached_p = new_primitive("attached", _results)
attached_p.def_impl(_results)
mlir.register_lowering(
    attached_p, lambda _, *values, **parameters: _results(*values, **parameters), cacheable=False
)
ad.primitive_jvps[attached_p] = _jvp
batching.fancy_primitive_batchers[attached_p] = _batch

# Pallas cannot lower that primitive, nor a rule that takes symbolic zeros.
_attached_in_pallas = jax.custom_jvp(lambda rule, results, operands: results, nondiff_argnums=(0,))
_attached_in_pallas.defjvp(lambda rule, primals, tangents: rule(*primals, _moving(tangents[1])))

"""Attaches first derivatives, which are formulas too, to the operations that they belong to."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxsoftmax._backends.interface import Formula, Row
from jaxsoftmax._rows.operations import Rows


def with_jvp(function: Callable[..., Any], jvp: Callable[..., tuple[Any, Any]]) -> Callable[..., Any]:
    """Differentiates `function(static, *operands)` by `jvp(static, result, operands, tangents)`.

    That returns the result and its tangent. `tangents` is shaped like `operands`, with None for each
    array that is not being differentiated.
    """

    # `function` stays outside the `custom_jvp`, inside which lowering could not see what makes its operands.
    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def attach(static: Any, result: Any, operands: Any) -> Any:
        return result

    def rule(static: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
        result = attach(static, *primals)
        moving = jax.tree.map(lambda t: None if _is_zero(t) else t, tangents[1])
        if not jax.tree.leaves(moving):
            return result, jax.tree.map(jnp.zeros_like, result)
        return jvp(static, result, primals[1], moving)

    attach.defjvp(rule, symbolic_zeros=True)
    return lambda static, *operands: attach(static, function(static, *lax.stop_gradient(operands)), operands)


def with_derivative(function: Callable[..., Any], derivative: Callable[..., Any]) -> Callable[..., Any]:
    """`with_jvp`, for a `derivative` that returns only the tangent."""
    return with_jvp(function, lambda static, result, *rest: (result, derivative(static, result, *rest)))


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


class Gradient(NamedTuple):
    """What a gradient formula returns: a value for each entry, and which entries take part at all."""

    values: Array
    live: Array


def reduction_tangent(
    gradients: Sequence[Formula], rows: Rows, operands: Any, tangents: Any, dtype: DTypeLike
) -> Array:
    """The tangent of a function from a row to one number.

    `gradients` has a formula for each differentiable operand. These come first, and are full-sized
    arrays, or pytrees such as `Logits` whose first leaf is one. The gradient is never stored:
    reverse mode computes it from the operands and scales it in the same kernel.
    """
    terms = [
        rows.linear(_Dot(gradient), ScaledGradient(gradient), operands, moving[0], dtype=dtype, reduces=True)
        for gradient, moving in zip(gradients, map(jax.tree.leaves, tangents), strict=False)
        if moving
    ]
    return functools.reduce(jnp.add, terms)


@dataclasses.dataclass(frozen=True)
class _Dot:
    gradient: Formula

    def __call__(self, row: Row, operands: Any, tangent: Array) -> Array:
        values, live = self.gradient(row, *operands)
        return row.sum(jnp.where(live, values, 0) * jnp.where(live, tangent, 0))


@dataclasses.dataclass(frozen=True)
class ScaledGradient:
    gradient: Formula

    def __call__(self, row: Row, operands: Any, cotangent: Array) -> Array:
        values, live = self.gradient(row, *operands)
        return jnp.where(live, values * cotangent, 0)

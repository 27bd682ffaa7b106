"""First derivatives of reductions, which are formulas too."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._rows.call import Formula, Row
from jaxsoftmax._rows.operations import Rows


class Gradient(NamedTuple):
    """What a gradient formula returns: a value for each entry, and which entries take part at all."""

    values: Array
    live: Array


def reduction_tangent(
    gradients: Sequence[Formula], rows: Rows, operands: Tree, tangents: Tree, dtype: DTypeLike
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

    def __call__(self, row: Row, operands: Tree, tangent: Array) -> Array:
        values, live = self.gradient(row, *operands)
        return row.sum(jnp.where(live, values, 0) * jnp.where(live, tangent, 0))


@dataclasses.dataclass(frozen=True)
class ScaledGradient:
    gradient: Formula

    def __call__(self, row: Row, operands: Tree, cotangent: Array) -> Array:
        values, live = self.gradient(row, *operands)
        return jnp.where(live, values * cotangent, 0)

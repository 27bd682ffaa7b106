"""Reductions whose gradient needs only a few numbers per row from the forward pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsoftmax._core.derivatives import with_jvp, with_zeros
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._rows.call import Formula, Row
from jaxsoftmax._rows.derivatives import ScaledGradient, reduction_tangent
from jaxsoftmax._rows.operations import Rows, working_dtype


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A differentiable function from a row to one number. `formula` returns that, and a summary of the row.

    `gradients` are as in `reduction_tangent`, and get the summary after the operands. They then have no
    reduction to repeat, so the backward pass is one sweep, with nothing to send between devices. Operands
    that have no gradient formula are differentiated through `formula`. Results are float32 or wider.
    """

    formula: Formula
    gradients: tuple[Formula, ...]

    def __call__(self, rows: Rows, *operands: Tree) -> Array:
        return _reduce((self, rows), *operands).squeeze(rows.axes)

    def value_and_summary(self, rows: Rows, *operands: Tree) -> tuple[Array, Tree]:
        dtype = _dtype(operands)
        scalars = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((), dtype if _is_float(x) else x.dtype), operands
        )
        tree: Any = jax.tree.structure(jax.eval_shape(functools.partial(self.formula, _OneEntry()), *scalars))
        return tree.unflatten(rows.unfused.reduce(self.formula, *operands, dtypes=[dtype] * tree.num_leaves))

    def pull_back(self, rows: Rows, operands: Tree, cotangent: Array, dtype: DTypeLike) -> Array:
        """The first operand's cotangent. `operands` end with the summary."""
        return rows.unfused.map(ScaledGradient(self.gradients[0]), operands, cotangent, dtype=dtype)


class _OneEntry:
    """The simplest `Row`, which serves to learn what a formula returns."""

    index = np.int32(0)
    max = sum = total = staticmethod(lambda values: values)
    exp = staticmethod(lambda exponent, lost=None: jnp.exp(exponent))


@dataclasses.dataclass(frozen=True)
class _Value:
    formula: Formula

    @property
    def __name__(self) -> str:
        return self.formula.__name__

    def __call__(self, row: Row, *operands: Tree) -> Array:
        return self.formula(row, *operands)[0]


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _dtype(operands: Tree) -> np.dtype:
    return working_dtype(*(x.dtype for x in jax.tree.leaves(operands)))


def _value(static: tuple[Reduction, Rows], *operands: Tree) -> Array:
    reduction, rows = static
    return rows.reduce(_Value(reduction.formula), *operands, dtypes=[_dtype(operands)])[0]


def _jvp(static: tuple[Reduction, Rows], _: Array, operands: Tree, tangents: Tree) -> tuple[Array, Array]:
    reduction, rows = static
    value, summary = reduction.value_and_summary(rows, *operands)
    known, terms = len(reduction.gradients), []
    if jax.tree.leaves(tangents[:known]):
        summarised = (*operands, summary)
        terms.append(reduction_tangent(reduction.gradients, rows.unfused, summarised, tangents, value.dtype))
    if jax.tree.leaves(tangents[known:]):
        rest = functools.partial(_value, static, *operands[:known])
        filled = with_zeros(operands[known:], tangents[known:])
        terms.append(jax.jvp(rest, operands[known:], filled)[1])
    return value, functools.reduce(jnp.add, terms)


_reduce = with_jvp(_value, _jvp)

"""The logarithm of a sum of exponentials, plain or weighted."""

from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import Array

from jaxsoftmax._arguments import Arguments, ArrayInput, Axis, AxisName, RowOptions
from jaxsoftmax._core.derivatives import with_derivative
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._rows import (
    Distribution,
    Gradient,
    Logits,
    Row,
    Rows,
    nan_where,
    reduction_tangent,
    working_dtype,
)
from jaxsoftmax._weighted_logsumexp import weighted_logsumexp

_CHECK = Arguments("logsumexp")


@overload
def logsumexp(
    a: ArrayInput,
    axis: Axis = None,
    b: ArrayInput | None = None,
    keepdims: bool = False,
    return_sign: Literal[False] = False,
    where: ArrayInput | None = None,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array: ...
@overload
def logsumexp(
    a: ArrayInput,
    axis: Axis = None,
    b: ArrayInput | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayInput | None = None,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Any: ...
def logsumexp(
    a: ArrayInput,
    axis: Axis = None,
    b: ArrayInput | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayInput | None = None,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array | tuple[Array, Array]:
    """`log(sum(b * exp(a)))`, without overflow and without losing results near zero.

    A row with nothing kept gives `-inf`, one with a kept NaN gives NaN, and one with `+inf` gives `+inf`.

    Args:
        a: The exponents, real or complex.
        axis: The axis, or axes, to sum over. None, the default, means all of them.
        b: Weights that broadcast with `a`. An entry with weight 0 adds nothing, whatever `a` holds.
        keepdims: Whether the summed axes stay, with length 1.
        return_sign: Whether to return the log of the sum's magnitude, and its sign. Without it, a
            negative sum gives NaN.
        where: True for the entries to keep. The others affect nothing.
        axis_name: The mapped axis, if any, over which rows are split.
        implementation: "xla" for plain JAX, "kernel" for this platform's kernel, None for the faster.

    Returns:
        One value per row, or with `return_sign` a pair of them.

    Examples:
        >>> logsumexp([0.0, -20.0])
        Array(2.0611537e-09, dtype=float32)
    """
    check = _CHECK
    arrays = check.array("a", a), check.optional_array("b", b), check.optional_array("where", where)
    return _compiled(
        check.row_options(axis, axis_name, implementation), bool(keepdims), bool(return_sign), *arrays
    )


@inlined_jit(static_argnums=(0, 1, 2))
def _compiled(
    options: RowOptions, keepdims: bool, return_sign: bool, a: Array, b: Array | None, where: Array | None
) -> Array | tuple[Array, Array]:
    if b is None and not jnp.iscomplexobj(a):
        rows, logits = _CHECK.logits("a", a, options, where)
        value = logsumexp_rows(rows, logits)
        result: Array | tuple[Array, Array] = value
        if return_sign:
            result = value, nan_where(jnp.isnan(value), (value != -jnp.inf).astype(value.dtype))
    else:
        a, b = _promote(a, b)
        where = None if where is None else _CHECK.booleans("where", where)
        a, b, where = _CHECK.align(a=a, b=b, where=where)
        rows = _CHECK.rows(a.ndim, options)
        result = weighted_logsumexp(rows, a, b, where, return_sign)
    return result if keepdims else jax.tree.map(lambda x: x.squeeze(rows.axes), result)


def _promote(a: Array, b: Array | None) -> tuple[Array, Array]:
    """Gives `a` the result's type. A Python weight does not widen that, and is not rounded to it."""
    b = jnp.asarray(1 if b is None else b)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(a, b, float)
    return jnp.asarray(a, dtype), b.astype(working_dtype(dtype))


def _logsumexp(row: Row, logits: Logits) -> Array:
    return Distribution(row, logits).logsumexp


def _logsumexp_gradient(row: Row, logits: Logits) -> Gradient:
    p = Distribution(row, logits)
    return Gradient(p.probabilities, p.live(p.total))


def logsumexp_derivative(rows: Rows, result: Array, operands: Tree, tangents: Tree) -> Array:
    return reduction_tangent([_logsumexp_gradient], rows, operands, tangents, result.dtype)


logsumexp_rows = with_derivative(
    lambda rows, logits: rows.reduce(_logsumexp, logits, dtypes=[logits.x.dtype])[0], logsumexp_derivative
)

"""Attention in plain JAX with all scores held at once: the definition, and the work on each block."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._attention.operands import Operands, Result, like_output
from jaxsoftmax._core.derivatives import with_derivative
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._online import chunk_state, relative_total
from jaxsoftmax._rows import Logits, Rows, finite, nan_where, working_dtype
from jaxsoftmax._softmax import softmax_rows


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An `einsum` over any batch axes that accumulates in float32 or wider."""
    wide, narrow = working_dtype(a.dtype, b.dtype), min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    subscripts = "..." + subscripts.replace(",", ",...").replace("->", "->...")

    def multiply(dtype: Any) -> Array:
        return jnp.einsum(subscripts, a.astype(dtype), b.astype(dtype), preferred_element_type=wide)

    if narrow == wide:
        return multiply(wide)
    # An accelerator's matrix units round their operands anyway.
    return lax.platform_dependent(cpu=lambda: multiply(wide), default=lambda: multiply(narrow))


def similarities(query: Array, key: Array) -> Array:
    """Their products. Entries that are not finite, as padding may be, stay out of the derivative."""
    return _guarded_products(None, query, key)


def _products(_: None, query: Array, key: Array) -> Array:
    return product("tkgh,skh->kgts", query, key.squeeze(-2))


def _products_tangent(_: None, result: Array, operands: Tree, tangents: Tree) -> Array:
    (query, key), (d_query, d_key) = operands, tangents
    terms = [] if d_query is None else [_products(None, d_query, finite(key))]
    terms += [] if d_key is None else [_products(None, finite(query), d_key)]
    return functools.reduce(jnp.add, terms)


_guarded_products = with_derivative(_products, _products_tangent)


def kept(operands: Operands) -> Array | None:
    """Which keys each query attends to, or None if all."""
    conditions = [] if operands.mask is None else [operands.mask]
    if operands.bias is not None:
        conditions.append(operands.bias != -jnp.inf)
    if operands.start is not None:
        position = lax.broadcasted_iota(
            jnp.int32, (1,) * (operands.key.ndim - 1) + (operands.lengths["s"],), operands.key.ndim - 1
        )
        conditions += [position >= operands.start, position < operands.stop]
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def logits(operands: Operands) -> Logits:
    scores = similarities(operands.query, operands.key) * operands.scale
    if operands.bias is not None:
        scores += operands.bias.astype(scores.dtype)
    keep = kept(operands)
    if keep is None:
        return Logits(scores)
    # `average` drops values that are not finite. They spoil the scores instead, which masks can discard.
    spoiled = jnp.moveaxis(~jnp.isfinite(operands.value).all(-1, keepdims=True), -4, -1)
    return Logits(scores + nan_where(spoiled, jnp.zeros((), scores.dtype)), keep)


def average(weights: Array, value: Array, keep: Array | None) -> Array:
    if keep is None:
        return product("kgts,skh->tkgh", weights, value.squeeze(-2))
    # This changes no output, but discards the cotangent of a query with no key.
    return jnp.where(like_output(keep.any(-1, keepdims=True)), average(weights, finite(value), None), 0)


def attend(implementation: Implementation, operands: Operands) -> Result:
    scores, rows = logits(operands), Rows((operands.query.ndim - 1,), (), implementation)
    output = average(softmax_rows(rows, scores), operands.value, scores.keep)
    state = chunk_state(rows, scores)
    return Result(output, state.max[..., None], relative_total(state)[..., None])

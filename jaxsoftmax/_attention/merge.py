"""Combines attention over parts of the keys into attention over all of them."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._arguments import Arguments, ArrayInput
from jaxsoftmax._logsumexp import logsumexp_rows
from jaxsoftmax._rows import Logits, Rows, working_dtype
from jaxsoftmax._softmax import softmax_rows

_CHECK = Arguments("merge_attention")

_MOST_UNROLLED = 64


def merge_attention(outputs: ArrayInput, logsumexps: ArrayInput) -> tuple[Array, Array]:
    """Attention over all keys, from what `return_residual=True` gave for disjoint parts of them.

    A part with no keys (a logsumexp of `-inf`) adds nothing, whatever its output holds.

    Args:
        outputs: The parts' outputs, stacked on axis 0 or in a list.
        logsumexps: The parts' residuals: the shape of `outputs` without its last axis.

    Returns:
        The output and its logsumexp, which can be merged again. Both are differentiable.

    Examples:
        >>> merge_attention([[1.0], [3.0]], [0.0, 0.0])
        (Array([2.], dtype=float32), Array(0.6931472, dtype=float32))
    """
    return _merge(_CHECK.array("outputs", outputs), _CHECK.array("logsumexps", logsumexps))


@jax.jit
def _merge(outputs: Array, logsumexps: Array) -> tuple[Array, Array]:
    outputs, logsumexps = _CHECK.floats("outputs", outputs), _CHECK.floats("logsumexps", logsumexps)
    if outputs.ndim < 2:
        raise _CHECK.invalid("outputs", f"must have shape (parts, ..., features), got {outputs.shape}")
    if logsumexps.shape != outputs.shape[:-1]:
        problem = (
            f"has shape {logsumexps.shape}, but `outputs` of shape {outputs.shape} need {outputs.shape[:-1]}"
        )
        raise _CHECK.invalid("logsumexps", problem)
    dtype = working_dtype(outputs.dtype, logsumexps.dtype)
    parts, logits = Rows((0,)), Logits(logsumexps.astype(dtype))
    weights, has_keys = softmax_rows(parts, logits)[..., None], (logits.x != -jnp.inf)[..., None]
    terms = weights * jnp.where(has_keys, outputs, 0).astype(dtype)
    return _sum_parts(terms).astype(outputs.dtype), logsumexp_rows(parts, logits).squeeze(0)


def _sum_parts(terms: Array) -> Array:
    """On a CPU, XLA stores what it reduces. Parts that are added one by one make a single loop instead."""
    count, is_split = terms.shape[0], jax.typeof(terms).sharding.spec[0] is not None
    if is_split or not isinstance(count, int) or not 0 < count <= _MOST_UNROLLED:
        return terms.sum(0)
    return lax.platform_dependent(
        terms, cpu=lambda x: functools.reduce(jnp.add, jnp.unstack(x)), default=lambda x: x.sum(0)
    )

"""Segments in plain JAX: the definition, which runs on every platform.

A scatter adds one entry at a time, so in float32 a long segment's sum would lose half of its digits.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsoftmax._backends.xla import corrected_exp
from jaxsoftmax._rows import exact_sum

FAINT = 2.0**-29  # Times the number of entries: a maximum or an excess that hides what a float64 sum loses.


class Wanted(NamedTuple):
    """Which results a call is to give."""

    logsumexp: bool
    probabilities: bool

    def among(self, logsumexp: Any, probabilities: Any) -> list[Any]:
        return list(itertools.compress((logsumexp, probabilities), self))


def spread(values: Array, ids: Array) -> Array:
    """For each entry, its segment's value. Padding gets that of some other segment."""
    return values.at[ids].get(mode="clip", wrap_negative_indices=False)


def normalise(ids: Array, x: Array, segments: int, in_float64: bool) -> tuple[Array, Array, Array]:
    """Each segment's maximum and its sum of `exp(x - maximum)` minus 1, then the probabilities.

    An infinite maximum has weight 1 like any other, so only a NaN entry makes the sum NaN.
    """
    add = functools.partial(jax.ops.segment_sum, segment_ids=ids, num_segments=segments)
    top = jax.ops.segment_max(x, ids, segments)
    own_top = spread(top, ids)
    weights = jnp.where(x == own_top, 1, corrected_exp(*exact_sum(x, -own_top)))
    if in_float64:
        excess = (add(weights.astype(jnp.float64)) - 1).astype(x.dtype)
    else:
        # Multiples of the total's ULP add up exactly, and what is left over is too small to go wrong.
        grid = spread(add(weights), ids)
        coarse = (grid + weights) - grid
        sums = add(jnp.stack([coarse, weights - coarse], 1))  # XLA would merge two scatters that are added.
        excess = (sums[:, 0] - 1) + sums[:, 1]
    mass = jnp.where(top == jnp.inf, jnp.nan, (top != -jnp.inf).astype(x.dtype))
    scale = spread(mass / (1 + excess), ids)
    return top, excess, jnp.where(((ids >= 0) & (ids < segments))[:, None], weights * scale, 0)


def jacobian(ids: Array, p: Array, vector: Array, segments: int) -> Array:
    """Multiplies by the softmax's Jacobian. A second centring recovers what the first cancelled."""
    for _ in range(2):
        vector = jnp.where(p == 0, 0, vector) - spread(mean(ids, p, vector, segments), ids)
    return _weigh(p, vector)


def mean(ids: Array, p: Array, values: Array, segments: int) -> Array:
    return jax.ops.segment_sum(_weigh(p, values), ids, segments)


def _weigh(p: Array, values: Array) -> Array:
    """`p * values`, and 0 where `p` is, whatever `values` or the result's cotangent hold there."""
    return jnp.where(p == 0, 0, p * jnp.where(p == 0, 0, values))

"""Segments in plain JAX: the definition, which runs on every platform.

A scatter adds one entry at a time, so in float32 a long segment's sum would lose half of its digits.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.op import AxisNames
from jaxsoftmax._rows import exact_sum
from jaxsoftmax._rows.reference import corrected_exp

NEAR_ZERO = 2.0**-29
"""Times the number of entries. A logsumexp whose two terms are smaller shows what a float64 sum loses."""


class Segments(NamedTuple):
    total: int
    axis_name: AxisNames = ()
    """The mapped axes that the entries are split over."""


class Normalised(NamedTuple):
    logsumexp: Tree
    probabilities: Tree

    def among(self, logsumexp: Tree, probabilities: Tree) -> "Normalised":
        """Those of the two that this marks True."""
        return Normalised(
            logsumexp if self.logsumexp else None, probabilities if self.probabilities else None
        )


def spread(values: Array, ids: Array) -> Array:
    """For each entry, its segment's value. Padding gets that of some other segment."""
    return values.at[ids].get(mode="clip", wrap_negative_indices=False)


def summarise(ids: Array, x: Array, segments: int, in_float64: bool) -> tuple[Array, Array, Array]:
    """Each segment's maximum and its sum of `exp(x - maximum)` minus 1, then the probabilities.

    An infinite maximum has weight 1 like any other, so only a NaN entry makes the sum NaN.
    """
    top, excess, probabilities = _one_round(ids, x, segments, in_float64)
    if not in_float64:
        return top, excess, probabilities
    # Beside the maximum's 1, even float64 loses digits that a logsumexp next to zero needs. That is rare,
    # and a second round without the maximum finds them.
    limit = jnp.asarray(x.shape[0]).astype(x.dtype) * NEAR_ZERO
    is_near_zero = (jnp.abs(top) < limit) & (excess < limit)

    def recovered() -> Array:
        others = jnp.where(x == spread(top, ids), -jnp.inf, x)
        second, second_excess, _ = _one_round(ids, others, segments, in_float64)
        exact = jnp.exp(second) * ((1 + second_excess) / jnp.exp(top))
        return jnp.where(is_near_zero, exact, excess)

    return top, lax.cond(is_near_zero.any(), recovered, lambda: excess), probabilities


def _one_round(ids: Array, x: Array, segments: int, in_float64: bool) -> tuple[Array, Array, Array]:
    add = functools.partial(jax.ops.segment_sum, segment_ids=ids, num_segments=segments)
    top = jax.ops.segment_max(x, ids, segments)
    weights = _weight(x, spread(top, ids))
    if in_float64:
        with jax.enable_x64(True):
            excess = (add(weights.astype(jnp.float64)) - 1).astype(x.dtype)
    else:
        # Multiples of the total's ULP add up exactly, and what is left over is too small to go wrong.
        grid = spread(add(weights), ids)
        coarse = (grid + weights) - grid
        sums = add(jnp.stack([coarse, weights - coarse], 1))  # XLA would merge two scatters that are added.
        excess = (sums[:, 0] - 1) + sums[:, 1]
    return top, excess, _scaled(ids, weights, _probability_of(top) / (1 + excess))


def _weight(x: Array, top: Array) -> Array:
    return jnp.where(x == top, 1, corrected_exp(*exact_sum(x, -top)))


def _probability_of(top: Array) -> Array:
    """What the probabilities of a segment with this maximum add up to."""
    return jnp.where(top == jnp.inf, jnp.nan, (top != -jnp.inf).astype(top.dtype))


def _scaled(ids: Array, values: Array, factors: Array) -> Array:
    is_member = (ids >= 0) & (ids < factors.shape[0])
    return jnp.where(is_member[:, None], values * spread(factors, ids), 0)


def finish(segments: Segments, ids: Array, top: Array, excess: Array, p: Array | None) -> Normalised:
    """The results, from what `summarise` gives on each device."""
    if axis_name := segments.axis_name:
        own_top, top = top, lax.pmax(top, axis_name)
        is_peak, mass = own_top == top, _weight(own_top, top) * (1 + excess)
        # The 1 of each device's maximum is counted apart, so that a small excess keeps its digits.
        rest, peaks = lax.psum((jnp.where(is_peak, excess, mass), is_peak.astype(top.dtype)), axis_name)
        excess = rest + (peaks - 1)
        p = None if p is None else _scaled(ids, p, mass * _probability_of(top) / (1 + excess))
    return Normalised(top + jnp.log1p(excess), p)


def jacobian(segments: Segments, ids: Array, p: Array, vector: Array) -> Array:
    """Multiplies by the softmax's Jacobian. A second centring recovers what the first cancelled."""
    for _ in range(2):
        vector = jnp.where(p == 0, 0, vector) - spread(mean(segments, ids, p, vector), ids)
    return _weigh(p, vector)


def recentre(segments: Segments, ids: Array, p: Array, result: Array, masses: Array, means: Array) -> Array:
    """`jacobian`, from a `result` that each device has centred on the means of its own entries."""
    offsets = jnp.where(masses == 0, 0, means)
    for _ in range(2):
        offsets -= lax.psum(_weigh(masses, offsets), segments.axis_name)
    return result + _weigh(p, spread(offsets, ids))


def mean(segments: Segments, ids: Array, p: Array, values: Array) -> Array:
    # Padding adds 0, so it may go to any segment.
    own = jax.ops.segment_sum(_weigh(p, values), jnp.clip(ids, 0, segments.total - 1), segments.total)
    return lax.psum(own, segments.axis_name)


def _weigh(p: Array, values: Array) -> Array:
    """`p * values`, and 0 where `p` is, whatever `values` or the result's cotangent hold there."""
    return jnp.where(p == 0, 0, p * jnp.where(p == 0, 0, values))

"""The softmax of one row, from which every formula starts. The edge-case rules live here."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsoftmax._core.derivatives import refined
from jaxsoftmax._rows.call import Row


class Logits(NamedTuple):
    x: Array
    keep: Array | None = None
    temperature: Array | None = None


def exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` and its rounding error, for a sum that is not positive (Dekker's Fast2Sum).

    The lower addend is then the larger in magnitude.
    """
    swap = b < a
    larger, smaller = jnp.where(swap, b, a), jnp.where(swap, a, b)
    rounded = a + b
    return rounded, smaller - (rounded - larger)


def finite(x: Array) -> Array:
    """`x` with zeros for NaN and infinities, which a weight of 0 would not keep out of a sum."""
    return jnp.where(jnp.isfinite(x), x, 0)


def nan_where(condition: Array, x: Array) -> Array:
    """`x`, with NaN for its value and its slope where `condition` holds.

    It makes no NaN elsewhere, not even a constant, so `jax_debug_nans` stays silent without `jit`.
    """
    overflow = jnp.where(condition, jnp.inf, jnp.zeros_like(x))
    return x * (1 + (overflow - overflow))


def inverse_temperature(temperature: Array) -> tuple[Array, Array]:
    """`1 / temperature` (NaN if negative), and whether it is zero, in which case the first is 1."""
    frozen = jnp.abs(temperature) < jnp.finfo(temperature.dtype).tiny
    return 1 / jnp.where(frozen, 1, jnp.where(temperature < 0, jnp.nan, temperature)), frozen


class Distribution:
    """Quantities of one row's softmax. Each is computed only if a formula asks for it.

    A row with nothing kept has weights of 0. One with a kept NaN or +inf has a NaN total.
    """

    def __init__(self, row: Row, logits: Logits, top: Array | None = None):
        """`top` is the row's maximum, if it is already known."""
        self.row = row
        self.keep = logits.keep
        self.x = self.mask(logits.x, -jnp.inf)
        self.top = row.max(self.x) if top is None else top
        # Rounding `x - top` would cost up to 64 ULP in the exponential, so its error is carried along.
        self.shifted, self.lost = exact_sum(self.x, jnp.where(self.top == -jnp.inf, 0, -self.top))
        if logits.temperature is not None:
            self._divide_by(logits.temperature)

    def _divide_by(self, temperature: Array) -> None:
        scale, frozen = inverse_temperature(temperature)
        vanishes = self.shifted < jnp.where(frozen, 0, jnp.finfo(scale.dtype).min)
        # The inner `where` keeps -inf out of the product, and so NaN out of its derivative.
        self.shifted = jnp.where(vanishes, -jnp.inf, jnp.where(vanishes, 0, self.shifted) * scale)
        self.lost = self.lost * scale

    def mask(self, values: Array, fill: float = 0) -> Array:
        return values if self.keep is None else jnp.where(self.keep, values, fill)

    @functools.cached_property
    def present(self) -> Array:
        """Entries that are neither masked nor -inf."""
        return self.x != -jnp.inf

    @functools.cached_property
    def is_peak(self) -> Array:
        return self.x == self.top

    @functools.cached_property
    def weights(self) -> Array:
        """`exp(x - top)`, which is exactly 1 at each maximum."""
        return self.row.exp(self.shifted, self.lost)

    @functools.cached_property
    def total(self) -> Array:
        """The sum of the weights, or 1 if there are none."""
        total = self.row.total(self.weights)
        return jnp.where(total == 0, 1, total)

    @functools.cached_property
    def rest(self) -> Array:
        """The sum of the weights without one maximum: `total - 1` with none of its digits cancelled.

        Unlike `total` it is finite in a row with +inf, whose logsumexp is not NaN.
        """
        others = self.row.total(jnp.where(self.is_peak, 0, self.weights))
        peaks = self.row.total(self.is_peak.astype(others.dtype))
        return refined(self.row.sum(self.weights), others + (peaks - 1))

    @functools.cached_property
    def excess(self) -> Array:
        """`rest`, but NaN wherever `total` is."""
        return nan_where(self.top == jnp.inf, self.rest)

    @functools.cached_property
    def probabilities(self) -> Array:
        return self.mask(self.weights * (1 / self.total))

    @functools.cached_property
    def log_probabilities(self) -> Array:
        return self.mask(self.shifted - jnp.log1p(self.excess), -jnp.inf)

    @functools.cached_property
    def logsumexp(self) -> Array:
        return self.top + jnp.log1p(self.rest)

    def unless_empty(self, value: Array) -> Array:
        """A value of the whole row, or 0 if nothing is present. A NaN stays."""
        return jnp.where((self.top == -jnp.inf) & ~jnp.isnan(value), 0, value)

    def live(self, normaliser: Array) -> Array:
        """Entries that have a derivative, given `total` or `excess`. A NaN row spares only masked ones."""
        live = self.present | jnp.isnan(normaliser)
        return live if self.keep is None else live & self.keep

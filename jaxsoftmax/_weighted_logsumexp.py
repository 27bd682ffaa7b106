"""`logsumexp` with weights of any sign or size, and of complex numbers."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._rows import Gradient, Row, Rows, finite, nan_where, reduction_tangent, with_derivative

_SAFE_EXPONENT = 30  # Terms within exp(±30) of 1 can be summed without overflow or underflow.


def weighted_logsumexp(rows: Rows, a: Array, b: Array, keep: Array | None, return_sign: bool) -> Any:
    """The result has the dtype of `a`. If that is complex, so must `b` be."""
    if jnp.iscomplexobj(a):
        # The phases join the weights, which leaves real exponents.
        phase = a.imag if keep is None else jnp.where(keep, a.imag, 0)
        phase = jnp.where((b == 0) & ~jnp.isfinite(phase), 0, phase)
        b = b if keep is None else jnp.where(keep, b, 0)
        a, b = a.real.astype(a.dtype), b * jnp.exp(lax.complex(jnp.zeros_like(phase), phase))
    value, sign = _log_and_sign(rows, a, b, keep)
    if jnp.iscomplexobj(a):
        return (value.real, sign) if return_sign else value
    return (value, sign) if return_sign else nan_where(sign < 0, value)


class _WeightedSum:
    """`sum(b * exp(a))` for one row, as `exp(top + extra) * total`."""

    def __init__(self, row: Row, a: Array, b: Array, keep: Array | None):
        a = jnp.real(a)
        self.kept = jnp.ones_like(a, bool) if keep is None else keep
        self.b = jnp.where(self.kept, b, 0)
        self.counts = self.b != 0
        self.top = row.max(jnp.where(self.counts, a, -jnp.inf))
        self.present = self.kept & (a != -jnp.inf)
        overflows = (a == jnp.inf) & self.counts
        shifted = jnp.where(overflows, 0, jnp.where(self.present, a - finite(self.top), -jnp.inf))
        shifted = jnp.where((self.top == jnp.inf) & ~overflows & jnp.isfinite(a), -jnp.inf, shifted)
        # Ordinary weights get no further shift, so that equal exponents cancel exactly.
        magnitude = lax.stop_gradient(jnp.abs(self.b))
        largest = finite(row.max(jnp.where(self.counts, shifted + jnp.log(magnitude), -jnp.inf)))
        self.extra = largest - jnp.clip(largest, -_SAFE_EXPONENT, _SAFE_EXPONENT)
        self._exponent = (shifted - self.extra) / 2
        # A tiny weight may make up for an exponential that overflows, so it is applied in two halves.
        usable = self.counts | (self._exponent < _SAFE_EXPONENT)
        root = jnp.exp(jnp.where(usable, self._exponent, -jnp.inf)).astype(b.dtype)
        self.terms = self.b * root * root
        summands = self.terms * jnp.where(overflows, jnp.inf, jnp.ones_like(a)).astype(b.dtype)
        peaks, others = (row.sum(jnp.where(part, summands, 0)) for part in (a == self.top, a != self.top))
        self.total = peaks + others
        # What that addition lost is all that a logarithm near zero has.
        self.lost = finite(jnp.real(((peaks - self.total) + others) / self.total))

    def share(self, values: Array) -> Array:
        """`values` over the total: 0 in a row with nothing in it, NaN in one that overflowed."""
        total = jnp.where(self.top == -jnp.inf, 1, jnp.where(self.top == jnp.inf, jnp.nan, self.total))
        return values / total

    def live(self, entries: Array) -> Array:
        return (entries & (self.top != -jnp.inf)) | (self.kept & ~jnp.isfinite(self.total))

    @property
    def exponentials(self) -> Array:
        return jnp.exp(2 * self._exponent).astype(self.b.dtype)


def _weighted_logsumexp(row: Row, a: Array, b: Array, keep: Array | None) -> tuple[Array, Array]:
    s = _WeightedSum(row, a, b, keep)
    value = finite(s.top) + (s.extra + jnp.log(jnp.abs(s.total)) + s.lost)
    if jnp.iscomplexobj(b):
        value = lax.complex(value, jnp.angle(s.total))
    return value, jnp.sign(s.total)


def _exponent_gradient(row: Row, a: Array, b: Array, keep: Array | None) -> Gradient:
    s = _WeightedSum(row, a, b, keep)
    return Gradient(s.share(s.terms), s.live(s.present & (s.counts | jnp.isfinite(a))))


def _weight_gradient(row: Row, a: Array, b: Array, keep: Array | None) -> Gradient:
    s = _WeightedSum(row, a, b, keep)
    return Gradient(s.share(s.exponentials), s.live(s.present))


def _derivative(rows: Rows, result: tuple[Array, Array], operands: Any, tangents: Any) -> tuple[Array, Array]:
    value, sign = result
    tangent = reduction_tangent([_exponent_gradient, _weight_gradient], rows, operands, tangents, value.dtype)
    if jnp.iscomplexobj(value):
        return tangent, sign * lax.complex(jnp.zeros_like(tangent.imag), tangent.imag)
    return tangent, jnp.zeros_like(sign)


_log_and_sign = with_derivative(
    lambda rows, a, b, keep: tuple(rows.reduce(_weighted_logsumexp, a, b, keep, dtypes=[a.dtype, a.dtype])),
    _derivative,
)

"""`logsumexp` with weights of any sign or size, and of complex numbers."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._core.derivatives import with_jvp
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._rows import (
    Gradient,
    Row,
    Rows,
    exact_sum,
    finite,
    nan_where,
    reduction_tangent,
    working_dtype,
)

_SAFE_EXPONENT = 30  # Terms within exp(±30) of 1 can be summed without overflow or underflow.


def weighted_logsumexp(rows: Rows, a: Array, b: Array, keep: Array | None, return_sign: bool) -> Tree:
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


class _WeightedSum(NamedTuple):
    """`sum(b * exp(a))` for one row, as `exp(top + extra) * total`."""

    top: Array
    extra: Array
    total: Array


class _Terms:
    """The terms `b * exp(a - top)` of one row."""

    def __init__(self, row: Row, a: Array, b: Array, keep: Array | None, top: Array | None = None):
        self.a = a = jnp.real(a)
        self.kept = jnp.ones_like(a, bool) if keep is None else keep
        self.b = jnp.where(self.kept, b, 0)
        self.counts, self.present = self.b != 0, self.kept & (a != -jnp.inf)
        self.top = row.max(jnp.where(self.counts, a, -jnp.inf)) if top is None else jnp.real(top)
        shifted, lost = exact_sum(a, jnp.where(self.top == -jnp.inf, 0, -self.top))
        self.shifted = jnp.where(self.present, shifted, -jnp.inf)
        exponent, lost = (jnp.where(a == jnp.inf, 0, x) for x in (self.shifted, lost))
        exponent = jnp.where(self.counts | (exponent < 2 * _SAFE_EXPONENT), exponent, -jnp.inf)
        # A huge weight may make up for an exponential that underflows. So a deep one is found as
        # exp(x) = exp(x + m) * exp(-m / 2) * exp(-m / 2), and `times` gives one small factor to the weight.
        info = jnp.finfo(a.dtype)
        is_deep = exponent < 0.9 * math.log(info.tiny)
        self._lifted = row.exp(jnp.where(is_deep, exponent + info.maxexp, exponent), lost)
        self._half_drop = jnp.where(is_deep, a.dtype.type(math.exp(-info.maxexp / 2)), 1)

    def times(self, scale: Array | int) -> Array:
        factor = jnp.minimum(self._lifted * (self._half_drop * scale), jnp.finfo(self.a.dtype).max)
        return self.b * self._half_drop.astype(self.b.dtype) * factor.astype(self.b.dtype)

    def gradient(self, summary: _WeightedSum, values: Array, entries: Array) -> Gradient:
        """`values` over the total: 0 in a row with nothing in it, NaN in one that overflowed."""
        total = jnp.where(self.top == -jnp.inf, 1, jnp.where(self.top == jnp.inf, jnp.nan, summary.total))
        live = (entries & (self.top != -jnp.inf)) | (self.kept & ~jnp.isfinite(summary.total))
        return Gradient(values / total, live)


def _summarised(row: Row, a: Array, b: Array, keep: Array | None) -> tuple[Array, Array, _WeightedSum]:
    t = _Terms(row, a, b, keep)
    # Ordinary weights get no further shift, so that equal exponents cancel exactly.
    largest = finite(jnp.log(row.max(jnp.abs(t.times(1)))))
    extra = largest - jnp.clip(largest, -_SAFE_EXPONENT, _SAFE_EXPONENT)
    terms, is_peak = t.times(jnp.exp(-extra)), t.counts & (t.a == t.top)
    overflow = jnp.where(t.top == jnp.inf, jnp.inf, jnp.ones_like(t.top)).astype(b.dtype)
    peaks, others = row.sum(jnp.where(is_peak, terms * overflow, 0)), row.sum(jnp.where(is_peak, 0, terms))
    total = peaks + others
    # What that addition lost is all that a logarithm near zero has.
    lost = finite(jnp.real(((peaks - total) + others) / total))
    value = finite(t.top) + (extra + jnp.log(jnp.abs(total)) + lost)
    if jnp.iscomplexobj(b):
        value = lax.complex(value, jnp.angle(total))
    return value, jnp.sign(total), _WeightedSum(t.top, extra, total)


def _weighted_logsumexp(row: Row, a: Array, b: Array, keep: Array | None) -> tuple[Array, Array]:
    return _summarised(row, a, b, keep)[:2]


def _exponent_gradient(row: Row, a: Array, b: Array, keep: Array | None, summary: _WeightedSum) -> Gradient:
    t = _Terms(row, a, b, keep, summary.top)
    terms = t.times(jnp.exp(-summary.extra.real))
    return t.gradient(summary, terms, t.present & (t.counts | jnp.isfinite(a)))


def _weight_gradient(row: Row, a: Array, b: Array, keep: Array | None, summary: _WeightedSum) -> Gradient:
    t = _Terms(row, a, b, keep, summary.top)
    return t.gradient(summary, jnp.exp(t.shifted - summary.extra.real).astype(b.dtype), t.present)


def _jvp(rows: Rows, result: tuple[Array, Array], operands: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    """The results are found again, with the summary that saves the gradients all of their reductions."""
    dtype, wide, rows = result[0].dtype, working_dtype(result[0].dtype), rows.unfused
    real = jnp.finfo(wide).dtype
    value, sign, *summary = rows.reduce(_summarised, *operands, dtypes=[dtype, dtype, real, real, wide])
    gradients = [_exponent_gradient, _weight_gradient]
    tangent = reduction_tangent(gradients, rows, (*operands, _WeightedSum(*summary)), tangents, dtype)
    if jnp.iscomplexobj(value):
        sign = result[1]  # This one has a derivative of its own. In older JAX, `jnp.sign` has none.
        return (value, sign), (tangent, sign * lax.complex(jnp.zeros_like(tangent.imag), tangent.imag))
    return (value, sign), (tangent, jnp.zeros_like(sign))


_log_and_sign = with_jvp(
    lambda rows, a, b, keep: tuple(rows.reduce(_weighted_logsumexp, a, b, keep, dtypes=[a.dtype, a.dtype])),
    _jvp,
)

"""The entropy of a softmax, and the Kullback-Leibler divergence between two."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsoftmax._arguments import Arguments, ArrayInput, Axis, AxisName, RowOptions
from jaxsoftmax._core.derivatives import refined
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._rows import Distribution, Gradient, Logits, Reduction, Row

_ENTROPY, _KL = Arguments("entropy"), Arguments("kl_divergence")


def entropy(
    logits: ArrayInput,
    axis: Axis = -1,
    where: ArrayInput | None = None,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`-sum(p * log(p))` for `p = softmax(logits)`, in nats.

    Masked and `-inf` entries add nothing, so a row with nothing kept has entropy 0 and gradient 0.
    The arguments are `softmax`'s.

    Returns:
        One value per row, in float32 or wider.

    Examples:
        >>> entropy([0.0, 0.0, float("-inf")])
        Array(0.6931472, dtype=float32)
    """
    check = _ENTROPY
    options = check.row_options(axis, axis_name, implementation)
    return _compiled_entropy(options, check.array("logits", logits), check.optional_array("where", where))


def kl_divergence(
    p_logits: ArrayInput,
    q_logits: ArrayInput,
    axis: Axis = -1,
    where: ArrayInput | None = None,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`sum(p * log(p / q))` for `p = softmax(p_logits)` and `q = softmax(q_logits)`, in nats.

    It is `+inf`, with gradient 0, where `p` has mass and `q` has none, and 0 where `p` has no mass at
    all. The two arrays broadcast, and `where` masks both. The other arguments are `softmax`'s.

    Returns:
        One value per row, never negative, in float32 or wider.

    Examples:
        >>> kl_divergence([0.0, float("-inf")], [0.0, 0.0])
        Array(0.6931472, dtype=float32)
    """
    check = _KL
    options = check.row_options(axis, axis_name, implementation)
    p, q = check.array("p_logits", p_logits), check.array("q_logits", q_logits)
    return _compiled_kl(options, p, q, check.optional_array("where", where))


@inlined_jit(static_argnums=0)
def _compiled_entropy(options: RowOptions, x: Array, where: Array | None) -> Array:
    return _entropy_rows(*_ENTROPY.logits("logits", x, options, where))


@inlined_jit(static_argnums=0)
def _compiled_kl(options: RowOptions, p: Array, q: Array, where: Array | None) -> Array:
    p, q, where = _KL.align(p_logits=p, q_logits=_KL.floats("q_logits", q), where=where)
    rows, logits = _KL.logits("p_logits", p, options, where)
    return _kl_rows(rows, logits, q)


def _has_mass(p: Distribution) -> Array:
    """Unlike `present`, this leaves out a logit so far below the maximum that the difference overflows."""
    return p.shifted != -jnp.inf


def _finite_shifted(p: Distribution) -> Array:
    return jnp.where(_has_mass(p), p.shifted, 0)


class _EntropySummary(NamedTuple):
    top: Array
    total: Array
    mean: Array
    """The expected logit, relative to `top`."""


def _entropy(row: Row, logits: Logits) -> tuple[Array, _EntropySummary]:
    p = Distribution(row, logits)
    excess = p.unless_empty(p.excess)
    mean = row.sum(p.weights * _finite_shifted(p)) / (1 + excess)
    # Neither term is negative, so even a tiny entropy keeps its digits.
    return jnp.log1p(excess) - mean, _EntropySummary(p.top, 1 + excess, mean)


def _entropy_gradient(row: Row, logits: Logits, summary: _EntropySummary) -> Gradient:
    p = Distribution(row, logits, summary.top)
    values = p.weights * (1 / summary.total) * (summary.mean - _finite_shifted(p))
    return Gradient(values, p.live(summary.total))


class _Moments(NamedTuple):
    """Sums over a part of the row: of `p`'s weights, and of those times the difference of the logits."""

    mass: Array
    difference: Array

    def centre(self, difference: Array) -> Array:
        return difference * self.mass - self.difference


class _KLSummary(NamedTuple):
    p_top: Array
    q_top: Array
    peaks: _Moments
    """The maxima of `p` are kept apart, so that a confident `p` does not drown what the others add."""
    others: _Moments
    q_total: Array
    surplus: Array
    """`q_total - p_total`, summed entry by entry, so that it keeps its digits when they are close."""

    @property
    def p_total(self) -> Array:
        return jnp.where(self.p_top == -jnp.inf, 1, self.peaks.mass + self.others.mass)

    @property
    def is_infinite(self) -> Array:
        return self.others.difference == jnp.inf

    @property
    def finite_others(self) -> _Moments:
        return self.others._replace(difference=jnp.where(self.is_infinite, 0, self.others.difference))

    def live(self, own: Distribution) -> Array:
        """An invalid entry in either row makes `surplus` NaN."""
        has_slope = ~self.is_infinite & (self.p_top != -jnp.inf)
        return own.live(self.surplus) & (has_slope | jnp.isnan(self.surplus))


def _difference(p: Distribution, q: Distribution) -> Array:
    """Of the shifted logits. Where they nearly cancel, their rounding errors matter."""
    return jnp.where(_has_mass(p) & _has_mass(q), (p.shifted - q.shifted) + (p.lost - q.lost), 0)


def _kl_divergence(row: Row, logits: Logits, q_logits: Array) -> tuple[Array, _KLSummary]:
    p, q = Distribution(row, logits), Distribution(row, logits._replace(x=q_logits))
    terms = p.weights * _difference(p, q)
    impossible = _has_mass(p) & ~_has_mass(q)
    peaks = _Moments(*(row.sum(jnp.where(p.is_peak, x, 0)) for x in (p.weights, terms)))
    others = _Moments(
        row.total(jnp.where(p.is_peak, 0, p.weights)),
        row.sum(jnp.where(impossible, jnp.inf, jnp.where(p.is_peak, 0, terms))),
    )
    summary = _KLSummary(p.top, q.top, peaks, others, q.total, row.sum(q.weights - p.weights))

    gain = summary.surplus / summary.p_total
    far = gain < -0.5
    log_ratio = jnp.where(far, jnp.log(q.total / summary.p_total), jnp.log1p(jnp.where(far, 0, gain)))
    mean = (peaks.difference + summary.finite_others.difference) / summary.p_total
    value = mean + p.unless_empty(log_ratio)
    value += jnp.where(summary.is_infinite, jnp.inf, jnp.zeros_like(value))
    # Not `maximum`, which drops NaN from a large array on a CPU in jax 0.10.
    return refined(value, jnp.where(value < 0, 0, value)), summary


def _pair(
    row: Row, logits: Logits, q_logits: Array, summary: _KLSummary
) -> tuple[Distribution, Distribution]:
    p = Distribution(row, logits, summary.p_top)
    return p, Distribution(row, logits._replace(x=q_logits), summary.q_top)


def _p_gradient(row: Row, logits: Logits, q_logits: Array, summary: _KLSummary) -> Gradient:
    """`p` times the difference of the logits, less its mean."""
    p, q = _pair(row, logits, q_logits, summary)
    difference = _difference(p, q)
    centred = summary.peaks.centre(difference) + summary.finite_others.centre(difference)
    scale = 1 / (summary.p_total * summary.p_total) + 0 * summary.surplus
    return Gradient(p.weights * scale * centred, summary.live(p))


def _q_gradient(row: Row, logits: Logits, q_logits: Array, summary: _KLSummary) -> Gradient:
    """`q - p`, arranged so that a maximum they share does not cancel."""
    p, q = _pair(row, logits, q_logits, summary)
    values = (q.weights - p.weights - p.weights * (summary.surplus / summary.p_total)) * (1 / summary.q_total)
    return Gradient(values, summary.live(q))


_entropy_rows = Reduction(_entropy, (_entropy_gradient,))
_kl_rows = Reduction(_kl_divergence, (_p_gradient, _q_gradient))

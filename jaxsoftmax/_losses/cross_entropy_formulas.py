"""The cross-entropy of one row, and its gradients."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsoftmax._rows import Distribution, Gradient, Logits, Reduction, Row, nan_where


class Indices(NamedTuple):
    """Integer labels."""

    label: Array
    """The row's class, or -1 if its label names none."""
    counted: Array | None = None
    """False in a row whose label is `ignore_index`."""
    numbering: Array | None = None
    """Each entry's class, where that is not its position in the row."""

    def hits(self, row: Row) -> Array:
        return (row.index if self.numbering is None else self.numbering) == self.label


Labels = Indices | Array


class Options(NamedTuple):
    """None stands for an option's default, which then costs nothing."""

    label_smoothing: Array | None = None
    z_loss: Array | None = None
    soft_cap: Array | None = None


class _Summary(NamedTuple):
    top: Array
    excess: Array
    """The sum of `exp(x - top)`, minus 1. It is 0 in an empty row, and NaN in an invalid one."""
    penalty: Array
    """+inf if a label is on a class that is not present, and otherwise 0."""
    mass: Array | None
    """The sum of soft targets, after smoothing. For integer labels it is 1."""
    share: Array | None = None
    """What smoothing gives to each present class."""

    @property
    def logsumexp(self) -> Array:
        return jnp.where(self.top == -jnp.inf, 0, self.top) + jnp.log1p(self.excess)

    def weigh(self, values: Array) -> Array:
        return values if self.mass is None else self.mass * values

    def live(self, p: Distribution) -> Array:
        return p.live(self.excess) & ((self.penalty == 0) | jnp.isnan(self.excess))


def _distribution(
    row: Row, logits: Logits, labels: Labels, options: Options, top: Array | None = None
) -> tuple[Distribution, Array | None]:
    """The distribution that the loss is of, and the slope of the soft cap."""
    x, keep, slope = logits.x, logits.keep, None
    if isinstance(labels, Indices) and labels.counted is not None:
        keep = labels.counted if keep is None else keep & labels.counted
    if options.soft_cap is not None:
        finite = jnp.isfinite(x)
        squashed = jnp.tanh(jnp.where(finite, x, 0) * (1 / options.soft_cap))
        x, slope = jnp.where(finite, options.soft_cap * squashed, x), (1 - squashed) * (1 + squashed)
    return Distribution(row, Logits(x, keep), top), slope


def _score_of_index(row: Row, p: Distribution, labels: Indices) -> tuple[Array, _Summary]:
    """The label's logit, relative to the maximum."""
    hit = labels.hits(row)
    own = Distribution(row, Logits(row.sum(jnp.where(hit, p.x, 0))), p.top)
    # A loss is tiny only when the label is the maximum, and then its weight of 1 cancels exactly.
    excess = row.total(jnp.where(hit, 0, p.weights)) + (own.weights - 1)
    excess = nan_where(labels.label < 0, p.unless_empty(excess))
    possible = own.present if labels.counted is None else own.present | ~labels.counted
    return jnp.where(own.present, own.shifted, 0), _Summary(p.top, excess, _penalty(possible, excess), None)


def _score_of_targets(row: Row, p: Distribution, targets: Array) -> tuple[Array, _Summary]:
    """The sum of the logits, relative to the maximum, weighted by the targets."""
    finite = p.shifted != -jnp.inf
    reachable = jnp.where(finite, targets, 0)
    impossible = jnp.where(~finite & (jnp.abs(targets) > 0), -jnp.inf, jnp.zeros_like(targets))
    score = row.sum(reachable * jnp.where(finite, p.shifted, 0) + impossible)
    possible = score != -jnp.inf
    mass = row.sum(reachable)
    excess = nan_where(~jnp.isfinite(mass), p.unless_empty(p.excess))
    return jnp.where(possible, score, 0), _Summary(p.top, excess, _penalty(possible, score), mass)


def _unless_all_masked(row: Row, keep: Array, score: Array, summary: _Summary) -> tuple[Array, _Summary]:
    """A row with nothing kept does not count, whatever its labels are."""
    counts = row.max(keep.astype(score.dtype)) > 0
    score, excess, penalty = (jnp.where(counts, x, 0) for x in (score, summary.excess, summary.penalty))
    return score, summary._replace(excess=excess, penalty=penalty)


def _penalty(possible: Array, like: Array) -> Array:
    return jnp.where(possible, jnp.zeros_like(like), jnp.inf)


def _cross_entropy(row: Row, logits: Logits, labels: Labels, options: Options) -> tuple[Array, _Summary]:
    p, _ = _distribution(row, logits, labels, options)
    if isinstance(labels, Indices):
        score, summary = _score_of_index(row, p, labels)
    else:
        score, summary = _score_of_targets(row, p, labels)
    if logits.keep is not None:
        score, summary = _unless_all_masked(row, logits.keep, score, summary)
    if (smoothing := options.label_smoothing) is not None:
        share = smoothing / jnp.maximum(row.sum(p.present.astype(score.dtype)), 1)
        score = (1 - smoothing) * score + row.sum(share * jnp.where(p.present, p.shifted, 0))
        mass = None if summary.mass is None else (1 - smoothing) * summary.mass + smoothing
        summary = summary._replace(mass=mass, share=share)
    loss = summary.weigh(jnp.log1p(summary.excess)) - score + summary.penalty
    if options.z_loss is not None:
        loss += options.z_loss * summary.logsumexp * summary.logsumexp
    return loss, summary


def _logits_gradient(
    row: Row, logits: Logits, labels: Labels, options: Options, summary: _Summary
) -> Gradient:
    p, slope = _distribution(row, logits, labels, options, summary.top)
    if isinstance(labels, Indices):
        target = labels.hits(row).astype(p.x.dtype)
    else:
        target = jnp.where(p.present, labels, 0)
    if options.label_smoothing is not None and summary.share is not None:
        target = (1 - options.label_smoothing) * target + summary.share
    # `probability - target`, arranged so that a confident label's `p - 1` comes from `excess`, uncancelled.
    scale = 1 / (1 + summary.excess)
    values = (summary.weigh(p.weights) - target) * scale - target * (summary.excess * scale)
    if options.z_loss is not None:
        values += p.weights * (2 * options.z_loss * summary.logsumexp * scale)
    return Gradient(values if slope is None else values * slope, summary.live(p))


def _targets_gradient(
    row: Row, logits: Logits, targets: Array, options: Options, summary: _Summary
) -> Gradient:
    p, _ = _distribution(row, logits, targets, options, summary.top)
    values = jnp.log1p(summary.excess) - jnp.where(p.present, p.shifted, 0)
    if options.label_smoothing is not None:
        values *= 1 - options.label_smoothing
    return Gradient(values, summary.live(p))


cross_entropy_rows = Reduction(_cross_entropy, (_logits_gradient, _targets_gradient))

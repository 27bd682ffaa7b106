"""Every public function as `operation(x, keep, implementation=None)`, so that each mode can run them all.

Rows of `x` are independent, but for the random numbers in `sample` and the sum in `linear_sum`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxsoftmax as js
from tests.losses import EVERY_OPTION

ROWS, LENGTH = 8, 96


def make_inputs(seed=0):
    """The first row has nothing kept, the second has a -inf, and the third keeps nothing in one half."""
    rng = np.random.default_rng(seed)
    x, keep = rng.standard_normal((ROWS, LENGTH), np.float32), rng.random((ROWS, LENGTH)) < 0.8
    keep[0], x[1, 0], keep[2, : LENGTH // 2], keep[3:, -2:] = False, -np.inf, False, True
    return x, keep


def with_gradient(function):
    """Each entry of the result gets a different cotangent."""

    def both(x, keep):
        y, pull_back = jax.vjp(lambda x: function(x, keep), x)
        return y, pull_back(jnp.cos(jnp.where(jnp.isfinite(y), y, 0) / 4))[0]

    return both


def _present(x):
    return jnp.where(x == -jnp.inf, 0, x)


def _vectors(x, *shape):
    """A vector, or several, for each entry."""
    pattern = np.cos(np.arange(np.prod(shape))).reshape(1, 1, *shape).astype(x.dtype)
    return jnp.expand_dims(_present(x), range(2, pattern.ndim)) * pattern


def _cross_entropy(x, keep, **options):
    labels = jnp.where(keep.any(-1), x.shape[1] - 1, -1)
    return js.cross_entropy(x, labels, ignore_index=-1, **EVERY_OPTION, **options)


def _linear(x, keep, **options):
    weights = np.sin(np.arange(4 * 50)).reshape(4, 50).astype(x.dtype)
    return js.linear_cross_entropy(
        _vectors(x, 4), weights, jnp.where(keep, 7, -1), ignore_index=-1, block_size=128, **options
    )


def _segments(function, x, keep, **options):
    return function(x.T, jnp.arange(x.shape[1]) % 6 - 1, 4, keep.T, **options).T


def _attention(x, keep, **options):
    query, key = _vectors(x, 4, 3), _vectors(x, 2, 3)
    return js.dot_product_attention(query, key, key, mask=keep[:, None, None], is_causal=True, **options)


def _merge(x, keep, **options):
    parts, logsumexps = _vectors(x, 5).swapaxes(0, 1), jnp.where(keep, x, -jnp.inf).T
    return js.merge_attention(parts, logsumexps, **options)[0]


def _streamed(x, keep, **options):
    state = js.OnlineState.of(x, where=keep, **options).update(x * 0.5, where=keep, **options)
    return state.normalize(x, where=keep, **options)


def _sample(x, keep, **options):
    """Draws are integers, which derivatives pass by."""
    draws = js.sample(np.uint32([0, 7]), x, where=keep, temperature=0.7, top_k=70, top_p=0.9, **options)
    return draws.astype(x.dtype) + _present(x).mean(-1)


def _truncated(x, keep, **options):
    return jnp.where(js.truncation_mask(x, where=keep, top_p=0.8, min_p=0.01, **options), x, 0)


OPERATIONS = {
    "softmax": lambda x, keep, **kw: js.softmax(x, where=keep, temperature=0.5, **kw),
    "log_softmax": lambda x, keep, **kw: js.log_softmax(x, where=keep, **kw),
    "masked_softmax": lambda x, keep, **kw: js.masked_softmax(x, keep.astype(jnp.int32), **kw),
    "logsumexp": lambda x, keep, **kw: js.logsumexp(x, -1, where=keep, **kw),
    "weighted_logsumexp": lambda x, keep, **kw: js.logsumexp(
        x, -1, 1 + keep.astype(x.dtype), where=keep, **kw
    ),
    "online_softmax": lambda x, keep, **kw: js.online_softmax(x, where=keep, block_size=40, **kw),
    "online_logsumexp": lambda x, keep, **kw: js.online_logsumexp(x, where=keep, block_size=40, **kw),
    "OnlineState": _streamed,
    "cross_entropy": _cross_entropy,
    "soft_targets": lambda x, keep, **kw: js.cross_entropy(x, js.softmax(x * 0.5, **kw), **kw),
    "entropy": lambda x, keep, **kw: js.entropy(x, where=keep, **kw),
    "kl_divergence": lambda x, keep, **kw: js.kl_divergence(x, jnp.tanh(x), where=keep, **kw),
    "linear_sum": functools.partial(_linear, reduction="sum"),
    "linear_none": functools.partial(_linear, reduction="none"),
    "segment_softmax": functools.partial(_segments, js.segment_softmax),
    "segment_logsumexp": functools.partial(_segments, js.segment_logsumexp),
    "dot_product_attention": _attention,
    "merge_attention": _merge,
    "sample": _sample,
    "truncation_mask": _truncated,
}

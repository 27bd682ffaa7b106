"""Programs as users write them, composed by Hypothesis. Each can run on jaxsoftmax or on `jax.nn`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import jaxsoftmax as js

SHAPE = (2, 2, 24, 40)  # Each wrapper may take one leading axis. What is left still reaches the kernels.
CLASSES = SHAPE[-1]

# Each takes the logits so far, a bias for each class, and a scalar.
ARITHMETIC = {
    "x / 0.7": lambda x, b, t: x / 0.7,
    "x * t + b": lambda x, b, t: x * t + b,
    "x / t": lambda x, b, t: x / t,
    "x + b": lambda x, b, t: x + b,
    "x + 0.1 + 0.2": lambda x, b, t: x + 0.1 + 0.2,
    "x @ w": lambda x, b, t: x @ jnp.sin(jnp.outer(b, b[::-1])) / 4,
}
THRESHOLDS = {
    "max": lambda z: z.max(-1, keepdims=True),
    "top_k 1": lambda z: lax.top_k(z, 1)[0],
    "top_k 5": lambda z: lax.top_k(z, 5)[0][..., -1:],
    "sort": lambda z: jnp.sort(z)[..., -3:-2],
}
# Each gives the logits and `where`.
MASKS = {
    "-inf": lambda z, threshold: (jnp.where(z < threshold, -jnp.inf, z), None),
    "-1e4": lambda z, threshold: (jnp.where(z >= threshold, z, -1e4), None),
    "where": lambda z, threshold: (z, z >= threshold),
    "additive": lambda z, threshold: (z - 1e4 * (z < threshold).astype(z.dtype), None),
    "none": lambda z, threshold: (z, None),
}


def _finite(x):
    return jnp.where(jnp.isneginf(x), 0, x)


def _stock_logsumexp(z, keep):
    return jax.nn.logsumexp(z, -1, where=keep, keepdims=True)


def _stock_softmax(z, keep):
    return jax.nn.softmax(z, where=keep)


def _stock_cross_entropy(z, keep):
    return -jnp.take_along_axis(jax.nn.log_softmax(z, where=keep), z.argmax(-1, keepdims=True), -1)


def _stock_entropy(z, keep):
    return -(_stock_softmax(z, keep) * _finite(jax.nn.log_softmax(z, where=keep))).sum(-1, keepdims=True)


def _by_state(z, keep):
    state = js.OnlineState.empty()
    for part in (slice(25), slice(25, None)):
        state = state.update(z[..., part], where=None if keep is None else keep[..., part])
    return state.normalize(z, where=keep)


# Ours, then the same with `jax.nn`. Reductions keep their axis.
CALLS = {
    "softmax": (lambda z, keep: js.softmax(z, where=keep), _stock_softmax),
    "log_softmax": (
        lambda z, keep: js.log_softmax(z, where=keep),
        lambda z, keep: jax.nn.log_softmax(z, where=keep),
    ),
    "logsumexp": (lambda z, keep: js.logsumexp(z, -1, where=keep, keepdims=True), _stock_logsumexp),
    "cross_entropy": (
        lambda z, keep: js.cross_entropy(z, z.argmax(-1), where=keep)[..., None],
        _stock_cross_entropy,
    ),
    "entropy": (lambda z, keep: js.entropy(z, where=keep)[..., None], _stock_entropy),
    "temperature": (
        lambda z, keep: js.softmax(z, where=keep, temperature=0.5),
        lambda z, keep: _stock_softmax(2 * z, keep),
    ),
    "online_softmax": (lambda z, keep: js.online_softmax(z, where=keep, block_size=16), _stock_softmax),
    "OnlineState": (_by_state, _stock_softmax),
}
# Each takes the call's result and the logits, and gives an array of their shape.
AFTERWARDS = {
    "y": lambda y, z: jnp.broadcast_to(y, z.shape),
    "z - y": lambda y, z: z - y,
    "y * sin(z)": lambda y, z: y * jnp.sin(z),
}


def _scan(function, x):
    def step(carry, x):
        y = function(x)
        return carry + jnp.tanh(y), y + carry / 2

    return lax.scan(step, jnp.zeros(x.shape[1:], jnp.float32), x)[1]


WRAPPERS = {
    "map": lax.map,
    "scan": _scan,
    "vmap": lambda function, x: jax.vmap(function)(x),
    "checkpoint": lambda function, x: jax.checkpoint(function)(x),
    "cond": lambda function, x: lax.cond(x.max() > 0, function, lambda x: x.astype(jnp.float32), x),
    "jit": lambda function, x: jax.jit(function)(x),
}


def _direction(x):
    return jnp.cos(jnp.arange(x.size, dtype=jnp.float32)).reshape(x.shape).astype(x.dtype)


def _reverse(function, x):
    y, pull_back = jax.vjp(function, x)
    return pull_back(_direction(y))[0]


DERIVATIVES = {
    "reverse": _reverse,
    "forward": lambda function, x: jax.jvp(function, (x,), (_direction(x),))[1],
    "linearize": lambda function, x: jax.linearize(function, x)[1](_direction(x)),
}


@dataclasses.dataclass(frozen=True)
class Program:
    """Its fields name entries of the tables above. Half-precision logits are widened before the mask."""

    call: str
    arithmetic: tuple[str, ...] = ()
    threshold: str = "max"
    mask: str = "none"
    afterwards: str = "y"
    wrappers: tuple[str, ...] = ()
    derivatives: tuple[str, ...] = ()
    dtype: str = "float32"

    def run(self, ours):
        rng = np.random.default_rng(0)
        x, b, t = (
            jnp.asarray(a, self.dtype) for a in (2 * rng.normal(size=SHAPE), rng.normal(size=CLASSES), 0.9)
        )
        return np.asarray(
            jax.jit(functools.partial(self._whole, CALLS[self.call][not ours]))(x, b, t), np.float32
        )

    def _whole(self, call, x, b, t):
        def function(z):
            for step in self.arithmetic:
                z = ARITHMETIC[step](z, jnp.expand_dims(b, range(z.ndim - 1)) if "+ b" in step else b, t)
            z = z.astype(jnp.float32)
            y = call(*MASKS[self.mask](z, THRESHOLDS[self.threshold](z)))
            return AFTERWARDS[self.afterwards](jnp.where(y < -1e3, -7, y), z)

        for wrapper in self.wrappers:
            function = functools.partial(WRAPPERS[wrapper], function)
        for derivative in self.derivatives:
            function = functools.partial(DERIVATIVES[derivative], function)
        return function(x)


def programs(order):
    """Programs that take this many derivatives."""

    def one_of(table):
        return st.sampled_from(list(table))

    def some_of(table, least, most):
        return st.lists(one_of(table), min_size=least, max_size=most).map(tuple)

    return st.builds(
        Program,
        call=one_of(CALLS),
        arithmetic=some_of(ARITHMETIC, 1, 2),
        threshold=one_of(THRESHOLDS),
        mask=one_of(MASKS),
        afterwards=one_of(AFTERWARDS),
        wrappers=some_of(WRAPPERS, order // 2, 2),
        derivatives=some_of(DERIVATIVES, order, order),
        dtype=one_of(["float32", "bfloat16", "float16"] if order == 0 else ["float32"]),
    )

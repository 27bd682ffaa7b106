"""Derivatives survive where JAX drops the rules of `custom_jvp`: in `jet`, and in differentiated loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.jet import jet

import jaxsoftmax as js

pytestmark = pytest.mark.structural
W = np.cos(np.arange(15, dtype=np.float32)).reshape(3, 5)
LABELS = np.array([0, 2, 1, 1])


def attention(module, x):
    heads = x.reshape(4, 1, 3)
    return module.dot_product_attention(heads, heads, heads, is_causal=True)


def picked(x):
    return -(jax.nn.log_softmax(x) * np.eye(x.shape[-1], dtype=np.float32)[LABELS]).sum(-1)


def stock_kl(p, q):
    return (jax.nn.softmax(p) * (jax.nn.log_softmax(p) - jax.nn.log_softmax(q))).sum(-1)


# Ours, then the same with `jax.nn`, of 4 x 3 logits.
FUNCTIONS = {
    "softmax": (js.softmax, jax.nn.softmax),
    "log_softmax": (js.log_softmax, jax.nn.log_softmax),
    "logsumexp": (js.logsumexp, jax.nn.logsumexp),
    "weighted": (lambda x: js.logsumexp(x, b=2 + x * x), lambda x: jnp.log(((2 + x * x) * jnp.exp(x)).sum())),
    "online_softmax": (lambda x: js.online_softmax(x, block_size=2), jax.nn.softmax),
    "OnlineState": (lambda x: js.OnlineState.of(x).normalize(x), jax.nn.softmax),
    "cross_entropy": (lambda x: js.cross_entropy(x, LABELS), picked),
    "kl_divergence": (lambda x: js.kl_divergence(x, x * x), lambda x: stock_kl(x, x * x)),
    "linear_sum": (lambda x: js.linear_cross_entropy(x, W, LABELS), lambda x: picked(x @ W).mean()),
    "linear_none": (
        lambda x: js.linear_cross_entropy(x, W, LABELS, reduction="none"),
        lambda x: picked(x @ W),
    ),
    "segments": (lambda x: js.segment_softmax(x, 0 * LABELS, 1), lambda x: jax.nn.softmax(x, 0)),
    "attention": (lambda x: attention(js, x), lambda x: attention(jax.nn, x)),
}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def test_the_hessian_of_a_mapped_softmax():
    hessian = jax.jit(jax.hessian(lambda x: lax.map(js.softmax, x)[0, 0]))(
        jnp.array([[0.0, 1, 2], [1, 0, -1]])
    )
    np.testing.assert_allclose(hessian[0, 0, 0], [0.0672, -0.0181, -0.0491], atol=1e-4)


@pytest.mark.oldest
@each_function
def test_second_derivatives_through_a_loop(name, rng):
    x, direction = 3 * rng.standard_normal((2, 2, 4, 3), np.float32)

    def curvature(function):
        gradient = jax.grad(lambda x: jnp.sin(lax.map(function, x)).sum())
        return jax.jit(jax.grad(lambda x: (gradient(x) * direction).sum()))(x)

    actual, expected = map(curvature, FUNCTIONS[name])
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_jet_raises_where_there_is_no_forward_mode():
    x = jnp.ones((4, 3))
    with pytest.raises((AttributeError, jax.errors.UnexpectedTracerError)):  # As for any `custom_vjp`.
        jet(FUNCTIONS["linear_none"][0], (x,), ((x,),))


@pytest.mark.oldest
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "linear_none"])
def test_jet(name, rng):
    x, first, second = rng.standard_normal((3, 4, 3), np.float32)
    ours, stock = FUNCTIONS[name]

    def slope(t):
        return jax.jvp(lambda t: stock(x + t * first + t * t / 2 * second), (t,), (1.0,))[1]

    _, terms = jax.jit(lambda x: jet(ours, (x,), ((first, second),)))(x)
    np.testing.assert_allclose(terms, jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0), atol=1e-4)

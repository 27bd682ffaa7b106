import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from tests import reference
from tests.losses import assert_same, summed
from tests.reference import allowed_ulps, ulps

INF, NAN = np.inf, np.nan


@pytest.fixture
def entropy(implementation):
    return functools.partial(js.entropy, implementation=implementation)


@pytest.fixture
def kl(implementation):
    return functools.partial(js.kl_divergence, implementation=implementation)


def with_gradients(function, *arrays, **options):
    def both(*arrays):
        value, pull_back = jax.vjp(functools.partial(function, **options), *arrays)
        return value, *pull_back(jnp.ones_like(value))

    return jax.jit(both)(*map(jnp.asarray, arrays))


def assert_gradient(actual, expected, floor=0):
    largest = np.maximum(np.abs(expected), floor).max(-1, keepdims=True)
    assert ulps(actual, expected, largest) <= 2 * allowed_ulps(actual.dtype)


def logits(rng, shape, dtype):
    """The first row is so peaked that its results are tiny."""
    x = 3 * rng.standard_normal(shape) - 50
    x[0, 0] += 40
    return jnp.asarray(x, dtype)


@pytest.mark.parametrize("shape", [(30, 5), (3, 70_001)])
def test_accuracy_of_entropy(shape, dtype, entropy, rng):
    x = logits(rng, shape, dtype)
    log_p = reference.log_softmax(x)
    expected = -(np.exp(log_p) * log_p).sum(-1)
    value, gradient = with_gradients(entropy, x)
    assert value.dtype == (dtype if dtype == jnp.float64 else jnp.float32)
    assert ulps(value, expected) <= 8
    assert_gradient(gradient, -np.exp(log_p) * (log_p + expected[:, None]))


@pytest.mark.parametrize("shape", [(30, 5), (3, 70_001)])
def test_accuracy_of_kl(shape, dtype, kl, rng):
    x, y = logits(rng, shape, dtype), logits(rng, shape, dtype)
    log_p, log_q = reference.log_softmax(x), reference.log_softmax(y)
    expected = (np.exp(log_p) * (log_p - log_q)).sum(-1)
    value, d_p, d_q = with_gradients(kl, x, y)
    assert_same(value, expected, rtol=200 * float(jnp.finfo(value.dtype).eps), atol=0)
    p = np.exp(log_p)
    # Both gradients are differences between p and q, so each is as exact as the uncertain part of p is.
    uncertain = np.minimum(p, -np.expm1(log_p))
    assert_gradient(d_p, p * (log_p - log_q - expected[:, None]), uncertain)
    assert_gradient(d_q, p * np.expm1(log_q - log_p), uncertain)


def test_kl_of_close_distributions(kl, rng):
    """The usual formula's error is about as large as these results."""
    x = rng.standard_normal((8, 5000), np.float32)
    y = x + 1e-3 * rng.standard_normal(x.shape, np.float32)
    expected = (reference.softmax(x) * (reference.log_softmax(x) - reference.log_softmax(y))).sum(-1)
    assert_same(kl(x, y), expected, rtol=0.03, atol=0)
    assert not kl(x, x).any()
    assert (kl(x, x + np.float32(0.1)) >= 0).all()


def test_edge_cases_of_entropy(entropy):
    """The last class is masked throughout, and holds NaN."""
    table = [
        ([1e8, 1e8], np.log(2), [0, 0]),
        ([0, -INF], 0, [0, 0]),
        ([3e38, -3e38], 0, [0, 0]),
        ([-INF, -INF], 0, [0, 0]),
        ([NAN, NAN], NAN, [NAN, NAN]),
        ([-INF, NAN], NAN, [NAN, NAN]),
        ([0, INF], NAN, [NAN, NAN]),
    ]
    x, value, gradient = map(np.array, zip(*table, strict=True))
    actual = with_gradients(entropy, with_masked_class(x, NAN), where=[True, True, False])
    assert_same(actual, (value, with_masked_class(gradient, 0)), atol=0)
    assert entropy(np.ones((2, 0))).tolist() == [0, 0]


def test_edge_cases_of_kl(kl):
    zero, nan = [0, 0], [NAN, NAN]
    table = [
        ([0, -INF], [0, 0], np.log(2), zero, [-0.5, 0.5]),
        ([0, -INF], [5, -INF], 0, zero, zero),
        ([0, 0], [0, -INF], INF, zero, zero),
        ([0, -200], [0, -INF], INF, zero, zero),
        ([0, 0], [-INF, -INF], INF, zero, zero),
        ([-INF, -INF], [0, 1], 0, zero, zero),
        ([-INF, -INF], [-INF, -INF], 0, zero, zero),
        ([0, NAN], [0, 0], NAN, nan, nan),
        ([0, NAN], [-INF, 0], NAN, nan, nan),
        ([0, -INF], [0, NAN], NAN, nan, nan),
        ([0, 0], [0, INF], NAN, nan, nan),
        ([INF, 0], [0, 0], NAN, nan, nan),
        ([-INF, -INF], [0, NAN], NAN, nan, nan),
    ]
    p, q, value, *gradients = map(np.array, zip(*table, strict=True))
    actual = with_gradients(
        kl, with_masked_class(p, NAN), with_masked_class(q, NAN), where=[True, True, False]
    )
    assert_same(actual, (value, *(with_masked_class(g, 0) for g in gradients)), atol=0)
    assert kl(np.ones((2, 0)), np.ones((2, 0))).tolist() == [0, 0]


def with_masked_class(x, fill):
    return np.pad(x.astype(np.float32), [(0, 0), (0, 1)], constant_values=fill)


@pytest.mark.slow
@pytest.mark.parametrize("same", [False, True])
def test_second_derivatives_with_an_absent_class(same, entropy, kl, rng):
    """At equal arguments, the Hessian of the divergence is the Fisher information."""
    x = rng.standard_normal((2, 3, 6), np.float32)
    x[1] = x[0] if same else x[1]

    def ours(x):
        p, q = jnp.pad(x, [(0, 0), (0, 0), (0, 1)], constant_values=-INF)
        return jnp.sin(entropy(p) + kl(p, q)).sum()

    def plain(x):
        return jnp.sin(-(jax.nn.softmax(x[0]) * jax.nn.log_softmax(x[1])).sum(-1)).sum()

    assert_same(jax.jit(jax.hessian(ours))(x), jax.jit(jax.hessian(plain))(x))


@pytest.mark.parametrize("shapes", [((40, 7), (40, 1)), ((40, 1), (40, 7)), ((40, 7), (7,))])
def test_kl_broadcasts(shapes, kl, rng):
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def plain(*arrays):
        log_p, log_q = (jax.nn.log_softmax(jnp.broadcast_to(x, (40, 7)), 0) for x in arrays)
        return (jnp.exp(log_p) * (log_p - log_q)).sum(0)

    assert_same(
        jax.jit(summed(functools.partial(kl, axis=0), (0, 1)))(*arrays), summed(plain, (0, 1))(*arrays)
    )


def test_errors():
    with pytest.raises(ValueError, match=r"kl_divergence: `q_logits` has shape \(3,\)"):
        js.kl_divergence([0, 0], [0, 0, 0])
    with pytest.raises(TypeError, match=r"entropy: `logits`.*complex64"):
        js.entropy([1j])


def test_a_nan_row_stays_nan_among_many(implementation, rng):
    p, q = rng.standard_normal((2, 40_000, 8), np.float32)
    p[3, 2] = np.nan
    for pair in ((p, q), (q, p)):
        assert np.flatnonzero(np.isnan(js.kl_divergence(*pair, implementation=implementation))).tolist() == [
            3
        ]

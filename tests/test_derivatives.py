import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxsoftmax as js
from tests import reference
from tests.operations import each_name, ours, scalar_loss, stock
from tests.reference import ulps, wide


def exact_derivatives(name, x, tangent, cotangent):
    """Row by row, with each row's leading entry worked out from the others, so that nothing cancels."""
    p, t, g = reference.softmax(x), wide(tangent), wide(cotangent)
    leader = np.argmax(p, -1)[:, None]

    def centred(v):
        v = v - np.take_along_axis(v, leader, -1)
        return v - (p * v).sum(-1, keepdims=True)

    if name == "logsumexp":
        return (p * t).sum(-1), p * g[:, None]
    if name == "softmax":
        return p * centred(t), p * centred(g)
    backward = g - p * g.sum(-1, keepdims=True)
    np.put_along_axis(backward, leader, 0, -1)
    np.put_along_axis(backward, leader, -backward.sum(-1, keepdims=True), -1)
    return centred(t), backward


@pytest.mark.quick(4)
@each_name
@pytest.mark.parametrize(("length", "inner"), [(6, False), (300, False), (70_001, False), (300, True)])
def test_accurate_relative_to_the_largest_in_the_row(name, length, inner, dtype, implementation, rng):
    x = rng.standard_normal((4, length)) * [[1], [4], [1], [1]]
    x[2, 3] += 9 + np.log(length)  # So confident that 1 - p cancels.
    tangent = rng.standard_normal(x.shape) + np.array([[0], [0], [0], [100]])
    cotangent = tangent[:, 0] if name == "logsumexp" else tangent.copy()
    if name == "log_softmax":
        cotangent[2] = np.arange(length) == 3
    x, tangent, cotangent = (a.astype(dtype) for a in (x, tangent, cotangent))
    function = ours(name, implementation)
    if inner:
        function = lambda x: ours(name, implementation)(x.T, 0).T  # noqa: E731

    forward, backward = jax.jit(
        lambda x, t, g: (jax.jvp(function, (x,), (t,))[1], jax.vjp(function, x)[1](g)[0])
    )(x, tangent, cotangent)
    for actual, expected in zip(
        (forward, backward), exact_derivatives(name, x, tangent, cotangent), strict=True
    ):
        assert actual.dtype == dtype
        scale = (
            np.abs(expected).max(-1, keepdims=True) if expected.ndim == 2 else np.abs(wide(tangent)).max(-1)
        )
        assert ulps(actual, expected, scale) <= (1 if dtype.itemsize == 2 else 16)


@pytest.mark.structural
@pytest.mark.quick(1)
@each_name
def test_second_derivatives_in_every_mode(name, implementation, rng):
    with jax.enable_x64():
        x, keep = rng.standard_normal((2, 5)), np.array([True, True, False, True, True])
        x[0, 0] = x[0, 1] = 3  # A tie for the maximum.
        expected = jax.jit(jax.hessian(scalar_loss(stock(name))))(x, where=keep)
        loss = scalar_loss(ours(name, implementation, where=keep))
        for outer in (jax.jacfwd, jax.jacrev):
            for inner in (jax.jacfwd, jax.jacrev):
                np.testing.assert_allclose(jax.jit(outer(inner(loss)))(x), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.structural
@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_temperature_is_differentiable(name, implementation, rng):
    with jax.enable_x64():
        x, keep = rng.standard_normal((3, 6)), np.arange(6) != 2
        x[0, 4] = -np.inf
        loss = jax.jit(
            scalar_loss(lambda dx, t: ours(name, implementation)(x + dx, where=keep, temperature=t))
        )
        for temperature in (np.array([0.5, 1, 3]), np.array(1.0)):
            check_grads(loss, (np.zeros_like(x), temperature), order=2, eps=1e-6)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_zero_temperature_has_zero_gradient(name, implementation):
    loss = scalar_loss(lambda x, t: ours(name, implementation)(x, temperature=t))
    dx, dt = jax.grad(loss, (0, 1))(jnp.array([1.0, 1.0, 0.0]), 0.0)
    assert dx.tolist() == [0, 0, 0]
    assert dt == 0


@each_name
@pytest.mark.parametrize("length", [4, 200])
@pytest.mark.parametrize("by_mask", [True, False])
def test_a_dropped_entry_affects_no_derivative(name, length, by_mask, dtype, implementation, rng):
    keep = np.stack([np.arange(length) % 2 == 0, np.zeros(length, bool)])
    clean = rng.standard_normal(keep.shape).astype(dtype)
    cotangent = clean[:, 0] if name == "logsumexp" else clean
    nan = np.array(np.nan, dtype)

    @jax.jit
    def derivatives(x, t, g):
        function = ours(name, implementation, where=keep if by_mask else None)
        return jax.jvp(function, (x,), (t,))[1], jax.vjp(function, x)[1](g)[0]

    dropped = np.where(keep, clean, np.array(-np.inf, dtype))
    expected = derivatives(dropped, clean, cotangent)
    poisoned = np.where(keep, clean, nan)
    poisoned_cotangent = np.where(keep.any(-1) if name == "logsumexp" else keep, cotangent, nan)
    actual = derivatives(poisoned if by_mask else dropped, poisoned, poisoned_cotangent)
    for a, e in zip(map(wide, actual), map(wide, expected), strict=True):
        np.testing.assert_array_equal(a, e)
        assert np.isfinite(a).all()
        assert not a[1].any()
    assert not wide(actual[1])[~keep].any()


@each_name
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_row_has_a_nan_gradient_except_where_masked(name, bad, implementation):
    x, keep = jnp.array([[bad, 0, -np.inf, 1], [0, 1, 2, 3]]), np.array([True, True, True, False])
    y, backward = jax.vjp(ours(name, implementation, where=keep), x)
    (gradient,) = backward(jnp.ones_like(y))
    np.testing.assert_array_equal(gradient[0], [np.nan, np.nan, np.nan, 0])
    assert np.isfinite(gradient[1]).all()


def test_the_log_of_a_zero_probability_does_not_poison_the_gradient():
    keep = np.array([True, False, True])
    gradient = jax.grad(lambda x: jnp.where(keep, jnp.log(js.softmax(x, where=keep)), 0)[0])(jnp.zeros(3))
    assert gradient.tolist() == [0.5, 0, -0.5]

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.test_util import check_grads

import jaxsoftmax as js
from tests import reference

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("shape", "weights", "axis"), [((9, 300), (9, 300), 1), ((300, 20), (300, 1), 0), ((4,), (), None)]
)
def test_signed_weights_agree_with_scipy(shape, weights, axis, implementation, rng):
    a, b = 3 * rng.standard_normal(shape, np.float32), rng.standard_normal(weights, np.float32)
    value, sign = js.logsumexp(a, axis, b, keepdims=True, return_sign=True, implementation=implementation)
    expected = scipy.special.logsumexp(a.astype(float), axis, b, keepdims=True, return_sign=True)
    # Terms that cancel magnify their own rounding, in one of these rows 600 times.
    magnified = np.exp(scipy.special.logsumexp(a.astype(float), axis, abs(b), keepdims=True) - expected[0])
    assert (abs(value - expected[0]) <= 2**-22 * (magnified + abs(a).max(axis, keepdims=True))).all()
    np.testing.assert_array_equal(sign, expected[1])
    unsigned = js.logsumexp(a, axis, b, keepdims=True, implementation=implementation)
    np.testing.assert_array_equal(unsigned, np.where(sign < 0, NAN, value))


@pytest.mark.parametrize(
    ("a", "b", "value", "sign"),
    [
        ([0, 0, 0], [3, -1, -2], -INF, 0),
        ([1, 2, 3], [0, 0, 0], -INF, 0),
        ([-INF, -INF, -INF], [1, 1, -1], -INF, 0),
        ([INF, 1000, 0], [-2, 1, 1], INF, -1),
        ([INF, INF, 0], [1, -2, 1], NAN, NAN),
        ([NAN, 0, 0], [1, 1, 1], NAN, NAN),
        ([NAN, 0, INF], [0, 1, 0], 0, 1),
        ([0, 0, 0], [NAN, 1, 1], NAN, NAN),
        ([0, 0, 0], [INF, 1, 1], INF, 1),
        ([1e30, 1e30, 0], [3e38, 3e38, 1], 1e30, 1),
        ([0, -170, 0], [2e-38, 3e38, 0], np.log(2e-38 + 3e38 * np.exp(-170)), 1),
        ([0, -20, 0], [1, 1, 0], 2.061153620314381e-09, 1),
    ],
)
def test_special_values(a, b, value, sign, implementation):
    result = js.logsumexp(np.float32(a), b=np.float32(b), return_sign=True, implementation=implementation)
    np.testing.assert_allclose(result, (value, sign), rtol=3e-7)


def test_the_sign_without_weights():
    _, sign = js.logsumexp([[0, 1], [-INF, -INF], [NAN, 0], [INF, 0]], axis=1, return_sign=True)
    np.testing.assert_array_equal(sign, [1, 0, NAN, 1])


def test_masked_entries_and_weights_affect_nothing(implementation):
    def function(a, b):
        return js.logsumexp(a, b=b, where=[True, False, True], implementation=implementation)

    value, (da, db) = jax.value_and_grad(function, (0, 1))(jnp.array([0, NAN, 0]), jnp.array([1, NAN, 3]))
    np.testing.assert_allclose([value, *da, *db], [np.log(4), 0.25, 0, 0.75, 0.25, 0, 0.25], rtol=1e-6)


def test_a_zero_weight_on_a_huge_exponent_leaves_a_finite_gradient(implementation):
    gradient = jax.grad(js.logsumexp)(jnp.array([0, 1000, INF]), b=[1, 0, 0], implementation=implementation)
    assert gradient.tolist() == [1, 0, 0]


@pytest.mark.parametrize("return_sign", [False, True])
def test_complex_input_agrees_with_scipy(return_sign, rng):
    a, b = (rng.standard_normal((3, 70)) + 1j * rng.standard_normal((3, 70)) for _ in range(2))
    for weights in (None, b):
        expected = scipy.special.logsumexp(a + 500, 1, weights, return_sign=return_sign)
        actual = js.logsumexp(a + 500, 1, weights, return_sign=return_sign)
        np.testing.assert_allclose(np.array(actual), np.array(expected), atol=2e-4)


@pytest.mark.structural
@pytest.mark.slow
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_derivatives(imaginary, rng):
    with jax.enable_x64():
        a, b = (
            rng.standard_normal(shape) + imaginary * rng.standard_normal(shape) for shape in ((2, 4), (4,))
        )
        b[1] = 0
        check_grads(jax.jit(lambda a, b: js.logsumexp(a, 1, b, return_sign=True)), (a, b), order=2, eps=1e-6)


def test_half_precision_keeps_its_type_beside_a_python_weight():
    result = js.logsumexp(jnp.zeros(70_000, jnp.float16), b=1e-9)
    assert result.dtype == jnp.float16
    assert result == np.float16(np.log(7e-5))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_weights_and_exponents_over_the_whole_range(dtype, implementation, rng):
    """Each weight makes up for its exponent, so that all of a row's terms matter."""
    lowest, highest = np.log(np.finfo(dtype).tiny) + 1, np.log(np.finfo(dtype).max) - 1
    ends = rng.choice([lowest, highest, 0], (3000, 4))
    log_b = np.where(rng.random(ends.shape) < 0.5, ends, rng.uniform(lowest, highest, ends.shape))
    b, a = np.exp(log_b).astype(dtype), np.round(4 * rng.standard_normal(log_b.shape) - log_b).astype(dtype)
    expected = reference.logsumexp(reference.wide(a) + np.log(reference.wide(b)))
    with jax.enable_x64(dtype == "float64"):
        actual = js.logsumexp(a, 1, b, implementation=implementation)
    assert reference.ulps(actual, expected, np.maximum(np.abs(a).max(1), 30)) <= 4

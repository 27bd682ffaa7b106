"""What kernels compute. A formula that they do not understand runs as plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsoftmax._core.expressions import ELEMENTWISE
from jaxsoftmax._cpu.elementwise import ON_VECTORS
from jaxsoftmax._rows import Rows
from tests.operations import needs_cpu

pytestmark = needs_cpu
X = np.arange(1, 201, dtype=np.float32).reshape(2, 100)


def by_index(x):
    return lax.select_n((x > 50).astype(jnp.int32) + (x > 90).astype(jnp.int32), x, -x, 2 * x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(lambda x: lax.fori_loop(0, 3, lambda _, x: 2 * x, x), 8 * X, id="three doublings"),
        pytest.param(
            lambda x: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, 2 * s[1]), (0, x))[1],
            8 * X,
            id="while",
        ),
        pytest.param(lambda x: lax.cond(True, lambda x: 3 * x, jnp.negative, x), 3 * X, id="cond"),
        pytest.param(by_index, np.where(X > 90, 2 * X, np.where(X > 50, -X, X)), id="select by index"),
        pytest.param(lambda x: (x > 50) > (x > 90), (X > 50) & (X <= 90), id="ordered booleans"),
        pytest.param(lambda x: x * jnp.asarray(np.array([1, 2], np.float32)).sum(), 3 * X, id="an array"),
    ],
)
def test_what_kernels_lack(function, expected):
    def apply(implementation):
        return Rows((1,), (), implementation).map(lambda _, x: function(x), X, dtype=jnp.float32)

    np.testing.assert_array_equal(apply(None), expected)
    with pytest.raises(ValueError, match=r"kernels cannot compute|no kernels for"):
        apply("kernel")


def test_a_side_effect_is_not_dropped():
    seen = []

    def formula(_, x):
        jax.debug.callback(lambda x: seen.append(x.shape), x)
        return x

    Rows((1,)).map(formula, X, dtype=jnp.float32).block_until_ready()
    jax.effects_barrier()
    assert seen == [X.shape]


def test_the_cpu_computes_every_operation_of_the_table():
    assert set(ON_VECTORS) == set(ELEMENTWISE)


@pytest.mark.parametrize(
    "function",
    [jnp.sqrt, lax.logistic, *(functools.partial(lax.integer_pow, y=power) for power in (0, 1, 2, 7, -3))],
)
def test_powers_roots_and_the_logistic(function):
    x = np.float32([*np.linspace(-80, 80, 1001), 0, np.inf, -np.inf, np.nan])
    actual = Rows((0,), implementation="kernel").map(lambda _, x: function(x), x, dtype=x.dtype)
    np.testing.assert_allclose(actual, function(x), rtol=1e-6)


@pytest.mark.quick(3)
@pytest.mark.parametrize("shift", [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic])
def test_shifts_by_any_amount(shift):
    x, bits = np.int32(np.meshgrid([-(2**31), -77, -1, 0, 5, 2**31 - 1], [-1, 0, 1, 13, 31, 32, 33, 500]))
    actual = Rows((1,), implementation="kernel").map(lambda _, *xs: shift(*xs), x, bits, dtype=x.dtype)
    np.testing.assert_array_equal(actual, shift(x, bits))

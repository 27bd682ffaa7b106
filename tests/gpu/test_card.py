"""What only a Hopper card can check. The shared tests run on it too, as JAX's default device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from jaxsoftmax._gpu import device
from tests.gpu import checks
from tests.operations import each_name, ours
from tests.reference import assert_accurate

pytestmark = [
    checks.needs_mosaic,
    pytest.mark.skipif(not device.on_hopper(), reason="needs a Hopper card"),
]


@each_name
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(70_000, 77), (1500, 4099), (700, 50_257), (300, 262_144)])
def test_a_busy_card_is_accurate_and_repeats_itself(name, dtype, shape):
    """With few rows a kernel spreads each more thinly, so small tests do not reach these plans."""
    x = 6 * jax.random.normal(jax.random.key(0), shape, dtype)
    function = jax.jit(ours(name, "kernel"))
    result, some = function(x), slice(None, None, shape[0] // 9)
    assert_accurate(name, result[some], x[some])
    assert all(jnp.array_equal(function(x), result) for _ in range(10))


@pytest.mark.parametrize(("shape", "axis"), [((43_000, 50_257), 1), ((1025, 2_100_001), 0)])
def test_more_entries_than_an_int32_counts(shape, axis):
    @jax.jit
    def first_and_last_rows():
        rows, columns = (jax.lax.broadcasted_iota(jnp.float32, shape, a) for a in (0, 1))
        x = (5 * jnp.sin(rows + 0.37 * columns)).astype(jnp.bfloat16)
        y = js.softmax(x, axis, implementation="kernel")
        return [jnp.take(a, np.array([0, shape[1 - axis] - 1]), 1 - axis) for a in (y, x)]

    assert_accurate("softmax", *first_and_last_rows(), axis)


@pytest.mark.parametrize("shape", [(300, 27), (5, 70_001)])
def test_every_operation(shape, rng):
    checks.check_every_operation(shape, rng)

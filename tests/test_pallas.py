"""The row functions in the body of a user's Pallas kernel. A TPU's program is only lowered."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxsoftmax as js
from tests.losses import assert_same

FUNCTIONS = {
    "softmax": js.softmax,
    "xla": functools.partial(js.softmax, implementation="xla"),
    "masked": lambda x: js.softmax(x, where=x > 0, temperature=0.5),
    "log_softmax": js.log_softmax,
    "logsumexp": lambda x: js.logsumexp(x, -1, keepdims=True) + x,
    "entropy": lambda x: js.entropy(x)[:, None] + x,
    "gradient": jax.grad(lambda x: jnp.sum(js.softmax(x) * x)),
}
X = np.random.default_rng(0).standard_normal((8, 128), np.float32)


def in_a_kernel(function, **options):
    def body(x, result):
        result[...] = function(x[...])

    return jax.jit(pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(X.shape, X.dtype), **options))


@pytest.mark.quick(7)
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_it_lowers_for_tpu_and_is_right_in_the_interpreter(function):
    expected = function(X)  # What JAX has traced for this call must not serve inside the kernel.
    assert "tpu_custom_call" in in_a_kernel(function).trace(X).lower(lowering_platforms=("tpu",)).as_text()
    assert_same(in_a_kernel(function, interpret=True)(X), expected)


def test_it_has_no_kernel_of_its_own():
    with pytest.raises(js.KernelUnavailableError, match="inside a Pallas kernel"):
        in_a_kernel(functools.partial(js.softmax, implementation="kernel"), interpret=True)(X)

"""Checks that run both in the interpreter and on a card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsoftmax._gpu import device
from jaxsoftmax._rows import Rows

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < device.OLDEST_JAX, reason="needs a newer Mosaic GPU")


def _every_operation(row, x, label, flag):
    size = jnp.abs(x)
    smooth = jnp.tanh(x) + jnp.sign(x) * jnp.log(size) + jnp.log1p(x * x) / jnp.maximum(x, 2)
    smooth += jnp.exp(jnp.minimum(x, 0)) - jnp.square(x) + jnp.sqrt(size)
    smooth += jax.nn.sigmoid(x) + (size + 1) ** -3 + x**5 / (1 + x**4)
    bits = (label << 3) + (-label >> 1) + jax.lax.shift_right_logical(-label, jnp.int32(20))
    chosen = (jnp.isfinite(x) & ~jnp.isnan(x) & (x >= 1)) | ((row.index == label) ^ flag) | (x <= -1)
    return (
        row.sum(jnp.where(chosen, smooth, -smooth)),
        row.max(jnp.where(flag, -row.index, -bits).astype(x.dtype)),
        row.sum((chosen & x.astype(bool)).astype(jnp.int32)),
        row.max(x) > 2,
    )


def every_operation(x, label, flag, implementation):
    dtypes = [x.dtype, jnp.int32, jnp.float32, bool]
    return Rows((1,), (), implementation).reduce(_every_operation, x, label, flag, dtypes=dtypes)


def check_every_operation(shape, rng):
    x, flag = rng.standard_normal(shape, np.float32), rng.random(shape) < 0.5
    label = rng.integers(1, shape[1], (shape[0], 1), np.int32)
    actual, expected = (every_operation(x, label, flag, name) for name in ("kernel", "xla"))
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-6 * shape[1])
    for a, e in zip(actual[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(a, e, strict=True)

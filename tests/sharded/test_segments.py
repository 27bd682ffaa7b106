"""Segments whose entries are split over devices. `tests/test_segments.py` checks their accuracy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxsoftmax as js
from tests.operations import needs_cpu, needs_devices, uses_cpu_kernel
from tests.sharding import largest_message, mesh

pytestmark = [needs_devices, needs_cpu]
IDS = np.arange(400, dtype=np.int32) // 150


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_only_statistics_are_sent_and_a_confident_entry_keeps_its_slope(mode, rng):
    x, weights = rng.standard_normal((2, 400, 2), np.float32)
    x[[7, 200, 399]] += 25

    def gradient(x, ids, weights):
        return jax.grad(lambda x: jnp.sum(js.segment_softmax(x, ids, 3) * weights))(x)

    with jax.enable_x64():
        expected = np.asarray(gradient(x.astype(np.float64), IDS, weights.astype(np.float64)))
    with jax.set_mesh(mesh(mode)):
        arguments = jax.device_put((x, IDS, weights), P("d"))
        compiled = jax.jit(gradient).lower(*arguments).compile()
        np.testing.assert_allclose(compiled(*arguments), expected, rtol=1e-4)
    assert uses_cpu_kernel(compiled.as_text())
    assert largest_message(compiled.as_text()) <= 3 * 2

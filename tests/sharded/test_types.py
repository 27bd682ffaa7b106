"""Arrays whose types are reduced or unreduced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxsoftmax as js
from tests.losses import assert_same
from tests.operations import needs_devices
from tests.sharding import mesh

pytestmark = needs_devices


def test_an_unreduced_array_is_refused():
    def function(a, b):
        return js.softmax(jnp.dot(a, b, out_sharding=P(unreduced={"d"})))

    with jax.set_mesh(mesh("explicit")), pytest.raises(ValueError, match="each device holds only a term"):
        jax.jit(function)(*jax.device_put([np.ones((8, 8), np.float32)] * 2, [P(None, "d"), P("d")]))


@pytest.mark.parametrize("in_shard_map", [False, True])
def test_reduced_weights_get_their_gradient(in_shard_map, rng):
    hidden, weights = rng.standard_normal((8, 5), np.float32), rng.standard_normal((5, 64), np.float32)

    def losses(hidden, weights):
        labels = jnp.zeros_like(hidden[:, 0], jnp.int32)
        return js.linear_cross_entropy(hidden, weights, labels, reduction="none")

    def total(weights, hidden):
        mapped = jax.shard_map(losses, out_specs=P("d")) if in_shard_map else losses
        return mapped(hidden, jax.reshard(weights, P(reduced={"d"}))).sum()

    expected = jax.value_and_grad(lambda weights: losses(hidden, weights).sum())(weights)
    with jax.set_mesh(mesh("explicit")):
        assert_same(
            jax.jit(jax.value_and_grad(total))(*jax.device_put((weights, hidden), (P(), P("d")))), expected
        )


@pytest.mark.quick(4)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: js.dot_product_attention(x, x, x),
        lambda x: js.merge_attention(x, x.sum(-1))[0],
        lambda x: js.sample(np.uint32([0, 7]), x, top_k=5),
        lambda x: js.truncation_mask(x, top_k=5),
    ],
    ids=["attention", "merge", "sample", "mask"],
)
def test_a_reduced_argument(function, rng):
    x = rng.standard_normal((8, 2, 16), np.float32)
    expected = function(x)
    with jax.set_mesh(mesh("explicit")):
        actual = jax.jit(lambda x: jax.reshard(function(jax.reshard(x, P(reduced={"d"}))), P()))(
            jax.device_put(x, P())
        )
    assert_same(actual, expected)

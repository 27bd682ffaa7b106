"""Attention, with its batch, heads, queries or keys split over devices."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxsoftmax as js
from tests.attention import assert_close, expected, inputs, results
from tests.operations import needs_devices, uses_cpu_kernel
from tests.sharding import largest_message, mesh

pytestmark = [pytest.mark.structural, pytest.mark.usefixtures("exact_products")]
causal = functools.partial(results, is_causal=True)


@pytest.fixture
def arrays(rng):
    return [*inputs(rng, 4, 40, 48, 8, 4), rng.standard_normal((1, 8, 40, 48), np.float32)]


SPLITS = {"batch": (P("d"), P("d"), P()), "heads": (P(None, None, "d"), P(None, None, "d"), P(None, "d"))}


@needs_devices
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_sharded_batch_or_heads_stay_where_they_are(split, mode, implementation, arrays):
    query_spec, key_spec, bias_spec = SPLITS[split]

    def mapped(*arrays, **options):
        function = functools.partial(js.dot_product_attention, implementation=implementation, **options)
        return (jax.shard_map(function, out_specs=query_spec) if mode == "shard_map" else function)(*arrays)

    with jax.set_mesh(mesh("auto" if mode == "auto" else "explicit")):
        sharded = jax.device_put(arrays, [query_spec, key_spec, key_spec, bias_spec])
        compiled = jax.jit(functools.partial(causal, attention=mapped)).lower(*sharded).compile()
        actual = compiled(*sharded)
    assert_close(actual, expected(*arrays, is_causal=True))
    assert actual[0].sharding.is_equivalent_to(sharded[0].sharding, 4)
    # A bias that the batch shares has its gradient summed over the devices.
    assert largest_message(compiled.as_text()) <= (arrays[3].size if split == "batch" else 0)
    assert uses_cpu_kernel(compiled.as_text()) == (implementation is None and jax.default_backend() == "cpu")


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("key_heads", "query_spec", "key_spec"),
    [
        (2, P(None, "d"), P()),
        (2, P(), P(None, "d")),
        (1, P(None, None, "d"), P()),
        (2, P(None, None, "d"), P()),
    ],
)
def test_other_splits_give_the_same_results(key_heads, query_spec, key_spec, mode, rng):
    arrays = inputs(rng, 2, 40, 48, 8, key_heads)
    with jax.set_mesh(mesh(mode)):
        actual = jax.jit(causal)(*jax.device_put(arrays, [query_spec, key_spec, key_spec]))
    assert_close(actual, expected(*arrays, is_causal=True))


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_vmap_over_a_sharded_axis(mode, arrays):
    def mapped(query, key, value, bias, **options):
        return jax.vmap(lambda *row: js.dot_product_attention(*row, bias, **options))(query, key, value)

    with jax.set_mesh(mesh(mode)):
        sharded = jax.device_put(arrays, [P("d"), P("d"), P("d"), P()])
        actual = jax.jit(functools.partial(causal, attention=mapped))(*sharded)
    assert_close(actual, expected(*arrays, is_causal=True))


@needs_devices
def test_keys_split_over_devices_and_merged(rng):
    def merged(query, key, value, **options):
        def part(*arrays):
            return [x[None] for x in js.dot_product_attention(*arrays, **options)]

        return js.merge_attention(*jax.shard_map(part, out_specs=P("d"))(query, key, value))

    arrays = inputs(rng, keys=48)
    with jax.set_mesh(mesh("explicit")):
        sharded = jax.device_put(arrays, [P(), P(None, "d"), P(None, "d")])
        assert_close(jax.jit(functools.partial(results, attention=merged))(*sharded), expected(*arrays))

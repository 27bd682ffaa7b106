"""No sharding changes a draw or a mask."""

import jax
import pytest
from jax import P
from jax.sharding import NamedSharding

import jaxsoftmax as js
from tests.operations import needs_devices, uses_cpu_kernel
from tests.sharding import largest_message, mesh
from tests.test_sampling_options import KEY, ROWS, assert_same, both, make_inputs, stack

pytestmark = pytest.mark.structural


@pytest.mark.quick(1)
@needs_devices
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("length", [32, 5000])
@pytest.mark.parametrize("spec", [P("d", None), P(None, "d")], ids=["batch", "classes"])
def test_sharding(mode, length, spec):
    key, *arrays = inputs = make_inputs(length=length)
    expected = jax.jit(both)(*inputs)
    with jax.set_mesh(mesh(mode)):
        arrays = [jax.device_put(a, P(*tuple(spec)[: a.ndim])) for a in arrays]
        compiled = jax.jit(both).lower(key, *arrays).compile()
        assert_same(compiled(key, *arrays), expected)
    assert uses_cpu_kernel(compiled.as_text())
    assert spec[1] or largest_message(compiled.as_text()) == 0


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_many_draws_from_a_sharded_array_without_a_mesh_context(mode):
    x = make_inputs()[1]
    sharded = jax.device_put(x, NamedSharding(mesh(mode), P("d")))
    assert_same(*(js.sample(KEY, logits, shape=(3, ROWS), top_k=9) for logits in (sharded, x)))


@pytest.mark.quick(1)
@needs_devices
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("sharded", [range(1, 7), [0], [4]], ids=["rows", "key", "top_k"])
def test_shard_map(sharded, plain):
    calls = [[make_inputs(seed * (i in sharded))[i] for i in range(7)] for seed in range(4)]
    arguments = [stack(calls)[i] if i in sharded else calls[0][i] for i in range(7)]

    def on_shard(*shards):
        return stack([both(*(a[0] if i in sharded else a for i, a in enumerate(shards)))])

    specs = tuple(P("d") if i in sharded else P() for i in range(7))
    mapped = jax.jit(jax.shard_map(on_shard, mesh=mesh(), in_specs=specs, out_specs=P("d")))
    arguments = [
        jax.device_put(a, NamedSharding(mesh(), spec)) for a, spec in zip(arguments, specs, strict=True)
    ]
    mapped = jax.export.export(mapped)(*arguments).call if plain else mapped
    assert_same(mapped(*arguments), stack([both(*call) for call in calls]))

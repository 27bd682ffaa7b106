"""No transformation changes a draw or a mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import NamedSharding

import jaxsoftmax as js
from tests.operations import needs_devices, uses_cpu_kernel
from tests.sharding import largest_message, mesh

pytestmark = pytest.mark.structural
KEY = jax.random.key(0)
ROWS, LENGTH = 8, 200


def both(key, x, keep, temperature, top_k, top_p, min_p):
    options = {"where": keep, "temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return js.sample(key, x, **options), js.truncation_mask(x, **options), js.sample(key, x, where=keep)


def make_inputs(seed=0, length=LENGTH):
    """The first four rows have nothing kept, +inf, no temperature and a bad option."""
    rng = np.random.default_rng(seed)
    x, keep = np.round(rng.standard_normal((ROWS, length), np.float32), 1), rng.random((ROWS, length)) < 0.8
    temperature, top_p, min_p = rng.random((3, ROWS), np.float32) * np.float32([[2], [1], [0.1]])
    keep[0], keep[1, 0], x[1, 0], temperature[2], min_p[3] = False, True, np.inf, 0, -1
    return jax.random.key(seed), x, keep, temperature, rng.integers(0, 100, ROWS, np.int32), top_p, min_p


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *trees)


@pytest.mark.slow
def test_eager_without_jit_with_debug_nans_and_with_x64():
    inputs = make_inputs()
    expected = jax.jit(both)(*inputs)
    with jax.debug_nans(True):
        assert_same(both(*inputs), expected)
        with jax.disable_jit():
            assert_same(both(*inputs), expected)
    with jax.enable_x64():
        assert_same(jax.jit(both)(*inputs), expected)
        assert js.sample(KEY, inputs[1]).dtype == jax.random.categorical(KEY, inputs[1]).dtype


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("mapped", "axis"), [(range(7), 0), ([0], 0), ([1], -1), ([2], 1), ([3, 4], -1), ([5], 0)]
)
def test_vmap_over_any_argument_and_axis(mapped, axis):
    calls = [[make_inputs(seed * (i in mapped))[i] for i in range(7)] for seed in range(3)]
    arguments = [stack([c[i] for c in calls], axis) if i in mapped else calls[0][i] for i in range(7)]
    vmapped = jax.vmap(both, [axis if i in mapped else None for i in range(7)])
    assert_same(jax.jit(vmapped)(*arguments), stack([both(*call) for call in calls]))


@pytest.mark.slow
def test_nested_vmap_and_scan_over_rows():
    keys, inputs = jax.random.split(KEY, (2, ROWS)), make_inputs()[1:]
    nested = jax.vmap(lambda keys: jax.vmap(both)(keys, *inputs))
    scanned = jax.jit(lambda keys: lax.map(lambda row: both(*row), (keys, *inputs)))
    assert_same(jax.jit(nested)(keys), stack([scanned(own) for own in keys]))


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_a_request_s_draw_is_its_own(generator):
    keys, x = jnp.stack([jax.random.key(seed, impl=generator) for seed in range(6)]), jnp.zeros(5000)
    together = jax.vmap(lambda key: js.sample(key, x))(keys)
    assert_same(together, np.array([js.sample(key, x) for key in keys]))
    assert len(set(together.tolist())) == len(keys)


@pytest.mark.slow
def test_derivatives_pass_by():
    def loss(x, temperature, top_p, frozen=None):
        options = {"temperature": temperature, "top_p": top_p}
        mask, drawn = frozen or (js.truncation_mask(x, **options), js.sample(KEY, x, **options))
        return js.log_softmax(x, where=mask, temperature=temperature)[drawn], (mask, drawn)

    arguments = jnp.linspace(0, 3, 70), 0.7, 0.5
    gradient = jax.grad(jax.checkpoint(loss), (0, 1, 2), has_aux=True)
    actual, frozen = gradient(*arguments)
    assert_same(actual, gradient(*arguments, frozen)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "length"), [("b, n", 10), ("b, n", 5000), (f"b, {LENGTH}", LENGTH)])
def test_export_for_every_platform_with_symbolic_shapes(shape, length):
    key, *arrays = inputs = make_inputs(length=length)
    sizes = jax.export.symbolic_shape(shape)
    specs = [jax.ShapeDtypeStruct(sizes[: a.ndim], a.dtype) for a in arrays]
    exported = jax.export.export(jax.jit(both), platforms=["cpu", "cuda", "tpu"])(key, *specs)
    with jax.default_device(
        jax.devices("cpu")[0]
    ):  # An accelerator picks its method by size, if it knows it.
        assert_same(exported.call(*inputs), jax.jit(both)(*inputs))


@pytest.mark.parametrize("rows", [8, 256])
def test_lowers_for_tpu_without_custom_calls_or_float64(rows):
    def function(key, x):
        return both(key, x, x > 0, 0.7, 50, 0.9, 0.01)

    traced = jax.jit(function).trace(KEY, jax.ShapeDtypeStruct((rows, 50_257), jnp.bfloat16))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call" not in text
    assert "f64" not in text


def test_new_options_are_not_a_new_program(caplog):
    x = jnp.ones(7)
    js.sample(KEY, x, temperature=0.5, top_k=2, top_p=0.5, min_p=0.1)
    with jax.log_compiles():
        js.sample(KEY, x, temperature=0, top_k=3, top_p=0.25, min_p=0.2)
    assert not caplog.records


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

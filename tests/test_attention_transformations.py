"""Attention under every JAX transformation. Strict dtype and rank promotion are on throughout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxsoftmax as js
from tests.attention import assert_close, expected, inputs, results
from tests.operations import needs_devices, uses_cpu_kernel
from tests.sharding import largest_message, mesh
from tests.test_attention import _full_precision, attention  # noqa: F401 (fixtures)

pytestmark = pytest.mark.structural
causal = functools.partial(results, is_causal=True)


@pytest.fixture
def arrays(rng):
    return [*inputs(rng, 4, 40, 48, 8, 4), rng.standard_normal((1, 8, 40, 48), np.float32)]


@pytest.mark.slow
def test_checkpoint_and_scan(arrays):
    def checkpointed(*arrays, **options):
        return jax.checkpoint(functools.partial(js.dot_product_attention, **options))(*arrays)

    def scanned(query, key, value, bias, **options):
        return lax.map(lambda row: js.dot_product_attention(*row, bias[0], **options), (query, key, value))

    for transformed in (checkpointed, scanned):
        assert_close(
            jax.jit(functools.partial(causal, attention=transformed))(*arrays),
            expected(*arrays, is_causal=True),
        )


@pytest.mark.slow
def test_eager_without_jit_with_debug_nans_and_x64(arrays, attention):  # noqa: F811
    options = {"query_seq_lengths": np.array([0, 9, 40, 40])}
    for context in (jax.debug_nans(False), jax.disable_jit(), jax.enable_x64()):
        with jax.debug_nans(True), context:
            actual = results(*arrays, attention=attention, **options)
        assert {x.dtype.name for x in actual} == {"float32"}
        assert_close(actual, expected(*arrays, **options))


@pytest.mark.quick(1)
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(
    "in_axes",
    [(0, 0, 0, 0, 0), (2, None, None, None, None), (None, 1, 4, None, None), (None, None, None, 1, 1)],
)
def test_vmap_over_any_argument_and_axis(in_axes, implementation, rng):
    stacks = [x.reshape(3, 2, *x.shape[1:]) for x in inputs(rng, 6, 20, 30)]
    stacks += [rng.standard_normal((3, 20, 30), np.float32), rng.integers(0, 31, (3, 2))]
    pairs = list(zip(stacks, in_axes, strict=True))
    *arrays, lengths = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in pairs]
    each = [[x[0 if axis is None else i] for x, axis in pairs] for i in range(3)]
    desired = [
        np.stack(x) for x in zip(*(expected(*a, key_value_seq_lengths=n) for *a, n in each), strict=True)
    ]

    def one(function, *arrays, **options):
        return function(
            *arrays[:4], key_value_seq_lengths=arrays[4], implementation=implementation, **options
        )

    def mapped(*arrays, **options):
        return jax.vmap(functools.partial(one, js.dot_product_attention, **options), in_axes)(
            *arrays, lengths
        )

    assert_close(jax.jit(jax.vmap(functools.partial(one, results), in_axes))(*arrays, lengths), desired)
    desired[2:] = [
        x.sum(0) if axis is None else np.moveaxis(x, 0, axis)
        for x, axis in zip(desired[2:], in_axes, strict=False)
    ]
    assert_close(jax.jit(functools.partial(results, attention=mapped))(*arrays), desired)


@pytest.mark.quick(1)
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_vmap_of_size_0(implementation, arrays):
    query, *shared = arrays

    def mapped(query, *shared, **options):
        function = functools.partial(js.dot_product_attention, implementation=implementation, **options)
        return jax.vmap(lambda query: function(query, *shared))(query)

    output, _, d_query, *others = jax.jit(functools.partial(causal, attention=mapped))(
        query[None][:0], *shared
    )
    assert output.shape == d_query.shape == (0, *query.shape)
    assert_close(others, [np.zeros_like(x) for x in shared], 0)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives(attention, rng):  # noqa: F811
    query, key, value = inputs(rng, 1, 36, 40, 1, 1, 2)

    def derivatives(function, padding):
        def loss(x):
            padded = [(x[i] * a).at[:, 38:].set(padding) for i, a in ((1, key), (2, value))]
            bias = x[3] * jnp.cos(jnp.arange(40.0))
            return jnp.sin(function(x[0] * query, *padded, bias, is_causal=True)).sum()

        orders = jax.jacfwd(loss), jax.hessian(loss), jax.jacrev(jax.grad(loss)), jax.jacrev(jax.jacfwd(loss))
        return jax.jit(lambda x: [order(x) for order in orders])(jnp.ones(4))

    assert_close(derivatives(attention, np.nan), derivatives(jax.nn.dot_product_attention, 0), 1e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "shapes",
    [("4, 40, 8, 24", "4, 48, 4, 24"), ("b, 40, 8, 24", "b, 48, 4, 24"), ("b, t, 8, h", "b, s, 4, h")],
)
def test_export_for_every_platform(shapes, arrays):
    scope = jax.export.SymbolicScope()
    query, key = (
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(x, scope=scope), jnp.float32) for x in shapes
    )

    def function(*arrays):
        output, pull_back = jax.vjp(functools.partial(js.dot_product_attention, is_causal=True), *arrays)
        return js.merge_attention(output[None], output[None, ..., 0]), pull_back(output)

    exported = jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])(query, key, key)
    assert_close(exported.call(*arrays[:3]), jax.jit(function)(*arrays[:3]))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_lowers_for_tpu_without_custom_calls_or_float64(dtype):
    x = jax.ShapeDtypeStruct((1, 16_384, 12, 64), dtype)
    text = jax.jit(causal).trace(x, x, x).lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call" not in text
    assert "f64" not in text
    assert "16384x16384" not in text


def test_a_matmul_precision_set_inside_jit_reaches_every_product():
    def function(*arrays):
        with jax.default_matmul_precision("high"):
            return causal(*arrays)

    x = jax.ShapeDtypeStruct((1, 16_384, 12, 64), jnp.float32)
    text = jax.jit(function).trace(x, x, x).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("stablehlo.dot_general") == text.count("precision = [HIGH, HIGH]") > 0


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

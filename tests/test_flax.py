import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.attention import assert_close, inputs
from tests.operations import compiled_text, needs_cpu, needs_devices, uses_cpu_kernel
from tests.sharding import mesh

linen = pytest.importorskip("flax.linen")

from jaxsoftmax.flax import attention_fn  # noqa: E402

pytestmark = pytest.mark.structural
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _settings_as_flax_needs_them():
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@pytest.fixture
def nnx():
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        pytest.skip(f"this release of nnx does not import with this release of JAX: {error}")
    return nnx


def doubling_einsum():
    return lambda *arguments: 2 * jnp.einsum(*arguments)


DROPOUT = {"dropout_rate": 0.3, "deterministic": False}
LINEN_OPTIONS = {
    "plain": {},
    "dropout": DROPOUT,
    "dropout per head": {**DROPOUT, "broadcast_dropout": False},
    "dropout off": {"dropout_rate": 0.3, "deterministic": True},
    "precision": {"precision": jax.lax.Precision.HIGHEST},
    "default precision": {"precision": "default"},
    "float32 weights": {"dtype": jnp.bfloat16, "force_fp32_for_softmax": True, **DROPOUT},
    "einsums": {
        "qk_attn_weights_einsum_cls": doubling_einsum,
        "attn_weights_value_einsum_cls": doubling_einsum,
    },
    "bfloat16": {"dtype": jnp.bfloat16, "force_fp32_for_softmax": True},
}


def compare_linen(x, mask, sow_weights=False, **options):
    variables = linen.MultiHeadAttention(2).init(KEY, x)

    def run(**choice):
        def loss(variables, x):
            layer = linen.MultiHeadAttention(2, **options, **choice)
            y, sown = layer.apply(
                variables,
                x,
                mask=mask,
                sow_weights=sow_weights,
                rngs={"dropout": KEY},
                mutable="intermediates",
            )
            return jnp.sin(y).sum(), (y, sown)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables, x)

    actual, desired = run(attention_fn=attention_fn), run()
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, desired)
    assert_close(actual, desired, 0.1 if "dtype" in options else 2e-5)


@pytest.mark.quick(1)
@pytest.mark.parametrize("options", LINEN_OPTIONS.values(), ids=LINEN_OPTIONS)
def test_linen_gives_what_its_default_does(options, rng):
    x = rng.standard_normal((3, 20, 16), np.float32)
    compare_linen(x, linen.make_causal_mask(x[..., 0]), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "mask_batch"), [((), ()), ((2, 3), (2, 3)), ((2, 3), (1, 3)), ((2, 1, 3), (3,))]
)
def test_linen_with_any_number_of_batch_axes(batch, mask_batch, rng):
    mask = np.eye(20, dtype=bool) | (rng.random((*mask_batch, 1, 20, 20)) < 0.5)
    compare_linen(rng.standard_normal((*batch, 20, 16), np.float32), mask)


@pytest.mark.slow
def test_linen_sows_the_weights(rng):
    compare_linen(rng.standard_normal((3, 20, 16), np.float32), None, sow_weights=True)


@pytest.mark.slow
def test_linen_decodes_from_a_cache_that_holds_nan(rng):
    x = rng.standard_normal((2, 6, 16), np.float32)
    layer = linen.MultiHeadAttention(2, decode=True, attention_fn=attention_fn)
    variables = layer.init(KEY, x)
    whole = linen.MultiHeadAttention(2).apply(variables, x, mask=linen.make_causal_mask(x[..., 0]))
    cache = {"cache": jax.tree.map(lambda x: x * np.nan if x.ndim else x, variables["cache"])}
    for i in range(6):
        y, cache = layer.apply(variables | cache, x[:, i : i + 1], mutable="cache")
        assert_close(y[:, 0], whole[:, i])


@pytest.mark.oldest
@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"num_kv_heads": 2}, {"is_causal": True}),
        ({"num_kv_heads": 2, "dropout_rate": 0.3, "deterministic": False}, {"is_causal": True}),
        ({}, {"sow_weights": True}),
    ],
)
def test_nnx_gives_what_its_default_does(options, call, nnx, rng):
    x = rng.standard_normal((3, 20, 16), np.float32)
    mask = np.float32(np.eye(20, dtype=bool) | (rng.random((3, 1, 20, 20)) < 0.5))

    def run(**choice):
        def loss(layer):
            y = layer(x, mask=mask, **call)
            return jnp.sin(y).sum(), (y, nnx.pop(layer, nnx.Intermediate))

        layer = nnx.MultiHeadAttention(4, 16, decode=False, rngs=nnx.Rngs(0), **options, **choice)
        return nnx.grad(loss, has_aux=True)(layer)

    assert_close(run(attention_fn=attention_fn), run(), 2e-5)


@pytest.mark.parametrize("options", [{}, {"precision": "highest"}], ids=["blockwise", "weights"])
def test_bias_empty_rows_and_unused_keys(options, rng):
    query, key, value = inputs(rng, key_heads=4)
    bias, mask = rng.standard_normal((70, 90), np.float32), np.ones((70, 90), np.float32)
    mask[0] = mask[:, 7] = 0
    desired = linen.dot_product_attention(query, key, value, bias, mask).at[:, 0].set(0)
    key[:, 7] = value[:, 7] = np.nan
    assert_close(attention_fn(query, key, value, bias, mask, **options), desired)


@pytest.mark.oldest
@pytest.mark.quick(1)
@pytest.mark.parametrize("options", [{}, DROPOUT | {"deterministic": True}, {"precision": "highest"}])
def test_nnx_decodes_what_the_whole_causal_pass_gives(options, nnx, rng):
    x = rng.standard_normal((2, 6, 16), np.float32)
    layer = nnx.MultiHeadAttention(4, 16, rngs=nnx.Rngs(0), attention_fn=attention_fn, **options)
    whole = layer(x, is_causal=True, decode=False)
    layer.init_cache(x.shape)
    assert_close(jnp.hstack([layer(x[:, i : i + 1], is_causal=True, decode=True) for i in range(6)]), whole)


def doubling_dot_general(*arguments, **options):
    return 2 * jax.lax.dot_general(*arguments, **options)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "options",
    [
        {"einsum_dot_general": doubling_dot_general},
        {"force_fp32_for_softmax": True, "dtype": jnp.bfloat16},
        {"force_fp32_for_softmax": True, "dtype": jnp.bfloat16, "dropout_rng": KEY, **DROPOUT},
    ],
)
def test_options_of_the_function_itself(options, rng):
    arrays = inputs(rng, key_heads=4)
    actual, desired = (
        jax.jit(lambda *a, f=f: f(*a, **options))(*arrays)
        for f in (attention_fn, linen.dot_product_attention)
    )
    assert actual.dtype == desired.dtype
    assert_close(actual, desired, 0.02 if "dtype" in options else 2e-5)


@pytest.mark.quick(1)
@needs_devices
@pytest.mark.parametrize("key_heads", [8, 4, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "highest"},
        {**DROPOUT, "dropout_rng": KEY},
        {**DROPOUT, "dropout_rng": KEY, "broadcast_dropout": False},
    ],
    ids=["precision", "dropout", "dropout per head"],
)
def test_explicitly_sharded_heads(options, key_heads, rng):
    arrays, mask = inputs(rng, 2, 10, 12, 8, key_heads), rng.random((2, 8, 10, 12)) < 0.8

    def step(*arrays):
        y, pull_back = jax.vjp(lambda *a: attention_fn(*a, mask=mask, is_causal=True, **options), *arrays)
        return y, pull_back(y)

    desired = jax.jit(step)(*arrays)
    with jax.set_mesh(mesh("explicit")):
        specs = [jax.P(None, None, "d" if x.shape[2] > 1 else None) for x in arrays]
        assert_close(jax.jit(step)(*jax.device_put(arrays, specs)), desired)


@needs_cpu
@pytest.mark.parametrize("precision", [None, "default", jax.lax.Precision.DEFAULT])
def test_the_layer_runs_the_attention_kernel(precision):
    layer, x = (
        linen.MultiHeadAttention(2, attention_fn=attention_fn, precision=precision),
        jnp.ones((1, 50, 16)),
    )
    text = compiled_text(functools.partial(layer.apply, layer.init(KEY, x)), x)
    assert uses_cpu_kernel(text)
    assert "50,50]" not in text


def test_bad_dropout(rng):
    with pytest.raises(ValueError, match=r"attention_fn: `dropout_rate` .* got 1\.5"):
        attention_fn(*inputs(rng), dropout_rate=1.5)
    with pytest.raises(ValueError, match="attention_fn: `dropout_rng` is needed"):
        attention_fn(*inputs(rng), dropout_rate=0.5)


def test_products_that_contradict_each_other(rng):
    einsums = {"qk_attn_weights_einsum": jnp.einsum, "attn_weights_value_einsum": jnp.einsum}
    for name in einsums:
        with pytest.raises(ValueError, match="must be given together"):
            attention_fn(*inputs(rng), **{name: jnp.einsum})
    with pytest.raises(ValueError, match=r"`precision` .* do not apply to einsums"):
        attention_fn(*inputs(rng), precision="highest", **einsums)


@needs_cpu
@pytest.mark.parametrize("options", [{}, {"precision": "highest"}], ids=["blockwise", "all weights"])
def test_the_implementation_is_passed_on(options, implementation):
    x = jnp.ones((2, 3, 40, 2, 8))
    text = compiled_text(lambda x: attention_fn(x, x, x, implementation=implementation, **options), x)
    assert uses_cpu_kernel(text) == (implementation == "kernel")

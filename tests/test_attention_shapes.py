"""Attention's own arguments under `vmap`, symbolic shapes and a matmul precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from tests.attention import assert_close, expected, inputs, results

pytestmark = [pytest.mark.structural, pytest.mark.usefixtures("exact_products")]
causal = functools.partial(results, is_causal=True)


@pytest.fixture
def arrays(rng):
    return [*inputs(rng, 4, 40, 48, 8, 4), rng.standard_normal((1, 8, 40, 48), np.float32)]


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


def test_a_matmul_precision_set_inside_jit_reaches_every_product():
    def function(*arrays):
        with jax.default_matmul_precision("high"):
            return causal(*arrays)

    x = jax.ShapeDtypeStruct((1, 16_384, 12, 64), jnp.float32)
    text = jax.jit(function).trace(x, x, x).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("stablehlo.dot_general") == text.count("precision = [HIGH, HIGH]") > 0

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from benchmarks.timing import scratch_bytes
from tests.losses import EVERY_OPTION, assert_same, plain_cross_entropy, summed
from tests.operations import needs_cpu

pytestmark = pytest.mark.usefixtures("exact_products")
FEATURES, CLASSES = 19, 150
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@pytest.fixture
def inputs(rng):
    """Blocks of 8 divide neither the 22 tokens nor the features."""
    labels = rng.integers(0, CLASSES, (2, 11), np.int32)
    labels[0, :2] = -100
    arrays = [rng.standard_normal(s, np.float32) for s in [(2, 11, FEATURES), (FEATURES, CLASSES), CLASSES]]
    return *map(jnp.asarray, arrays), jnp.asarray(labels)


def fused(hidden, weights, bias, labels, block_size=8, **options):
    return js.linear_cross_entropy(
        hidden, weights, labels, bias=bias, ignore_index=-100, block_size=block_size, **options
    )


def unfused(hidden, weights, bias, labels, reduction="mean", **options):
    logits = hidden @ weights
    losses = plain_cross_entropy(logits + jnp.broadcast_to(bias, logits.shape), labels, -100, **options)
    if reduction == "none":
        return losses
    return losses.sum() / (jnp.sum(labels != -100, dtype=losses.dtype) if reduction == "mean" else 1)


def everything(function, **options):
    return jax.jit(summed(functools.partial(function, **options), (0, 1, 2)))


@each_reduction
@pytest.mark.parametrize(("block_size", "options"), [(8, {}), (None, EVERY_OPTION)])
def test_equals_the_unfused_loss(reduction, block_size, options, inputs):
    expected = everything(unfused, reduction=reduction, **options)(*inputs)
    options = {"reduction": reduction, "block_size": block_size, **options}
    assert_same(everything(fused, **options)(*inputs), expected)
    assert_same(fused(*inputs, **options), expected[0])


def tied(function):
    return lambda hidden, embedding, *others, **options: function(hidden, embedding.T, *others, **options)


@pytest.mark.quick(1)
@each_reduction
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tied_embedding_gives_the_same_results(reduction, dtype, inputs):
    hidden, weights, bias = (x.astype(dtype) for x in inputs[:3])
    loss, gradients = everything(tied(fused), reduction=reduction)(hidden, weights.T, bias, inputs[3])
    expected = everything(fused, reduction=reduction)(hidden, weights, bias, inputs[3])
    tolerance = 1e-5 if dtype == "float32" else 1e-2
    for actual, wanted in zip(
        (loss, gradients[0], gradients[1].T, gradients[2]), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(*(np.asarray(x, float) for x in (actual, wanted)), tolerance, tolerance)


@needs_cpu
@each_reduction
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.value_and_grad(f, (0, 1))])
def test_a_tied_embedding_is_not_copied(reduction, transform):
    def scratch(function, shape):
        types = [jax.ShapeDtypeStruct(*s) for s in [((2000, 768), "f"), (shape, "f"), ((2000,), "i")]]
        return scratch_bytes(transform(lambda *a: function(*a, reduction=reduction).sum()), *types)

    loss = js.linear_cross_entropy
    assert scratch(tied(loss), (50_257, 768)) <= 1.05 * scratch(loss, (768, 50_257))


@pytest.mark.structural
@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_options_are_differentiable(reduction, inputs):
    def slopes(function):
        return jax.jit(summed(lambda options: function(*inputs, reduction=reduction, **options)))(
            EVERY_OPTION
        )

    assert_same(slopes(fused), slopes(unfused), rtol=1e-4)


@pytest.mark.structural
@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives(reduction, inputs):
    *arrays, labels = inputs

    def curvature(function):
        gradient = summed(lambda *a: function(*a, labels, reduction=reduction) ** 2 / 100, (0, 1, 2))
        return jax.jit(lambda *a: jax.jvp(gradient, a, tuple(jnp.cos(x) / 10 for x in a)))(*arrays)

    assert_same(curvature(fused), curvature(unfused), atol=1e-4)


def test_forward_mode(inputs):
    *arrays, labels = inputs
    tangents = [jnp.cos(x) for x in arrays]
    expected = jax.jvp(lambda *a: unfused(*a, labels), arrays, tangents)
    tangents[0] = tangents[0].at[0, 0].set(jnp.nan)  # An ignored token.
    assert_same(jax.jvp(lambda *a: fused(*a, labels), arrays, tangents), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_tokens_may_hold_anything(reduction, inputs):
    hidden, weights, bias, labels = inputs
    function = everything(fused, reduction=reduction)
    assert_same(function(hidden.at[0, :2].set(jnp.nan), weights, bias, labels), function(*inputs), atol=0)
    nothing = function(hidden * jnp.nan, weights, bias, jnp.full_like(labels, -100))
    assert not any(x.any() for x in jax.tree.leaves(nothing))


def test_wrong_and_impossible_labels_stay_in_their_own_rows(inputs):
    hidden, weights, bias, labels = inputs
    labels = jnp.where(labels == 0, 1, labels).at[1, :3].set(jnp.array([CLASSES, -1, 0]))
    losses, (d_hidden, *_) = everything(fused, reduction="none")(
        hidden, weights, bias.at[0].set(-jnp.inf), labels
    )
    np.testing.assert_array_equal(losses[1, :3], [np.nan, np.nan, np.inf])
    np.testing.assert_array_equal(d_hidden[1, :3, 0], [np.nan, np.nan, 0])
    assert jnp.isfinite(losses).sum() == labels.size - 3
    assert jnp.isnan(d_hidden).sum() == 2 * FEATURES


@pytest.mark.quick(1)
@pytest.mark.parametrize(("half", "loss_scale"), [(jnp.bfloat16, 1), (jnp.float16, 2**12)])
def test_half_precision_accumulates_in_float32(half, loss_scale, rng):
    """Hundreds of blocks, and a mean whose terms are far below float16's range."""
    arrays = [jnp.asarray(1 + rng.random(s), half) / 8 for s in [(8192, 4), (4, 2000), 2000]]
    labels = jnp.zeros(8192, jnp.int32)

    def gradients(function, *arrays):
        return jax.jit(jax.value_and_grad(lambda *a: loss_scale * function(*a, labels), (0, 1, 2)))(*arrays)

    loss, actual = gradients(functools.partial(fused, block_size=16), *arrays)
    expected_loss, expected = gradients(unfused, *(x.astype(jnp.float32) for x in arrays))
    assert [x.dtype for x in (loss, *actual)] == [jnp.float32, half, half, half]
    assert_same(loss, expected_loss)
    assert_same(actual[1:], expected[1:], rtol=2 * float(jnp.finfo(half).eps), atol=0)


def test_bfloat16_under_vmap_and_without_a_reduction(inputs):
    *arrays, labels = inputs
    half = [(x / 4).astype(jnp.bfloat16) for x in arrays]
    each = jax.vmap(functools.partial(fused, reduction="none"), (0, None, None, 0))
    expected = everything(unfused, reduction="none")(*(x.astype(jnp.float32) for x in half), labels)
    assert_same(everything(each)(*half, labels), expected, rtol=0.02, atol=0.02)


@pytest.mark.slow
def test_mixed_and_wide_types(inputs):
    hidden, weights, bias, labels = inputs
    half = hidden.astype(jnp.bfloat16)
    loss, gradients = everything(fused)(half, weights, bias, labels)
    assert [g.dtype for g in gradients] == [jnp.bfloat16, jnp.float32, jnp.float32]
    assert_same(loss, unfused(half.astype(jnp.float32), weights, bias, labels))
    with jax.enable_x64():
        assert everything(fused)(*inputs)[0].dtype == jnp.float32
        wide = [x.astype(jnp.float64) for x in inputs[:3]]
        assert_same(everything(fused)(*wide, labels), everything(unfused)(*wide, labels), rtol=0, atol=1e-13)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_one_token_or_none(shape, inputs):
    arguments = jnp.ones((*shape, FEATURES)), *inputs[1:3], jnp.zeros(shape, jnp.int32)
    expected = everything(unfused, reduction="sum")(*arguments)
    assert_same(everything(fused)(*arguments), expected)


@pytest.mark.structural
@pytest.mark.quick(1)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("mapped", [0, 1, 3])
def test_vmap(reduction, mapped, inputs):
    arguments = [jnp.stack([x, x[::-1]], -1) if i == mapped else x for i, x in enumerate(inputs)]
    in_axes = [-1 if i == mapped else None for i in range(4)]
    actual, expected = (
        everything(jax.vmap(functools.partial(f, reduction=reduction), in_axes))(*arguments)
        for f in (fused, unfused)
    )
    assert_same(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_classes_split_over_a_vmapped_axis(reduction, inputs):
    def split(hidden, weights, bias, labels):
        part = functools.partial(fused, reduction=reduction, axis_name="part")
        return jax.vmap(part, (None, 1, 0, None), axis_name="part")(
            hidden, weights.reshape(FEATURES, 3, -1), bias.reshape(3, -1), labels
        )[1]

    assert_same(everything(split)(*inputs), everything(unfused, reduction=reduction)(*inputs))


def test_frozen_weights_get_no_gradient():
    specs = [jax.ShapeDtypeStruct(s, t) for s, t in [((64, 8), "f"), ((8, 999), "f"), ((64,), "i")]]
    texts = [jax.jit(jax.grad(js.linear_cross_entropy, n)).lower(*specs).as_text() for n in (0, (0, 1))]
    assert [text.count("dot_general") for text in texts] == [2, 3]


@pytest.mark.slow
@needs_cpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_scratch_memory_is_small_and_does_not_grow(reduction):
    def scratch(tokens):
        shapes = [((tokens, 768), "f"), ((768, 50_257), "f"), ((50_257,), "f"), ((tokens,), "i")]
        step = jax.value_and_grad(lambda *a: fused(*a, block_size=None, reduction=reduction).sum(), (0, 1, 2))
        return scratch_bytes(step, *(jax.ShapeDtypeStruct(*s) for s in shapes))

    logits_and_their_gradient = 2 * 8192 * 50_257 * 4
    assert scratch(8192) <= logits_and_their_gradient / 16
    assert scratch(65_536) <= 1.03 * scratch(8192)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weights": np.ones((5, 3))}, ValueError, r"`weights` has shape \(5, 3\).*\(2, 3\)"),
        ({"hidden": 1.0}, ValueError, r"`weights`.*`hidden` of shape \(\)"),
        ({"bias": np.ones(4)}, ValueError, r"`bias` has shape \(4,\)"),
        ({"labels": [0, 1, 2]}, ValueError, r"`labels` has shape \(3,\)"),
        ({"labels": [0.0, 1.0]}, TypeError, "`labels`.*float32"),
        ({"reduction": "average"}, ValueError, "`reduction`.*'average'"),
        ({"block_size": 0}, ValueError, "`block_size`.*0"),
        ({"z_loss": [0.1, 0.2]}, ValueError, r"`z_loss`.*\(2,\)"),
        ({"axis_name": "model"}, ValueError, "`axis_name` 'model'"),
    ],
)
def test_errors(changes, error, message):
    arguments = {"hidden": np.ones((2, 3)), "weights": np.ones((3, 5)), "labels": [0, 1]}
    with pytest.raises(error, match=f"linear_cross_entropy: {message}"):
        js.linear_cross_entropy(**arguments | changes)

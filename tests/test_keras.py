import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests import reference

keras = pytest.importorskip("keras")

from jaxsoftmax.keras import Softmax  # noqa: E402

DATA = Path(__file__).parent / "data"


@pytest.fixture(autouse=True)
def _promotion_as_keras_needs_it():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("axis", [-1, 1, [1], [1, 2], (0, -1), None])
@pytest.mark.parametrize("mask_dtype", [None, bool, np.int32, np.float32])
def test_it_agrees_with_keras(axis, mask_dtype, rng):
    x = 3 * rng.standard_normal((3, 20, 30), np.float32)
    keep = rng.random((20, 30)) < 0.7
    keep[0] = False
    mask = None if mask_dtype is None else keep.astype(mask_dtype)
    actual = Softmax(axis)(x, mask=mask)
    np.testing.assert_allclose(actual, keras.layers.Softmax(axis)(x, mask=mask), rtol=1e-5)
    axes = tuple(axis) if isinstance(axis, list) else axis
    reference.assert_accurate("softmax", actual, x, axes, None if mask is None else keep)


def test_kept_logits_below_the_mask_constant_of_keras():
    np.testing.assert_array_equal(
        Softmax()(np.float32([-2e9, -2e9, 0]), mask=np.array([1, 1, 0])), [0.5, 0.5, 0]
    )


def test_large_logits_over_several_axes():
    np.testing.assert_array_equal(Softmax([0, 1])(np.full((2, 2), 1e8, np.float32)), np.full((2, 2), 0.25))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float16"])
def test_half_precision(policy, rng):
    layer = Softmax(dtype=policy)
    x, keep = (5 * rng.standard_normal((4, 300))).astype(layer.compute_dtype), rng.random((4, 300)) < 0.5
    actual = layer(x.astype(np.float32), mask=keep.astype(np.float32))
    assert actual.dtype == layer.compute_dtype
    reference.assert_accurate("softmax", actual, x, -1, keep)


def test_an_embedding_mask_reaches_it_and_passes_on():
    tokens = keras.Input((None,), dtype="int32")
    embedded = keras.layers.Embedding(5, 3, mask_zero=True)(tokens)
    scores = keras.layers.Lambda(lambda x: x[..., 0], lambda shape: shape[:-1], mask=lambda _, mask: mask)(
        embedded
    )
    weights = Softmax()(scores)
    assert weights._keras_mask is not None
    actual = keras.Model(tokens, weights)(np.array([[2, 2, 0, 0]]))
    np.testing.assert_array_equal(actual, [[0.5, 0.5, 0, 0]])


def classifier(layer, policy="float32"):
    keras.utils.set_random_seed(0)
    x, mask = keras.Input((4,)), keras.Input((3,), dtype="bool")
    dense = functools.partial(keras.layers.Dense, 3, dtype=policy)
    gated = keras.ops.multiply(layer(dtype=policy)(dense()(x), mask=mask), 3)
    return keras.Model([x, mask], layer(dtype=policy)(dense()(gated)))


@pytest.mark.quick(1)
@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-4), ("mixed_bfloat16", 5e-2)])
def test_it_trains_as_the_layer_of_keras_does(policy, tolerance, rng):
    x = rng.standard_normal((256, 4), np.float32)
    labels, keep = x[:, :3].argmax(1), rng.random((256, 3)) < 0.7
    keep[range(256), labels] = True
    losses = []
    for layer in (Softmax, keras.layers.Softmax):
        model = classifier(layer, policy)
        model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
        losses.append(model.fit([x, keep], labels, 64, epochs=4, shuffle=False, verbose=0).history["loss"])
    np.testing.assert_allclose(*losses, rtol=tolerance)
    assert losses[0][-1] < 0.8 * losses[0][0]


def assert_is_the_saved_model(model):
    layer = model.get_layer("probabilities")
    assert (type(layer), layer.axis, layer.dtype_policy.name) == (Softmax, [1, 2], "mixed_float16")
    actual = model([np.float32([[[1, 1], [1, 9]]]), np.array([[[True, False], [True, False]]])])
    np.testing.assert_array_equal(actual, [[[0.5, 0], [0.5, 0]]])


def test_saving_and_loading(tmp_path):
    x, mask = keras.Input((2, 2)), keras.Input((2, 2), dtype="bool")
    model = keras.Model([x, mask], Softmax((1, 2), name="probabilities", dtype="mixed_float16")(x, mask=mask))
    model.save(tmp_path / "model.keras")
    assert_is_the_saved_model(keras.models.load_model(tmp_path / "model.keras"))


def test_a_model_saved_by_the_first_release_opens():
    """The file is the model above as 0.1.0 saved it. Users have such files, so never write it again."""
    assert_is_the_saved_model(keras.models.load_model(DATA / "softmax-0.1.0.keras"))


def test_errors_name_the_layer():
    with pytest.raises(TypeError, match=r"keras.Softmax: `axis` .* got 'last'"):
        Softmax("last")
    with pytest.raises(ValueError, match=r"keras.Softmax: `axis` 2 is out of range"):
        Softmax(2)(keras.Input((3,)))
    with pytest.raises(ValueError, match=r"keras.Softmax: `mask` has shape \(2, 3\)"):
        Softmax()(np.ones((1, 3)), mask=np.ones((2, 3), bool))


@pytest.mark.slow
def test_another_back_end_is_told_what_to_do():
    program = (
        "import jaxsoftmax, sys; assert not {'keras', 'flax'} & {*sys.modules}\n"
        "import jaxsoftmax.keras; jaxsoftmax.keras.Softmax()"
    )
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"KERAS_BACKEND": "numpy"},
        capture_output=True,
        text=True,
    )
    assert "but this is 'numpy'. Set the environment variable KERAS_BACKEND=jax" in result.stderr

"""The draws: their frequencies, their shapes, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from softmax_conformance._case import Case
from softmax_conformance._frequencies import compare_frequencies

import jaxsoftmax as js
from jaxsoftmax._sampling import noise
from tests import reference
from tests.operations import needs_cpu
from tests.sampling import each_back_end, spoiled_rows, varied_options, varied_rows

KEY = jax.random.key(0)


def assert_frequencies(drawn, x, where=True, temperature=1.0):
    """Holds draws shaped (draws, rows) to the conformance suite's statistical test."""
    exact = reference.log_softmax(x, -1, where, np.clip(np.reshape(temperature, (-1, 1)), 1e-30, 1e30))
    finding = compare_frequencies(np.asarray(drawn), Case("sample", exact.astype(float), draws=len(drawn)))
    assert not finding.failed, finding.message


@pytest.mark.quick(1)
@pytest.mark.parametrize("length", [3, 150, 4200])
def test_draws_follow_each_rows_own_options(length, dtype, rng):
    x = np.tile(varied_rows(rng, length), (2, 1)).astype(dtype)
    where, options = rng.random(x.shape) < 0.95, varied_options(rng, *x.shape, dtype)
    drawn = js.sample(KEY, x, shape=(10_000, len(x)), where=where, **options)
    assert_frequencies(drawn, x, js.truncation_mask(x, where=where, **options), options["temperature"])


@pytest.mark.parametrize("length", [2, 64, 65, 4097, 262_145])
@each_back_end
def test_draws_at_every_depth_of_the_tree(length, on_back_end, rng):
    x = varied_rows(rng, length)[[0, 3, 7]].astype(np.float32)
    x[0, -1] = np.log(length)  # The last block may hold this class alone.
    assert_frequencies(on_back_end(lambda x: js.sample(KEY, x, shape=(20_000, 3)))(x), x)


def test_the_single_race_of_an_accelerator(monkeypatch, rng):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
    x = varied_rows(rng, 131)[:3].astype(np.float32)
    drawn = js.sample(KEY, x, shape=(5000, 3), top_k=100)
    assert_frequencies(drawn, x, js.truncation_mask(x, top_k=100))


def test_neighbouring_draws_rows_and_keys_are_independent():
    keys = jax.vmap(jax.random.key)(np.arange(20_000))
    drawn = np.asarray(jax.vmap(lambda key: js.sample(key, np.zeros((2, 128)), shape=(2, 2)))(keys))
    first = drawn[:-1, 0, 0]
    for other in (drawn[:-1, 0, 1], drawn[:-1, 1, 0], drawn[1:, 0, 0]):
        assert_frequencies((first * 128 + other)[:, None], np.zeros((1, 128**2)))
        assert_frequencies(((first - other) % 128)[:, None], np.zeros((1, 128)))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg", "raw"])
def test_every_kind_of_key(impl):
    key = jax.random.PRNGKey(1) if impl == "raw" else jax.random.key(1, impl=impl)
    x = np.array([[0, 1, 2]], np.float32)
    assert_frequencies(js.sample(key, x, shape=(10_000, 1)), x)


def test_the_generator_is_threefry(rng):
    seed, counter = rng.integers(0, 2**32, 2, np.uint32), rng.integers(0, 2**32, (2, 100), np.uint32)
    words = noise.threefry(*(tuple(jnp.asarray(a.view(np.int32))) for a in (seed, counter)))
    np.testing.assert_array_equal(np.stack(words).view(np.uint32), threefry_2x32(tuple(seed), counter))


def test_noise_is_finer_than_jaxs_high_mode_and_never_infinite(dtype, monkeypatch):
    dtype = np.promote_types(np.float32, dtype)
    words = jnp.array([0, -1], jnp.int32)
    monkeypatch.setattr(noise, "threefry", lambda *_: (words, words))
    least, most = noise.exponential((words, words), (words, words), dtype)
    assert 0 < least < np.finfo(dtype).epsneg ** 2 / 2
    assert 16 < most < np.inf


@pytest.mark.quick(1)
@pytest.mark.parametrize("length", [5, 5000])
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 3, "min_p": 0.1}])
def test_no_temperature_takes_the_first_maximum(length, options, rng):
    x = varied_rows(rng, length).astype(np.float32)
    x[:, 2] = np.maximum(x[:, 2], -1e4)
    np.testing.assert_array_equal(js.sample(KEY, x, temperature=0, **options), x.argmax(-1))


@pytest.mark.quick(1)
@each_back_end
def test_a_row_without_a_distribution_gives_minus_one(on_back_end):
    arguments = spoiled_rows()
    drawn = on_back_end(js.sample)(KEY, **arguments)
    assert drawn.tolist() == [199] + [-1] * (len(drawn) - 2) + [199]
    unfiltered = on_back_end(js.sample)(KEY, arguments["logits"], where=arguments["where"])
    assert np.flatnonzero(unfiltered < 0).tolist() == [1, 2, len(drawn) - 3, len(drawn) - 2]


def test_a_spoiled_row_leaves_its_neighbours_draws_alone(rng):
    x = rng.standard_normal((50, 300), np.float32)
    expected = np.array(js.sample(KEY, x, top_p=0.9))
    x[7, 290], expected[7] = np.nan, -1
    np.testing.assert_array_equal(js.sample(KEY, x, top_p=0.9), expected)


@pytest.mark.parametrize(
    ("logits", "axis", "shape"),
    [
        ((70,), -1, None),
        ((70, 3), 0, (5, 3)),
        ((2, 70, 1), 1, (4, 2, 6)),
        ((0, 70), 1, None),
        ((70,), 0, (0, 2)),
    ],
)
def test_shapes_are_those_of_categorical(logits, axis, shape, rng):
    x = 1e6 * rng.standard_normal(logits, np.float32)
    drawn = js.sample(KEY, x, axis, shape)
    expected = np.broadcast_to(x.argmax(axis), drawn.shape if shape is None else shape)
    np.testing.assert_array_equal(drawn, expected.astype(np.int32), strict=True)


def test_joint_axes_give_a_flat_index(rng):
    x = 1e6 * rng.standard_normal((9, 3, 11), np.float32)
    assert js.sample(KEY, x, None) == x.argmax()
    np.testing.assert_array_equal(js.sample(KEY, x, (2, 0)), x.swapaxes(0, 1).reshape(3, -1).argmax(-1))
    assert js.sample(KEY, 3) == 0


@pytest.mark.slow
def test_memory_does_not_grow_as_draws_times_classes():
    draws, classes = 4096, 131_072
    lowered = jax.jit(lambda x: js.sample(KEY, x, shape=(draws,), top_p=0.9)).lower(
        np.zeros(classes, np.float32)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < draws * classes / 20


@needs_cpu
def test_no_filter_sorts_and_the_kernels_run():
    text = jax.jit(js.sample).lower(KEY, np.zeros((2, 5000), np.float32), top_k=5, top_p=0.5).as_text()
    assert all(f"jaxsoftmax_{kernel}" in text for kernel in ("search", "block_masses", "race", "class_race"))
    assert "stablehlo.sort" not in text


@pytest.mark.parametrize(
    "case", reference.cases("categorical", "categorical_frequencies", "categorical_fraction_below")
)
def test_cases(case):
    x = reference.decode(case["inputs"]["x"]).astype(jnp.dtype(case["dtype"]))
    drawn = np.asarray(js.sample(KEY, x, shape=(case["kwargs"].get("draws", 1),)))
    if case["op"] == "categorical":
        assert drawn.item() == case["expected"]
    else:
        below = case["kwargs"].get("index")
        seen = np.bincount(drawn) / len(drawn) if below is None else np.mean(drawn < below)
        np.testing.assert_allclose(seen, case["expected"], atol=0.02)  # Four standard deviations.


@pytest.mark.parametrize("name", ["sample", "truncation_mask"])
@pytest.mark.parametrize(
    ("argument", "value", "error", "shown"),
    [
        ("top_k", -1, ValueError, "-1"),
        ("top_k", 2.5, TypeError, "2.5"),
        ("top_k", True, TypeError, "True"),
        ("top_k", np.ones(2, np.float32), TypeError, "float32"),
        ("top_k", [1, 2, 3], ValueError, r"\(3,\)"),
        ("top_p", 1.5, ValueError, "1.5"),
        ("top_p", np.nan, ValueError, "nan"),
        ("top_p", "all", TypeError, "all"),
        ("min_p", -0.5, ValueError, "-0.5"),
        ("temperature", -1, ValueError, "-1"),
        ("where", np.ones(3, np.int32), TypeError, "int32"),
        ("axis", 2, ValueError, "2"),
    ],
)
def test_bad_options(name, argument, value, error, shown):
    with pytest.raises(error, match=f"{name}: `{argument}`.*{shown}"):
        getattr(js, name)(*[KEY][: name == "sample"], np.zeros((2, 3)), **{argument: value})


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("key", 0, TypeError),
        ("key", None, TypeError),
        ("key", jax.random.split(KEY), TypeError),
        ("logits", np.zeros((2, 0)), ValueError),
        ("shape", (3,), ValueError),
        ("shape", (), ValueError),
        ("shape", (-1, 2), ValueError),
        ("shape", (1.5, 2), TypeError),
    ],
)
def test_bad_arguments_of_sample(argument, value, error):
    with pytest.raises(error, match=f"sample: `{argument}`"):
        js.sample(**{"key": KEY, "logits": np.zeros((2, 3)), argument: value})

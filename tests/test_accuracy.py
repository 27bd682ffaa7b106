"""The accuracy table and the edge-case table, at shapes that reach every kind of kernel."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxsoftmax as js
from tests import reference
from tests.operations import NAMES, each_name, ours
from tests.reference import assert_accurate

ROWS = 14
# (row length, whether rows are the inner axis): shorter than a vector, a few vectors, a loop, segments.
LAYOUTS = [*((length, False) for length in (3, 8, 21, 1000, 70_001)), (5, True), (37, True), (9_001, True)]


def hard_rows(length, dtype, rng):
    """Rows that each defeat some shortcut, a mask for them, and after them the edge cases."""
    ramp, noise = np.linspace(0, 1, length), rng.standard_normal((ROWS, length))
    x = noise.copy()
    x[0] *= 20
    x[1] = -0.1 * (ramp > 0)  # A long sum of equal terms.
    x[2] = x[2] * 3 + 3e4
    x[3], x[3, -1] = x[3] - 25, 0  # One dominant entry, with a tiny logarithm.
    x[4] = 60 * ramp - 0.3
    x[5] = np.round(x[5])  # Tied maxima.
    x[6, : length // 2] = -np.inf
    x[7] = x[7] * 4 - 100
    x[8] = -np.inf
    x[9, length // 2] = np.nan
    x[10, -1] = np.inf
    x[11, 0], x[11, -1] = np.nan, np.inf
    x[12], x[12, 0] = -np.inf, np.nan
    keep = rng.random(x.shape) < 0.7
    keep[1], keep[13] = True, False
    return x.astype(dtype), keep


@pytest.mark.quick(8)
@each_name
@pytest.mark.parametrize(("length", "inner"), LAYOUTS)
def test_hard_rows(name, length, inner, dtype, implementation, rng):
    x, keep = hard_rows(length, dtype, rng)
    poisoned = np.where(keep, x, np.array(np.nan, dtype))
    x, keep, poisoned = (a.T if inner else a for a in (x, keep, poisoned))
    axis, function = (0 if inner else 1), ours(name, implementation)
    result = function(x, axis)
    assert result.dtype == dtype
    assert_accurate(name, result, x, axis)
    assert_accurate(name, function(poisoned, axis, where=keep), x, axis, keep)


@each_name
@pytest.mark.parametrize(
    ("shape", "axis"), [((2**21 + 5,), 0), ((400_003, 3), 0), ((300_001, 2), 1), ((700, 3100), 0)]
)
def test_long_sums_and_many_tiles(name, shape, axis, implementation, rng):
    constant = np.full(shape, -0.1, np.float32)
    constant[(slice(None),) * axis + (0,)] = 0
    for x in (constant, 8 * rng.standard_normal(shape, np.float32)):
        assert_accurate(name, ours(name, implementation)(x, axis), x, axis)


@pytest.mark.parametrize(("length", "width"), [(3, 2), (21, 3), (5, 20), (13, 35), (301, 8), (9_001, 14)])
def test_a_middle_axis_before_a_narrow_one(length, width, dtype, implementation, rng):
    def in_blocks(rows):
        return np.resize(rows, (37, width, length)).swapaxes(1, 2)

    x, keep = map(in_blocks, hard_rows(length, dtype, rng))
    assert_accurate("softmax", js.softmax(x, 1, keep, implementation=implementation), x, 1, keep)
    assert_accurate(
        "logsumexp", js.logsumexp(x, 1, where=keep[:1], implementation=implementation), x, 1, keep[:1]
    )


@pytest.mark.quick(1)
@pytest.mark.parametrize(("length", "width"), [(257, 2), (1024, 3), (333, 16), (150, 63), (70_001, 5)])
def test_a_long_axis_before_a_narrow_one(length, width, implementation, rng):
    x = 4 * rng.standard_normal((3, length, width), np.float32)
    x[0, -1] += 20
    temperature = 2.0 ** rng.integers(-2, 3, (3, width)).astype(np.float32)
    cooled = js.log_softmax(x, 1, temperature=temperature, implementation=implementation)
    assert_accurate("log_softmax", cooled, x / temperature[:, None], 1)
    for keep in (rng.random(shape) < 0.7 for shape in [(3, 1, width), (3, length, 1)]):
        assert_accurate(
            "logsumexp", js.logsumexp(x, 1, where=keep, implementation=implementation), x, 1, keep
        )
    labels = rng.integers(0, length, (3, width), np.int32)
    expected = -np.take_along_axis(reference.log_softmax(x, 1), labels[:, None], 1)[:, 0]
    assert reference.ulps(js.cross_entropy(x, labels, 1, implementation=implementation), expected) <= 8


@each_name
@pytest.mark.parametrize("parts", [(3, 7), (700, 2), (41, 500)])
def test_joint_axes_that_are_apart(name, parts, dtype, implementation, rng):
    x, keep = (a.reshape(ROWS, *parts).swapaxes(0, 1) for a in hard_rows(np.prod(parts), dtype, rng))
    assert_accurate(name, ours(name, implementation)(x, (0, 2), where=keep), x, (0, 2), keep)


@st.composite
def shapes_axes_and_masks(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 16, 17, 33, 130]), min_size=1, max_size=4))
    while np.prod(shape) > 200_000:
        shape.pop()
    axes = draw(st.lists(st.integers(0, len(shape) - 1), unique=True, min_size=1, max_size=2))
    mask_shape = [size if draw(st.booleans()) else 1 for size in shape][draw(st.integers(0, len(shape))) :]
    return tuple(shape), tuple(axes), draw(st.sampled_from([None, tuple(mask_shape), tuple(mask_shape)]))


@pytest.mark.slow
@settings(
    max_examples=100,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(NAMES), shapes_axes_and_masks())
def test_any_axes_and_broadcast_masks(implementation, name, drawn):
    shape, axes, mask_shape = drawn
    rng = np.random.default_rng(0)
    x = 5 * rng.standard_normal(shape, np.float32)
    keep = None if mask_shape is None else np.asarray(rng.random(mask_shape) < 0.8)
    assert_accurate(name, ours(name, implementation)(x, list(axes), where=keep), x, axes, keep)


@pytest.mark.slow
def test_every_short_length(implementation, rng):
    for length in [*range(1, 18), 31, 32, 33, 127, 128, 129, 191, 192, 193]:
        x = 5 * rng.standard_normal((35, length), np.float32)
        assert_accurate("softmax", js.softmax(x, implementation=implementation), x)


@each_name
def test_the_extremes_of_each_dtype(name, dtype, implementation):
    top = float(jnp.finfo(dtype).max)
    x = np.array([[top, top], [-top, -top], [top, -top], [top, 0], [-top, 0], [1e-30, 0]]).astype(dtype)
    assert_accurate(name, ours(name, implementation)(x), x)


@each_name
@pytest.mark.parametrize(("shape", "axis"), [((4, 0), 1), ((0, 4), 1), ((), None), ((3, 2), ())])
def test_degenerate_shapes(name, shape, axis, implementation):
    x = np.full(shape, 2, np.float32)
    result = ours(name, implementation)(x, axis)
    np.testing.assert_array_equal(result, getattr(reference, name)(x, axis).astype(np.float32), strict=True)


@each_name
def test_a_mask_may_be_larger_than_the_logits(name, implementation, rng):
    x, keep = rng.standard_normal(50, np.float32), rng.random((6, 50)) < 0.5
    assert_accurate(name, ours(name, implementation)(x, where=keep), np.broadcast_to(x, keep.shape), -1, keep)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("length", "axis"), [(5, 1), (300, 1), (300, 0)])
def test_a_temperature_for_each_row(name, length, axis, implementation, rng):
    x = np.round(2 * rng.standard_normal((7, length), np.float32))
    x[:, 1] = -np.inf
    temperature = np.array([1, 0.7, 30, 0, np.inf, -1, np.nan], np.float32)
    result = ours(name, implementation)(x if axis else x.T, axis, temperature=temperature)
    result = result if axis else result.T
    expected = getattr(reference, name)
    assert_accurate(name, result[0], x[0])
    np.testing.assert_allclose(
        result[1:3], expected(x[1:3], temperature=temperature[1:3, None]).astype(float), rtol=3e-6
    )
    assert_accurate(name, result[3], 0 * x[3, :1] + np.zeros(length), where=x[3] == x[3].max())
    assert_accurate(name, result[4], np.zeros(length), where=np.isfinite(x[4]))
    assert np.isnan(result[5:]).all()


@pytest.mark.parametrize(
    "mask", [[1, 0, 7], [1.0, 0.5, 0.6], [True, False, True], np.array([1, 0, 255], np.uint8)]
)
def test_masked_softmax_takes_numeric_masks(mask):
    assert js.masked_softmax([3.0, np.nan, 3.0], mask).tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize("bad", [[0.0, -1e9], [0.0, -np.inf], [1.0, np.nan], [1, -1]])
def test_an_additive_mask_gives_a_nan_row(bad):
    result = js.masked_softmax(np.zeros((2, 2)), np.array([bad, [1, 1]]), temperature=2)
    np.testing.assert_array_equal(result, [[np.nan, np.nan], [0.5, 0.5]])

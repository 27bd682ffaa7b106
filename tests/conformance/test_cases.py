"""Cases survive JSON and rearrangement, and the strategies draw what they promise."""

import json

import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st
from softmax_conformance import strategies
from softmax_conformance._case import Case
from softmax_conformance._formats import DTYPES
from softmax_conformance._json_codec import decode_case, encode_case
from softmax_conformance._oracle import Oracle

pytestmark = pytest.mark.quick(100)
quick = settings(max_examples=40, derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize("dtype", DTYPES)
@quick
@given(data=st.data())
def test_drawn_rows_are_ordinary_and_survive_json_bit_for_bit(dtype, data):
    recipes = strategies.recipes(dtype, shapes=st.tuples(st.integers(1, 3), strategies.row_lengths(200)))
    x = data.draw(strategies.logits(dtype) | recipes.map(strategies.Recipe.build))
    case = Case("masked_softmax", x, mask=data.draw(strategies.masks(x)))
    assert x.dtype == dtype
    assert case.is_ordinary()
    copy = decode_case(json.loads(json.dumps(encode_case(case), allow_nan=False)))
    assert (copy.x.tobytes(), copy.mask.tobytes()) == (x.tobytes(), case.mask.tobytes())


def test_strategies_reach_the_hard_inputs():
    search = settings(quick, max_examples=2000, phases=["generate"])
    assert find(strategies.logits(), lambda x: x.max() < -1e30, settings=search).max() < -1e30
    assert np.isinf(find(strategies.logits(), lambda x: np.isinf(x[0, 0]), settings=search)[0, 0])
    recipe = find(strategies.recipes(), lambda recipe: recipe.shape[1] == 50257, settings=search)
    assert recipe.build().shape[1] == 50257


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_labels_follow_their_entries(axis):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, 4, 4)).astype(np.float32)
    case = Case("cross_entropy", x, axis, labels=rng.integers(4, size=(4, 4)))
    losses = Oracle(case).answer()
    np.testing.assert_allclose(Oracle(case.take(axis, np.array([2, 0, 3, 1]))).answer(), losses)
    restored = case.flattened().unflattened(x.shape, axis)
    np.testing.assert_array_equal(restored.x, x)
    np.testing.assert_array_equal(restored.labels, case.labels)

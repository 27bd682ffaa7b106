"""Whole programs give what they give with `jax.nn`."""

import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings

from tests.programs import programs


def assert_same_as_stock(program):
    actual, expected = program.run(ours=True), program.run(ours=False)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, atol=1e-4 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize(("order", "examples"), [(0, 100), (1, 30), (2, 40)])
def test_random_programs(order, examples):
    options = settings(max_examples=examples, deadline=None, database=None, phases=[Phase.generate])
    seed(0)(options(given(programs(order))(assert_same_as_stock)))()

"""Whole programs give what they give with `jax.nn`."""

import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings

from tests.programs import Program, programs

pytestmark = pytest.mark.oldest


def assert_same_as_stock(program):
    actual, expected = program.run(ours=True), program.run(ours=False)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, atol=1e-4 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize(
    ("order", "examples"),
    [(0, 12), (2, 4), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(0, 24), (1, 6), (2, 8)])],
)
def test_random_programs(order, examples):
    """Each program is compiled twice, so shrinking would take many minutes. A failing one is short anyway."""
    options = settings(max_examples=examples, deadline=None, database=None, phases=[Phase.generate])
    seed(examples)(options(given(programs(order))(assert_same_as_stock)))()


@pytest.mark.parametrize(
    "program",
    [
        Program("cross_entropy", ("x / 0.7",), "top_k 1", "-inf"),
        Program("softmax", wrappers=("map",), derivatives=("reverse", "forward")),
    ],
    ids=["a threshold from the same logits", "a second derivative through a loop"],
)
def test_a_program(program):
    assert_same_as_stock(program)

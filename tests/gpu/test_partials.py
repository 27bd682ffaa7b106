"""A thread's running sum, over more packets than the interpreter has time for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsoftmax._core.expressions import Node
from jaxsoftmax._gpu import partials
from tests.reference import ulps, wide


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("term", [0.9, np.inf])
def test_a_long_sum_of_equal_terms(term, dtype):
    with jax.enable_x64():
        term, empty = jnp.asarray(term, dtype), partials.empty(Node("row_sum", np.dtype(dtype)), precise=True)
        half = jax.lax.fori_loop(0, 5000, lambda _, so_far: so_far.add([term] * 4), empty)
        assert ulps(half.merge(half).value.astype(dtype), 40_000 * wide(term)) <= 1

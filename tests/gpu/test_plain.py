"""The form that plain JAX takes on a GPU, run on the default device."""

import jax
import numpy as np
import pytest

from jaxsoftmax._rows.op import RowOp
from tests import test_accuracy, test_derivatives
from tests.operations import each_name, ours
from tests.reference import assert_accurate

needs_nan_from_minimum = pytest.mark.skipif(
    jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu",
    reason="on a CPU, which never gets this form, this JAX's `minimum` of a large array drops NaN",
)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    reference, calls = RowOp.reference, []

    def run_as_on_a_gpu(op, platform, *operands):
        calls.append(op)
        return reference(op, "cuda", *operands)

    monkeypatch.setattr(RowOp, "reference", run_as_on_a_gpu)
    jax.clear_caches()
    yield
    jax.clear_caches()
    assert calls


@each_name
@pytest.mark.parametrize(
    ("length", "inner", "dtype"),
    [
        (21, False, "float32"),
        (21, False, "bfloat16"),
        pytest.param(16_384, False, "float32", marks=needs_nan_from_minimum),
        (20_000, False, "float32"),
        (37, True, "float32"),
    ],
)
def test_hard_rows(name, length, inner, dtype, rng):
    """With its mask, a row of 16,384 is too long for one fusion."""
    test_accuracy.test_hard_rows(name, length, inner, jax.numpy.dtype(dtype), "xla", rng)


@each_name
@pytest.mark.parametrize("inner", [False, True])
def test_both_derivatives(name, inner, rng):
    check = test_derivatives.test_accurate_relative_to_the_largest_in_the_row
    check(name, 19, inner, np.dtype("float32"), "xla", rng)


@pytest.mark.parametrize(("length", "counts_narrowly"), [(2**15 - 1, True), (2**15, False)])
def test_the_count_of_maxima_does_not_overflow(length, counts_narrowly):
    x, function = np.zeros((length, 2), np.float32), jax.jit(lambda x: ours("log_softmax", "xla")(x, 0))
    assert ("xi16>" in function.lower(x).as_text()) == counts_narrowly
    assert_accurate("log_softmax", function(x), x, 0)

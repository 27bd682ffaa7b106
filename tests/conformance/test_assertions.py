"""The public comparisons, and through them the size of the tolerance."""

import numpy as np
import pytest
from scipy import special
from softmax_conformance import (
    UsageError,
    assert_cross_entropy_close,
    assert_log_softmax_close,
    assert_logsumexp_close,
    assert_softmax_close,
)

pytestmark = pytest.mark.quick(100)
X = np.random.default_rng(0).standard_normal((3, 4, 5)).astype(np.float32)
WIDE = X.astype(np.float64)


@pytest.mark.parametrize("level", ["standard", "strict"])
@pytest.mark.parametrize("axis", [-1, 0, (0, 2)])
@pytest.mark.parametrize(
    ("assert_close", "reference"),
    [
        (assert_softmax_close, special.softmax),
        (assert_log_softmax_close, special.log_softmax),
        (assert_logsumexp_close, special.logsumexp),
    ],
)
def test_accepts_rounding_and_rejects_a_thousandth_of_a_percent(assert_close, reference, axis, level):
    right = reference(WIDE, axis=axis).astype(np.float32)
    assert_close(right, X, axis=axis, level=level)
    with pytest.raises(AssertionError, match="error / bound"):
        assert_close(right * (1 + 1e-5), X, axis=axis, level=level)


def test_labels_and_masks_follow_the_axis():
    labels, mask = np.arange(15).reshape(3, 5) % 4, np.array([[True], [False], [True], [True]])
    losses = -np.take_along_axis(special.log_softmax(WIDE, 1), labels[:, None], 1)[:, 0]
    assert_cross_entropy_close(losses, X, labels, axis=1)
    assert_softmax_close(special.softmax(np.where(mask, WIDE, -np.inf), 1), X, axis=1, mask=mask)
    with pytest.raises(AssertionError):
        assert_cross_entropy_close(losses, X, 3 - labels, axis=1)
    with pytest.raises(AssertionError, match="expected 0"):
        assert_softmax_close(special.softmax(WIDE, 1), X, axis=1, mask=mask)


def test_there_is_no_flat_absolute_tolerance():
    with pytest.raises(AssertionError, match=r"is 0, expected 1\.8"):
        assert_softmax_close([1, 0], np.float32([0, -80]))
    assert_softmax_close([1, 0], np.float32([0, -90]))  # a flushed subnormal


def test_tolerance_on_a_long_row_depends_on_how_many_entries_matter():
    dense = np.zeros(100_000, np.float32)
    assert_softmax_close(special.softmax(dense) * 1.0001, dense)
    sparse = np.where(np.arange(100_000) < 3, 0, -40).astype(np.float32)
    with pytest.raises(AssertionError):
        assert_softmax_close(special.softmax(sparse) * 1.0001, sparse)


def test_strict_counts_ulps():
    x, ulp = np.float32([0, 0]), np.spacing(np.float32(0.5))
    assert_softmax_close([0.5 + 8 * ulp, 0.5], x, level="strict")
    with pytest.raises(AssertionError, match="9 ULP"):
        assert_softmax_close([0.5 + 9 * ulp, 0.5], x, level="strict")


def test_only_strict_wants_tiny_logs_and_edge_rows():
    tiny, edge = np.float32([0, -20]), np.float32([[0, 0], [-np.inf, -np.inf]])
    assert_log_softmax_close([0, -20], tiny)
    assert_softmax_close([[0.5, 0.5], [np.nan, np.nan]], edge)
    with pytest.raises(AssertionError, match=r"expected -2\.06"):
        assert_log_softmax_close([0, -20], tiny, level="strict")
    with pytest.raises(AssertionError, match="is nan, expected 0"):
        assert_softmax_close([[0.5, 0.5], [np.nan, np.nan]], edge, level="strict")


def test_bad_arguments():
    with pytest.raises(AssertionError, match="shape"):
        assert_softmax_close([[1.0]], [0.0])
    with pytest.raises(UsageError, match="int64"):
        assert_softmax_close([1], [0])
    with pytest.raises(UsageError, match="boolean"):
        assert_softmax_close([1], [0.0], mask=[0.0])
    with pytest.raises(UsageError, match="strict"):
        assert_softmax_close([1], [np.nan])

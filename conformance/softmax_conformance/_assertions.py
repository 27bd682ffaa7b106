"""The suite's comparison, for people who write their own tests. Use these in place of `allclose`."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ._case import Axis, Case
from ._compare import compare
from ._describe import describe_input
from ._errors import UsageError, require_choice
from ._formats import DTYPES
from ._tolerance import LEVELS, expectation


def assert_softmax_close(
    actual: ArrayLike,
    x: ArrayLike,
    *,
    axis: Axis = -1,
    mask: ArrayLike | None = None,
    level: str = "standard",
) -> None:
    """Asserts that `actual` is the softmax of `x`, within the tolerance for `x`'s dtype. True keeps."""
    case = Case("softmax", np.asarray(x), axis)
    if mask is not None:
        if np.asarray(mask).dtype != bool:
            raise UsageError(f"mask must be boolean; got {np.asarray(mask).dtype}")
        case = replace(case, op="masked_softmax", mask=np.broadcast_to(mask, case.x.shape))
    _assert_close(actual, case, level)


def assert_log_softmax_close(
    actual: ArrayLike, x: ArrayLike, *, axis: Axis = -1, level: str = "standard"
) -> None:
    """Asserts that `actual` is the log-softmax of `x`."""
    _assert_close(actual, Case("log_softmax", np.asarray(x), axis), level)


def assert_logsumexp_close(
    actual: ArrayLike, x: ArrayLike, *, axis: Axis = -1, level: str = "standard"
) -> None:
    """Asserts that `actual` is the logsumexp of `x`, with `axis` dropped."""
    _assert_close(actual, Case("logsumexp", np.asarray(x), axis), level)


def assert_cross_entropy_close(
    actual: ArrayLike, x: ArrayLike, labels: ArrayLike, *, axis: int = -1, level: str = "standard"
) -> None:
    """Asserts that `actual` holds each row's cross-entropy for integer `labels`."""
    labels = np.asarray(labels)
    case = Case("cross_entropy", np.asarray(x), axis, labels=labels)
    if labels.dtype.kind not in "iu" or labels.shape != case.batch_shape:
        got = f"{labels.dtype} {labels.shape}"
        raise UsageError(f"labels must be integers of shape {case.batch_shape}; got {got}")
    _assert_close(actual, case, level)


def _assert_close(actual: ArrayLike, case: Case, level: str) -> None:
    require_choice("the dtype of x", case.x.dtype.name, DTYPES)
    require_choice("level", level, LEVELS)
    actual = np.asarray(actual)
    if actual.shape != case.answer_shape:
        raise AssertionError(f"{case.op} has shape {actual.shape}, expected {case.answer_shape}")
    expected, rows = expectation(case, level), case.to_rows(actual).astype(np.float64)
    if level == "standard":  # libraries reasonably differ on the other rows
        ordinary = case.ordinary_rows()[:, None]
        if rows.size and not ordinary.any():
            raise UsageError(
                'every row holds NaN, +inf, a bad label or nothing kept, which only level="strict" can judge'
            )
        expected = replace(expected, value=np.where(ordinary, expected.value, rows))
    finding = compare(rows, expected, case.op)
    if finding.failed:
        row = case.flattened().take(0, np.array([finding.row]))
        raise AssertionError(f"{finding.message}\nin the row {describe_input(row)}")

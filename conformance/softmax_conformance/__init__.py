"""Judges any softmax: is it right, and if not, on which smallest input and why?

Hypothesis strategies are in `softmax_conformance.strategies`.
"""

from ._api import check, conformance_tests, replay
from ._assertions import (
    assert_cross_entropy_close,
    assert_log_softmax_close,
    assert_logsumexp_close,
    assert_softmax_close,
)
from ._errors import Unsupported, UsageError
from ._run.results import Report, Result, Status
from ._targets.target import Online, Target

__all__ = [
    "Online",
    "Report",
    "Result",
    "Status",
    "Target",
    "Unsupported",
    "UsageError",
    "assert_cross_entropy_close",
    "assert_log_softmax_close",
    "assert_logsumexp_close",
    "assert_softmax_close",
    "check",
    "conformance_tests",
    "replay",
]

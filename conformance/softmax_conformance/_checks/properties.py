"""Judges of what must hold, within tolerance, between the outputs of one call or of two."""

from dataclasses import replace

import numpy as np

from .._case import Case
from .._compare import Finding, compare
from .._formats import rounded
from .._tolerance import expectation
from .probe import Probe


def in_range(probe: Probe, case: Case) -> Finding:
    y, expected = probe.rows(case), expectation(case, "standard")
    ranges: dict[str, tuple[np.ndarray | float, float]] = {
        "log_softmax": (-np.inf, 0),
        "cross_entropy": (0, np.inf),
        "logsumexp": (case.kept_logits().max(-1, keepdims=True), np.inf),
    }
    low, high = ranges.get(case.op, (0, 1))
    nearest = np.where(np.isnan(y), expected.value, np.clip(y, low, high))
    return compare(y, replace(expected, value=nearest))


@np.errstate(all="ignore")
def sums_to_one(probe: Probe, case: Case) -> Finding:
    y, expected = probe.rows(case), expectation(case, "standard")
    bound = expected.bound
    if case.op == "log_softmax":
        y, bound = np.exp(y), np.nan_to_num(np.exp(expected.value) * np.expm1(bound))
    total = y.astype(bound.dtype).sum(-1, keepdims=True)
    one = np.ones_like(total)
    expected_total = replace(expected, value=one, bound=bound.sum(-1, keepdims=True), ulp=np.inf * one)
    return compare(total, expected_total, "sum")


def keeps_order(probe: Probe, case: Case) -> Finding:
    y, expected = probe.rows(case), expectation(case, "standard")
    order = case.kept_logits().argsort(-1, kind="stable")
    # Each output must reach the largest output that a smaller logit got.
    at_least = np.empty_like(y)
    np.put_along_axis(at_least, order, np.maximum.accumulate(np.take_along_axis(y, order, -1), -1), -1)
    return compare(y, replace(expected, value=at_least, bound=2 * expected.bound))


def alike(case: Case, first: np.ndarray, second: np.ndarray, how: str, *, exactly: bool = False) -> Finding:
    """Two answers to `case`. Both may be off by the bound, in opposite directions."""
    expected = expectation(case, "standard")
    bound = np.zeros_like(expected.bound) if exactly else 2 * expected.bound
    finding = compare(second, replace(expected, value=first, bound=bound))
    return replace(finding, message=f"{how}, {finding.message}")


def shift_invariant(probe: Probe, case: Case) -> Finding:
    y, findings = probe.rows(case), [Finding()]
    x = case.x.astype(np.float64)
    for shift in (1, -48, 512, -(2.0**20)):
        moved = replace(case, x=rounded(x + shift, case.x.dtype))
        if (moved.x.astype(np.float64) - shift == x).all():  # otherwise it is another input
            # logsumexp moves with its input, and the larger of the two results sets the tolerance.
            first = y + shift if case.op == "logsumexp" else y
            if case.op != "logsumexp" or abs(shift) > 2 * np.abs(x).max():
                findings.append(alike(moved, first, probe.rows(moved), f"with {shift:g} added to x"))
    return max(findings, key=lambda finding: finding.ratio)


def shift_keeps_bits(probe: Probe, case: Case) -> Finding:
    moved = replace(case, x=case.x + case.x.dtype.type(1))
    return alike(case, probe.rows(case), probe.rows(moved), "with 1 added to x", exactly=True)


def permutation_equivariant(probe: Probe, case: Case) -> Finding:
    order = np.random.default_rng(case.length).permutation(case.length)
    y, shuffled = probe.rows(case), probe.rows(case.take(-1, order))
    return alike(case, y, shuffled if case.reduces else shuffled[:, order.argsort()], "with the row shuffled")


def rows_independent(probe: Probe, case: Case) -> Finding:
    count = len(case.x)
    alone = [probe.rows(case.take(0, np.full(count, row)))[row] for row in range(count)]
    return alike(case, np.array(alone), probe.rows(case), "among other rows")


def repeatable(probe: Probe, case: Case) -> Finding:
    first = probe.rows(case)
    # Another input in between leaves different state behind, in a target that keeps any.
    probe.rows(replace(case, x=rounded(500 - case.x.astype(np.float64), case.x.dtype)))
    return alike(case, first, probe.rows(case), "on a second call", exactly=probe.level == "strict")


def uses_seed(probe: Probe, case: Case) -> Finding:
    if np.array_equal(probe.rows(case), probe.rows(replace(case, seed=case.seed ^ 1))):
        return Finding.violation("two seeds gave the same draws")
    return Finding()

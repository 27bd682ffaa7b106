"""Names the likely cause of a shrunk failure, from its symptoms and a few experiments on the target."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from .._case import PROBABILITY_OPS, Case
from .._checks.accuracy import accurate
from .._checks.check import Check
from .._checks.probe import Probe
from .._compare import Finding
from .._errors import Crash, Hang
from .._formats import is_half, largest, rounded, unit_roundoff

LONG = 8  # a failure that shrinks no further than this depends on the shape
MARGINAL = 2  # any change to the input may cure a failure this close to its bound

# For a broken contract, and for a broken property that no wrong value explains.
CAUSE_BY_CHECK = {
    "shift": "the max is not subtracted first",
    "shift-bits": "the result depends on x itself, and not only on x - max",
    "permutation": "some positions are treated differently",
    "independent-rows": "rows share a max, a sum or a buffer",
    "repeatable": "state kept between calls, uninitialised memory, or a race",
    "seed": "the seed is ignored",
    "shape": "an axis is dropped, kept or left padded",
    "dtype": "the result is not cast to the expected dtype",
    "input-unchanged": "an in-place step such as x -= max, or a donated buffer",
    "output-written": "a loop skips part of the output",
    "quiet": "a leftover print; standard error is free to use",
}


def likely_cause(check: Check, probe: Probe, case: Case, finding: Finding) -> str:
    if finding.fault is not None:
        return _of_fault(case, finding)
    if check.contract:
        return CAUSE_BY_CHECK[check.name]
    # A broken property usually comes with a wrong value, which says more about the cause.
    judge_values = partial(replace(check, judge=accurate).run, probe)
    values = finding if check.judge is accurate else judge_values(case)
    if check.name in CAUSE_BY_CHECK and (values.fault or not values.failed):
        return CAUSE_BY_CHECK[check.name]
    return _of_error(case, values, judge_values)


@np.errstate(all="ignore")
def _of_error(case: Case, finding: Finding, judge: Callable[[Case], Finding]) -> str:
    def cured_by(changed: Case) -> bool:
        return changed.is_ordinary() and not judge(changed).failed

    if not case.is_ordinary():
        return "this edge case needs its own branch to match the strict table"
    if case.axis != -1:
        one_row = case.x.size == case.length
        if one_row and (cause := _of_offset(case, finding, cured_by)):
            return cause
        return "right along the last axis only: the max or the sum uses other axes, or another algorithm"
    if len(case.x) > 1:
        return "a row is right alone but not in a batch: a max or sum is shared, or rows are misindexed"
    return (
        _of_excluded_entries(case, finding, cured_by)
        or _of_offset(case, finding, cured_by)
        or _of_op(case, cured_by)
        or _of_values(case, finding)
    )


def _of_fault(case: Case, finding: Finding) -> str:
    if isinstance(finding.fault, Hang):
        return "an endless loop, an answer that is never flushed, or code too slow for --timeout"
    if isinstance(finding.fault, Crash) or "outside its buffers" in finding.message:
        return "memory accessed out of bounds, or an abort"
    is_simplest = case.x.shape == (1, 1) and not case.x.any() and case.cotangent is None
    if is_simplest and finding.message.startswith(("raised", "returned")):
        return "even the simplest input fails; do --op, --array and --axis say how the target is called?"
    if finding.message.startswith(("returned", "printed")):
        return "the answer is not in the expected form"
    if case.length > 1000:
        return "a limit on the row length, such as a fixed buffer or a row passed as call arguments"
    return "the target cannot handle this input"


def _of_excluded_entries(case: Case, finding: Finding, cured_by: Callable[[Case], bool]) -> str | None:
    kept = np.isfinite(case.kept_logits()[0])
    if kept.all() or not cured_by(case.take(-1, np.flatnonzero(kept))):
        return None
    is_nan = finding.actual is not None and np.isnan(finding.actual).any()
    if case.mask is not None and not case.mask.all():
        if cured_by(replace(case, x=rounded(np.where(case.mask, case.x, -np.inf), case.x.dtype))):
            return "masked entries reach the max, the sum or the output"
        if not is_nan:
            return "a finite mask constant, which kept entries can fall below; use -inf"
    if is_nan:
        return "-inf turns into NaN: -inf - -inf in a block with no finite entry yet, or 0 * -inf"
    # In a long row, dropping entries may have cured a fault that depends on the length instead.
    return "-inf is clamped or treated as a finite number" if case.length <= LONG else None


def _of_offset(case: Case, finding: Finding, cured_by: Callable[[Case], bool]) -> str | None:
    maximum = case.kept_logits().max()
    centred = replace(case, x=rounded(case.x.astype(np.float64) - maximum, case.x.dtype))
    if finding.actual is None or maximum == 0 or finding.ratio < MARGINAL or not cured_by(centred):
        return None
    broken = not np.isfinite(finding.actual[finding.column])
    vanished = case.op in PROBABILITY_OPS and finding.actual.sum() < 0.99
    spans_the_range = np.ptp(case.x.astype(np.float64)) > largest(case.x.dtype)
    if broken and spans_the_range and cured_by(replace(case, x=abs(case.x))):
        return "x - max overflows to -inf, which then turns into NaN"
    if broken and maximum > 0:
        return "no max shift: exp overflows"
    if vanished and 0 < maximum < np.log(largest(np.float64)) and not finding.actual.any():
        return "no max shift: the sum of the exps overflows"
    if maximum < 0 and (broken or vanished):
        return "very negative rows vanish: no max shift, a max that starts at 0, or zero padding"
    if abs(maximum) < LONG:
        return "the result depends on the row's level: padding enters the sum, or the max is mishandled"
    return "a large offset swamps the result: x is clipped, scaled or added to before the max is subtracted"


def _of_op(case: Case, cured_by: Callable[[Case], bool]) -> str | None:
    if case.op == "sample":
        return "biased draws: the wrong or too coarse noise, a temperature, or an off-by-one in the search"
    if case.cuts and cured_by(replace(case, cuts=())):
        if len(case.cuts) > LONG:
            return "rounding errors build up from merge to merge"
        return "merging is wrong: each sum must be rescaled by exp(its max - the new max), in float32"
    if case.cotangent is not None and cured_by(replace(case, cotangent=None)):
        return "the value is right, but the backward pass drops or misweights a term"
    return None


def _of_values(case: Case, finding: Finding) -> str:
    if finding.actual is None or finding.expected is None:
        return finding.message
    actual, expected = finding.actual[finding.column], finding.expected[finding.column]
    is_probability = case.op in PROBABILITY_OPS
    if is_half(case.x.dtype) and case.length > 200:
        return "the sum is held in half precision, where it stalls or overflows"
    if np.isinf(actual) and not is_probability and case.length <= LONG:
        return "the log of a probability that has underflowed; use x - max - log(sum)"
    if case.length > LONG:
        return "short rows are right, so look at blocks, tails, padding, rescaling and any path for long rows"
    if not np.isfinite(actual):
        return "exp overflows or the sum is zero: the max misses an entry"
    if is_probability and case.length == 1 and actual == 0:
        return "a lone entry gives 0: nothing is computed, or this is a log-softmax, which needs --op"
    if is_probability and case.length > 1 and (finding.actual == 1).all():
        return "every entry gives 1: the wrong axis is normalised, or the sum holds one term only"
    if is_probability and actual == 0 and expected < 1e-3:
        return "small probabilities are cut to zero"
    if abs(actual / expected - 1) > 0.5 and (expected < 1e-3 if is_probability else abs(expected) > 10):
        return "small probabilities are clamped, or have an epsilon added"
    is_tiny_log = not is_probability and abs(expected) < 1e-3
    if is_tiny_log and abs(actual - expected) < 8 * unit_roundoff(case.x.dtype):
        return "log(1 + tiny) loses the tiny part; leave the max out of the sum and use log1p"
    if finding.row_ulps is not None and 0 < finding.row_ulps[0] < 200 and case.length > 1:
        return "rounding: of x - max, of a long sum, or in a low-accuracy exp"
    scale = finding.actual / finding.expected
    if is_probability and np.ptp(scale) < 0.01 * abs(scale[0] - 1):
        why = "the sum misses a term" if scale[0] > 1 else "padding or an epsilon enters the sum"
        return f"every output is off by the same factor: {why}, or the division is coarse"
    if abs(actual - expected) < 0.05 * max(abs(expected), not is_probability):
        return "too little precision: an approximate exp or log, a rounded constant, or a narrower type"
    return "the formula is wrong even on a short, plain row"

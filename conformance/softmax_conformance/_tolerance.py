"""How far each element may be from the oracle. docs/conformance/tolerances.md derives every term."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ._case import PROBABILITY_OPS, Case
from ._formats import is_half, ulp, unit_roundoff
from ._oracle import Oracle

LEVELS = ("standard", "strict")

STRICT_ULPS, STRICT_ONLINE_ULPS, STRICT_HALF_ULPS = 8, 16, 1
STRICT_FLOOR = 2.0**-100  # `strict` promises ULPs only for results above this
UNDERFLOW_GAP = 800.0  # exp(-800) is zero in every format


@dataclass(frozen=True)
class Expectation:
    """The right answer as rows, the allowed error, and the unit in which errors are reported."""

    value: np.ndarray
    bound: np.ndarray
    ulp: np.ndarray  # infinite where an error in ULPs would mean nothing
    dtype: np.dtype


@np.errstate(all="ignore")
def expectation(case: Case, level: str) -> Expectation:
    oracle, dtype = Oracle(case), case.x.dtype
    value, model = oracle.answer(), RoundingModel(oracle)
    if case.cotangent is not None:
        bound = model.gradient_bound()
        if level == "strict" and case.op == "cross_entropy":
            to_itself = oracle.is_label & (np.abs(value) > case.length * STRICT_FLOOR)
            # The label's entry is the loss's accuracy, carried through expm1 and one product.
            bound = np.where(to_itself, 2 * _strict_ulps(case) * ulp(value, dtype), bound)
        return Expectation(value, bound, np.full(value.shape, np.inf), dtype)

    is_probability = case.op in PROBABILITY_OPS
    bound = model.probability_bound() if is_probability else model.log_bound(value)
    scale = np.maximum(np.abs(value), np.abs(oracle.maximum)) if case.op == "logsumexp" else np.abs(value)
    spacing = ulp(scale, dtype)
    above_floor = scale > STRICT_FLOOR * (1 if is_probability else case.length)
    if level == "strict":
        promised = _strict_ulps(case) * spacing
        bound = np.where(above_floor, promised, np.maximum(promised, bound))
        if is_probability:
            bound = np.where(oracle.shifted == -np.inf, 0, bound)
    return Expectation(value, bound, np.where(above_floor, spacing, np.inf), dtype)


def _strict_ulps(case: Case) -> int:
    if is_half(case.x.dtype):
        return STRICT_HALF_ULPS
    return STRICT_ONLINE_ULPS if case.op == "online" else STRICT_ULPS


class RoundingModel:
    """The worst that a careful implementation can do, whatever its algorithm and summation order."""

    def __init__(self, oracle: Oracle) -> None:
        self.oracle, dtype, p = oracle, oracle.case.x.dtype, oracle.probabilities
        arithmetic = np.dtype(np.float32) if is_half(dtype) else dtype
        # Sums are float32 or wider. A half type may round every other step, at `h` each.
        self.u = u = unit_roundoff(arithmetic)
        self.h = h = unit_roundoff(dtype) if is_half(dtype) else 0.0
        subnormal_step = float(ml_dtypes.finfo(dtype).smallest_subnormal)
        self.underflow = 4 * float(np.finfo(arithmetic).smallest_normal) + 2 * subnormal_step

        # exp turns the rounding of x - max, which grows with that gap, into a relative error.
        gap = np.minimum(-oracle.shifted, UNDERFLOW_GAP)
        self.term_error = (8 * u + 2 * h) + (4 * u + 2 * h) * gap
        # Adding a term costs one rounding of the sum, but never more than the term itself.
        addition = np.minimum(p, u + subnormal_step * np.exp(-oracle.log_sum))
        # An online sum is rescaled at each new maximum, when it holds no term larger than that one.
        rescaling = 3 * u * np.minimum(oracle.case.length * p, 1)
        self.sum_error = (p * self.term_error + addition + rescaling).sum(-1, keepdims=True)

    def probability_bound(self) -> np.ndarray:
        p = self.oracle.probabilities
        division = 6 * self.u + 4 * self.u * self.oracle.log_sum + 4 * self.h
        # A term's own error is in both numerator and denominator, and cancels in proportion to p.
        relative = (1 - 2 * p) * self.term_error + (self.sum_error + division)
        return p * np.expm1(relative) + self.underflow

    def log_bound(self, value: np.ndarray) -> np.ndarray:
        u, h, oracle = self.u, self.h, self.oracle
        log_sum_error = self.sum_error + 2 * h + (8 * u + 2 * h) * oracle.log_sum
        if oracle.case.op == "logsumexp":
            scale = np.maximum(np.abs(value), np.abs(oracle.maximum))
            return log_sum_error + 16 * u * scale + 2 * h * np.abs(value)
        return log_sum_error + (8 * u + 2 * h) * np.abs(value)

    def gradient_bound(self) -> np.ndarray:
        oracle, step = self.oracle, 4 * (self.u + self.h)
        p, weight = oracle.probabilities, np.abs(oracle.cotangent)
        p_error = self.probability_bound() + step * p
        dot_error = self.u * np.count_nonzero(weight, axis=-1, keepdims=True)

        def total(values: np.ndarray) -> np.ndarray:
            return values.sum(-1, keepdims=True)

        match oracle.case.op:
            case "logsumexp":
                bound = weight * p_error
            case "cross_entropy":
                bound = weight * (p_error + step * oracle.is_label)
            case "log_softmax":
                # A backward pass may recover p as exp of the rounded forward result.
                p_error = p_error + 2 * self.h * p * oracle.log_sum
                bound = step * weight + (p_error + dot_error * p) * total(weight)
            case _:
                mean = total(p * weight)
                bound = p_error * (weight + mean) + p * (total(p_error * weight) + self.sum_error * mean)
        bound = np.nan_to_num(bound) + self.underflow
        # Differentiating through the max shift sends the row's rounding residue to its maxima.
        return oracle.zero_where_masked(bound + oracle.is_maximum * total(bound))

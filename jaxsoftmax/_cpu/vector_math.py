"""Elementary functions on vectors of float32 or float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from jaxsoftmax._cpu import simd
from jaxsoftmax._cpu.simd import Value, fma, where


class _Format(NamedTuple):
    integer: ir.Type
    fraction_bits: int
    bias: int
    ln2_high: float
    """The leading bits of log(2): few enough that its product with any exponent is exact."""
    ln2_low: float
    expm1_series: Sequence[float]
    """`expm1(r) / r` for `|r| <= log(2) / 2`, lowest power first."""
    atanh_terms: int


# The float32 polynomials are minimax fits for the relative error of exp: 2e-9, and 3e-6 for results
# that will be rounded to half precision.
_FLOAT32 = _Format(
    simd.INT32,
    23,
    127,
    0.693359375,
    -2.12194440e-4,
    [1, 0.49999994, 0.166664302, 0.0416680053, 0.00837418437, 0.00138436269],
    4,
)
_FLOAT64 = _Format(
    simd.INT64,
    52,
    1023,
    0.6931471803691238,
    1.9082149292705877e-10,
    [1 / math.factorial(k) for k in range(1, 14)],
    10,
)
_ROUGH_EXPM1_SERIES = [0.9999668, 0.50003016, 0.167875603, 0.0415137261]


def _format(x: Value) -> _Format:
    return _FLOAT32 if x.element == simd.FLOAT32 else _FLOAT64


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def _split_exponent(x: Value, lost: Value | None, precise: bool) -> tuple[Value, Value]:
    """`2**n` and a small `r` such that `exp(x + lost) = 2**n * exp(r)`."""
    kind = _format(x)
    # Adding this rounds to an integer, and leaves it in the low bits, biased like an exponent.
    rounder = 1.5 * 2**kind.fraction_bits + kind.bias
    biased = fma(x, 1 / math.log(2), rounder)
    n = biased - rounder
    power = (biased.reinterpret(kind.integer) << kind.fraction_bits).reinterpret(x.element)
    if not precise:
        return power, fma(n, -math.log(2), x)
    head = fma(n, -kind.ln2_high, x)
    return power, fma(n, -kind.ln2_low, head if lost is None else head + lost)


def _underflows(x: Value) -> Value:
    return x < (1 - _format(x).bias) * math.log(2)


def exp_nonpositive(x: Value, lost: Value | None = None, *, precise: bool = True) -> Value:
    """`exp(x + lost)` for an `x` that cannot overflow. Subnormal results are flushed, as XLA's are."""
    precise = precise or x.element == simd.FLOAT64
    power, r = _split_exponent(x, lost, precise)
    series = _format(x).expm1_series if precise else _ROUGH_EXPM1_SERIES
    return where(_underflows(x), 0, _polynomial(r, [1, *series]) * power)


def exp(x: Value) -> Value:
    # The last factor of two is applied apart, because the largest results need one more exponent than exists.
    limit = (_format(x).bias + 1) * math.log(2)
    high = x > limit - 1
    result = exp_nonpositive(where(high, x - 1, x))
    return where(x > limit, math.inf, where(high, result * math.e, result))


def tanh(x: Value) -> Value:
    doubled = abs(x) * -2
    power, r = _split_exponent(doubled, None, precise=True)
    expm1 = where(
        _underflows(doubled), -1, fma(power, r * _polynomial(r, _format(x).expm1_series), power - 1)
    )
    return simd.intrinsic("copysign", expm1 / (expm1 + 2), x)


def log(x: Value) -> Value:
    kind = _format(x)
    bits = x.reinterpret(kind.integer)
    # x = 2**n * m, with m between sqrt(1/2) and sqrt(2).
    exponent = (bits - x.like(math.sqrt(0.5)).reinterpret(kind.integer)) >> kind.fraction_bits
    m = (bits - (exponent << kind.fraction_bits)).reinterpret(x.element)
    n = exponent.convert(simd.INT32).convert(x.element)
    # log(m) = 2 atanh(s). Writing its first term, 2s, as f - fs keeps the division's error small.
    f = m - 1
    s = f / (m + 1)
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(kind.atanh_terms)])
    result = fma(n, kind.ln2_high, f + fma(s, fma(s * s, series, -f), n * kind.ln2_low))
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + where(abs(correction) < 1, correction, 0)

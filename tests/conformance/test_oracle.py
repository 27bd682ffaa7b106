"""The oracle against mpmath, which shares nothing with it."""

import mpmath
import numpy as np
import pytest
from softmax_conformance._case import REDUCING_OPS, ROW_OPS, Case
from softmax_conformance._formats import DTYPES, unit_roundoff
from softmax_conformance._inputs.builder import Inputs
from softmax_conformance._inputs.patterns import mixed, normal
from softmax_conformance._oracle import Oracle

pytestmark = pytest.mark.quick(100)
INF, NAN = np.inf, np.nan


@pytest.fixture(autouse=True)
def many_digits():
    with mpmath.workdps(120):
        yield


def exact(value):
    numerator, denominator = value.as_integer_ratio()
    return mpmath.mpf(numerator) / denominator


def definition(case, row, x):
    kept = np.ones(len(x), bool) if case.mask is None else case.mask[row]
    top = max(value for value, keep in zip(x, kept, strict=True) if keep)
    terms = [mpmath.exp(max(value - top, -2000)) * int(keep) for value, keep in zip(x, kept, strict=True)]
    log_sum = mpmath.log(mpmath.fsum(terms))
    match case.op:
        case "log_softmax":
            return [value - top - log_sum for value in x]
        case "logsumexp":
            return [top + log_sum]
        case "cross_entropy":
            return [top - x[case.labels[row]] + log_sum]
    return [term / mpmath.fsum(terms) for term in terms]


def inputs(op, dtype):
    return Inputs(op, dtype, np.random.default_rng(0), examples=1, few_shapes=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", ROW_OPS)
def test_values_are_far_more_precise_than_the_dtype(op, dtype):
    (case,) = inputs(op, dtype).sweep(mixed, [(22, 19)])
    answer = Oracle(case).answer()
    for row, x in enumerate(case.x.astype(np.float64)):
        for got, wanted in zip(answer[row], definition(case, row, list(map(exact, x))), strict=True):
            scale = max(abs(wanted), abs(x.max())) if op == "logsumexp" else abs(wanted)
            assert abs(exact(got) - wanted) <= unit_roundoff(dtype) / 8 * scale + 1e-40


@pytest.mark.parametrize("op", ROW_OPS)
def test_gradients_match_finite_differences(op):
    source = inputs(op, "float32")
    case = source.with_cotangent(*source.sweep(normal, [(4, 5)]))
    cotangent = case.cotangent[:, None] if op in REDUCING_OPS else case.cotangent
    answer, step = Oracle(case).answer(), mpmath.mpf("1e-40")
    for row, column in np.ndindex(case.x.shape):
        x = list(map(exact, case.x[row]))
        moved = [value + step * (index == column) for index, value in enumerate(x)]
        changes = zip(cotangent[row], definition(case, row, moved), definition(case, row, x), strict=True)
        slope = mpmath.fsum(exact(weight) * (after - before) for weight, after, before in changes) / step
        assert answer[row, column] == pytest.approx(float(slope), rel=1e-11, abs=1e-15)


@pytest.mark.parametrize(
    ("op", "x", "extras", "expected"),
    [
        ("softmax", [-INF, -INF], {}, [0, 0]),
        ("softmax", [INF, 0], {}, [NAN, NAN]),
        ("softmax", [NAN, -INF], {}, [NAN, NAN]),
        ("softmax", [], {}, []),
        ("log_softmax", [-INF, -INF], {}, [-INF, -INF]),
        ("log_softmax", [0, -INF], {}, [0, -INF]),
        ("logsumexp", [INF, INF, 0], {}, [INF]),
        ("logsumexp", [INF, NAN], {}, [NAN]),
        ("logsumexp", [], {}, [-INF]),
        ("logsumexp", [-INF, -INF], {"cotangent": [1.0]}, [0, 0]),
        ("masked_softmax", [0, NAN, INF], {"mask": [[True, False, False]]}, [1, 0, 0]),
        ("masked_softmax", [NAN, 0, 0], {"mask": [[True, True, False]]}, [NAN, NAN, 0]),
        ("cross_entropy", [0, -INF], {"labels": [1]}, [INF]),
        ("cross_entropy", [0, 1], {"labels": [-1]}, [NAN]),
        ("cross_entropy", [0, 0], {"labels": [2], "cotangent": [1.0]}, [NAN, NAN]),
    ],
)
def test_edge_cases(op, x, extras, expected):
    case = Case(op, np.array([x], np.float32), **{name: np.array(value) for name, value in extras.items()})
    np.testing.assert_array_equal(Oracle(case).answer()[0], expected)

"""Sweeps over hard values, in a few shapes."""

from math import inf

import numpy as np

from .._formats import largest
from . import patterns
from .builder import BATCH, ROW, SHARED_SHAPES, WIDE, Cases, Inputs


def known_values(inputs: Inputs) -> Cases:
    yield from inputs.unmasked([2, 1, 0], [3, 2, 1], [1000, 1000], [-1000, -1000], [1000, 0], [0, -20])
    yield from inputs.unmasked([0], [-3.5], [0, 0, 0], [-0.0, 1e-40, -1e-30])


def offsets(inputs: Inputs) -> Cases:
    # One level a call, so that a shortcut taken when the whole input looks safe is reached too.
    for offset in patterns.offsets(inputs.dtype):
        yield from inputs.unmasked(np.full(ROW, offset))
        shapes = [ROW, BATCH, WIDE] if 60 < abs(offset) < 90 else [ROW, BATCH]
        yield from (inputs.case(offset - inputs.rng.random(shape)) for shape in shapes)
    limit = largest(inputs.dtype)
    yield from inputs.unmasked([limit, -limit], [-limit, limit], [-limit, 0, limit])
    yield from inputs.sweep(patterns.extremes)


def negative_rows(inputs: Inputs) -> Cases:
    return inputs.sweep(patterns.negative)


def ties(inputs: Inputs) -> Cases:
    yield from inputs.sweep(patterns.ties)
    yield from inputs.sweep(patterns.plateau)


def dominant_entry(inputs: Inputs) -> Cases:
    for length in inputs.either(few=[37], many=[2, 8, 16, 259]):
        for height in (12, 1000):
            yield from inputs.unmasked(inputs.rng.standard_normal((length, length)) + height * np.eye(length))
    yield from inputs.sweep(patterns.peak, inputs.either(few=[WIDE], many=[(44, 4500)]))
    yield from inputs.sweep(patterns.comb, inputs.either(few=[WIDE], many=[(16, 20011)]))


def ramps(inputs: Inputs) -> Cases:
    yield from inputs.sweep(patterns.rising)
    yield from inputs.sweep(patterns.falling)


def tiny_results(inputs: Inputs) -> Cases:
    yield from inputs.unmasked(*([0, -gap] for gap in (5, 9, 14, 17, 25, 40, 60, 80, 85, 100, 200, 700)))
    yield from inputs.sweep(patterns.tails)


def minus_infinity(inputs: Inputs) -> Cases:
    yield from inputs.unmasked([0, -inf], [-inf, 0], [-inf, -inf, -1000], [1, -inf, 2])
    yield from inputs.unmasked([-inf, -largest(inputs.dtype)])  # below any finite stand-in for -inf
    for shape in inputs.either(few=SHARED_SHAPES, many=[(8, 128), (8, 4096), (5, 40000)]):
        for pattern in (patterns.normal, patterns.negative):
            kept = patterns.keep_masks(inputs.rng, shape)
            yield inputs.case(np.where(kept, pattern(inputs.rng, shape), -inf))


def masks(inputs: Inputs) -> Cases:
    """Masked entries far above and far below the kept ones, which may lie under any finite sentinel."""
    limit = largest(inputs.dtype)
    levels = [(0, 0), (0, 200), (0, limit), (0, -inf), (-2e4, 0), (-2e9, 0), (-0.9 * limit, limit)]
    for kept, hidden in levels:
        for shape in SHARED_SHAPES:
            mask = patterns.keep_masks(inputs.rng, shape)
            yield inputs.case(np.where(mask, kept + patterns.normal(inputs.rng, shape), hidden), mask=mask)

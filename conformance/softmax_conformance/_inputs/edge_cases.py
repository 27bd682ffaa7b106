"""Rows on which libraries reasonably differ."""

from dataclasses import replace
from math import inf, nan

import numpy as np

from . import patterns
from .builder import BATCH, SHARED_SHAPES, WIDE, Cases, Inputs


def nothing_kept(inputs: Inputs) -> Cases:
    if inputs.op == "masked_softmax":
        yield inputs.case([1, 2], mask=False)
    yield from inputs.unmasked([-inf, -inf])
    for shape in (BATCH, WIDE):
        x = patterns.normal(inputs.rng, shape)
        x[::3] = -inf
        yield inputs.case(x)


def plus_infinity(inputs: Inputs) -> Cases:
    yield from inputs.unmasked([inf, 0], [inf, inf, 0], [-inf, inf])
    yield from _spoiled(inputs, inf)


def not_a_number(inputs: Inputs) -> Cases:
    yield from inputs.unmasked([0, nan, 1], [nan, -inf], [inf, nan])
    yield from _spoiled(inputs, nan)


def masked_garbage(inputs: Inputs) -> Cases:
    yield from _spoiled(inputs, nan, hidden=True)
    yield from _spoiled(inputs, inf, hidden=True)


def empty(inputs: Inputs) -> Cases:
    if inputs.op != "cross_entropy":  # no label is valid without classes
        yield from inputs.unmasked([])
    yield from inputs.unmasked(np.zeros((0, 3)))


def bad_labels(inputs: Inputs) -> Cases:
    return (replace(inputs.case([0, 1]), labels=np.array([label])) for label in (2, -1))


def edge_gradients(inputs: Inputs) -> Cases:
    sources = [nothing_kept, plus_infinity, not_a_number]
    sources += {"masked_softmax": [masked_garbage], "cross_entropy": [bad_labels]}.get(inputs.op, [])
    return (inputs.with_cotangent(case) for source in sources for case in source(inputs))


def _spoiled(inputs: Inputs, value: float, *, hidden: bool = False) -> Cases:
    """`value` at the start, middle and end of every other row, so that its neighbours are checked too."""
    for shape in SHARED_SHAPES:
        x, spoiled = patterns.normal(inputs.rng, shape), np.zeros(shape, bool)
        rows = np.arange(0, shape[0], 2)
        spoiled[rows, np.resize([shape[1] // 2, 0, -1], len(rows))] = True
        mask = (inputs.rng.random(shape) < 0.8) | (np.arange(shape[1]) == 1)
        yield inputs.case(np.where(spoiled, value, x), mask=mask & ~spoiled if hidden else mask | spoiled)

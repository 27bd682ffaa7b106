"""Plain inputs, for the checks of properties and contracts, and the comparisons with other libraries."""

import numpy as np

from . import patterns
from .builder import BATCH, SHARED_SHAPES, WIDE, Cases, Inputs
from .values import known_values


def typical(inputs: Inputs) -> Cases:
    yield from inputs.unmasked([2, 1, 0])
    yield from inputs.sweep(patterns.normal)
    yield from inputs.sweep(patterns.mixed, [BATCH])


def exactly_shiftable(inputs: Inputs) -> Cases:
    yield from inputs.unmasked([2, 1, 0])
    yield from (inputs.case(inputs.rng.integers(-12, 12, shape) / 2) for shape in SHARED_SHAPES)


def two_one_zero(inputs: Inputs) -> Cases:
    return inputs.unmasked([2, 1, 0])


def batches(inputs: Inputs) -> Cases:
    yield from inputs.sweep(patterns.normal, [BATCH, WIDE])
    yield from inputs.sweep(patterns.scales, [BATCH, WIDE])


def for_peers(inputs: Inputs) -> Cases:
    yield from known_values(inputs)
    yield from inputs.sweep(patterns.mixed)
    if inputs.dtype == "float16":
        yield from inputs.unmasked(np.zeros((2, 2**17)))

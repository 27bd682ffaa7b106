"""Sweeps over row lengths, batch sizes and axes."""

from collections.abc import Sequence

import numpy as np

from .._case import Axis, Case
from . import patterns
from .builder import Cases, Inputs

Layout = tuple[tuple[int, ...], Axis]  # a shape, and the axis to normalise


def lengths(inputs: Inputs) -> Cases:
    beside_blocks = _beside(96, 128, 192, 256, 384, 512, 768, 1024, 2048)
    many = sorted([*range(1, 81), *beside_blocks, 100, 160, 197, 200, 320, 500, 640, 1000, 1536, 2000, 3072])
    shapes = [(rows, length) for length in many for rows in (9, 1)]
    few = [(9, length) for length in (1, 8, 15, 64, 129, 1024)]
    return inputs.sweep(patterns.mixed, inputs.either(few=few, many=shapes))


def long_rows(inputs: Inputs) -> Cases:
    yield from inputs.unmasked([np.zeros(2**17), np.where(np.arange(2**17) > 0, -0.1, 0)])
    if inputs.few_shapes:
        yield from inputs.sweep(patterns.mixed, [(2, 2**17), (5, 50257), (3, 2**18)])
        return
    shapes = [(6, length) for length in (4095, 4096, 4097, 6146, 8191, 8192, 8193, 10000, 16384, 16385)]
    shapes += [(1, length) for length in (5000, 20001, 2**15, 2**16 - 1, 2**16, 2**17, 151936, 2**18 - 1)]
    shapes += [(4, 32000), (3, 2**15 + 1), (5, 50257), (3, 2**16 + 1), (2, 128256), (3, 2**18)]
    yield from inputs.sweep(patterns.mixed, sorted(shapes, key=lambda shape: shape[1]))
    yield from inputs.unmasked(79.9 - inputs.rng.random(20001))  # unshifted, only the sum overflows


def many_rows(inputs: Inputs) -> Cases:
    counts = sorted([*range(1, 18), *_beside(32, 64, 128, 256), 100, 1000, 1024, 1025, 4097])
    many = [(rows, int(inputs.rng.integers(2, 20))) for rows in counts]
    many += [(64, 64), (128, 256), (64, 1024), (65537, 2), (1031, 1030)]
    return inputs.sweep(patterns.scales, inputs.either(few=[(1031, 9), (67, 2053)], many=many))


def inner_axes(inputs: Inputs) -> Cases:
    few: list[Layout] = [((5, 5), 0), ((3, 70, 9), 1), ((2, 3, 4, 5), -3), ((5,), 0)]
    cubes = [(shape, axis) for shape in [(4, 4, 4), (2, 3, 5), (3, 1, 2)] for axis in range(-3, 3)]
    return _along(inputs, inputs.either(few=few, many=[((3, 7), 0), ((3, 7), 1), *cubes, ((3000, 5), 0)]))


def joint_axes(inputs: Inputs) -> Cases:
    few: list[Layout] = [((2, 2), (0, 1)), ((3, 6, 5), (0, 2)), ((6, 3, 4), (-1, -2))]
    many = [((4, 4, 4), (0, 1)), ((2, 3, 4, 5), (1, 3)), ((2, 3, 4), (0, 1, 2)), ((3, 5, 2), (1,))]
    return _along(inputs, inputs.either(few=few, many=many))


def _along(inputs: Inputs, layouts: Sequence[Layout]) -> Cases:
    for shape, axis in layouts:
        rows, length = Case(inputs.op, np.empty(shape), axis).flattened().x.shape
        for x in (
            patterns.normal(inputs.rng, (rows, length)),
            patterns.scales(inputs.rng, (rows, length)),
            patterns.mixed(inputs.rng, (rows, length)),
            np.full((rows, length), 1e8),
        ):
            yield inputs.case(x).unflattened(shape, axis)


def _beside(*sizes: int) -> list[int]:
    return [size + step for size in sizes for step in (-1, 0, 1)]

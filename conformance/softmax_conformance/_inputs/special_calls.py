"""Inputs for gradients, online merging and samplers."""

from dataclasses import replace
from math import inf

import numpy as np

from .._case import MERGE_ORDERS
from .._formats import largest
from . import patterns
from .builder import BATCH, ROW, WIDE, Cases, Inputs


def gradients(inputs: Inputs) -> Cases:
    shapes = inputs.either(few=[BATCH, WIDE], many=[ROW, (11, 1), (8, 8), (11, 64), (11, 257), (2, 50257)])
    for pattern in (patterns.normal, patterns.ties, patterns.mixed):
        yield from map(inputs.with_cotangent, inputs.sweep(pattern, shapes))
    x = np.where(patterns.keep_masks(inputs.rng, BATCH), patterns.normal(inputs.rng, BATCH), -inf)
    confident = 20 * np.eye(*BATCH)
    for case in map(inputs.case, (x, confident)):
        if case.labels is not None:  # a finite loss, and for the confident rows a tiny one
            case = replace(case, labels=case.kept_logits().argmax(-1))
        yield inputs.with_cotangent(case)


def chunkings(inputs: Inputs) -> Cases:
    rng = inputs.rng
    for order in MERGE_ORDERS:
        for case in inputs.sweep(patterns.mixed, [BATCH] * 3):
            cuts = rng.choice([1, 13] if inputs.few_shapes else [1, 1, 2, 5, 13], BATCH[1]).cumsum()
            yield replace(case, cuts=tuple(cuts[cuts <= BATCH[1] - 13].tolist()), order=order)
    for pattern in (patterns.plateau, patterns.rising):
        for case in inputs.sweep(pattern, [(5, 8192)]):
            yield replace(case, cuts=tuple(range(4, 8192, 4)), order="forward")


def distributions(inputs: Inputs) -> Cases:
    """Rows for samplers: likely and rare classes, excluded ones, ties, and a long flat row."""
    yield from inputs.unmasked([2, 1, 0], [0, 0, 0], [0, -7, -4])
    yield from inputs.unmasked([-inf, 0, 0], [0, -1, -inf], [-1000, -1000, -1001])
    yield from inputs.unmasked(np.zeros(1000), inputs.rng.standard_normal(1000))
    yield from inputs.sweep(patterns.normal, [(3, 37)])


def offset_distributions(inputs: Inputs) -> Cases:
    return inputs.unmasked(*(np.full(3, offset) for offset in (1000, 1e9, -1e9, largest(inputs.dtype))))

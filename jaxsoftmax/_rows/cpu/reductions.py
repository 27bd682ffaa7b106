"""Maxima and sums of vectors, lane by lane."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxsoftmax._core.expressions import Node
from jaxsoftmax._cpu import simd, storage
from jaxsoftmax._cpu.simd import Value


class Running(NamedTuple):
    value: Value
    error: Value
    """What rounding has taken from a sum so far."""


class Reducer:
    def __init__(self, node: Node, lanes: int):
        self.dtype = node.dtype
        self._is_sum = node.operation == "row_sum"
        self._identity = simd.constant(
            0 if self._is_sum else -math.inf, storage.computed_as(node.dtype), lanes
        )
        self.start = Running(self._identity, self._identity.like(0))

    def pair(self, a: Value, b: Value) -> Value:
        return a + b if self._is_sum else simd.greater(a, b)

    def masked(self, value: Value, mask: Value | None) -> Value:
        return value if mask is None else simd.where(mask, value, self._identity)

    def tree(self, values: Sequence[Value]) -> Value:
        return _tree(self.pair, values)

    def advance(self, running: Running, value: Value) -> Running:
        if not self._is_sum:
            return Running(self.pair(value, running.value), running.error)
        # Kahan's summation. An infinite sum makes the error NaN, which `greater` drops.
        corrected = value + running.error
        total = running.value + corrected
        return Running(
            total, simd.greater(corrected - (total - running.value), float(np.finfo(self.dtype).min))
        )

    def reduce_each(self, rows: Sequence[Value]) -> Value:
        """Reduces each of as many vectors as there are lanes, giving a lane to each."""
        lanes = len(rows)

        def pair_neighbours(a: Value, b: Value) -> Value:
            return self.pair(*(simd.shuffle([a, b], range(first, 2 * lanes, 2)) for first in (0, 1)))

        return _tree(pair_neighbours, rows)


def _tree(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return combine(_tree(combine, values[:half]), _tree(combine, values[half:])) if half else values[0]


class Accumulator:
    """A running reduction held in registers."""

    def __init__(self, reducer: Reducer):
        self._reducer = reducer
        self._value, self._error = map(simd.Variable, reducer.start)

    def add(self, value: Value) -> None:
        self._value.value, self._error.value = self._reducer.advance(
            Running(self.value, self._error.value), value
        )

    @property
    def value(self) -> Value:
        return self._value.value

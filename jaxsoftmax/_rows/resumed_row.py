"""Lets a formula be run again from where an earlier pass left it."""

import itertools
from collections.abc import Callable

from jax import Array

from jaxsoftmax._rows.call import Row


class ResumedRow:
    """A part of a row that begins at `start`, some of whose reductions are already known."""

    def __init__(self, row: Row, start: Array, reductions: dict[int, Array]):
        self.row, self.start, self.reductions = row, start, reductions
        self.ordinals = itertools.count()

    def _reduce(self, reduce: Callable[[Array], Array], values: Array) -> Array:
        ordinal = next(self.ordinals)
        if ordinal not in self.reductions:
            self.reductions[ordinal] = reduce(values)
        return self.reductions[ordinal]

    @property
    def index(self) -> Array:
        return self.start + self.row.index

    def max(self, values: Array) -> Array:
        return self._reduce(self.row.max, values)

    def sum(self, values: Array) -> Array:
        return self._reduce(self.row.sum, values)

    def total(self, values: Array) -> Array:
        return self._reduce(self.row.total, values)

    def exp(self, exponent: Array, lost: Array | None = None) -> Array:
        return self.row.exp(exponent, lost)

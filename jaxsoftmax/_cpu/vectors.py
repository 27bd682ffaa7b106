"""Goes over consecutive values in memory a vector at a time."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from jaxsoftmax._cpu import simd, storage
from jaxsoftmax._cpu.compiler import CACHE_LINE, processor
from jaxsoftmax._cpu.simd import Integer, Value


@dataclasses.dataclass(frozen=True)
class Line:
    """Consecutive values, read and written `lanes` at a time."""

    start: Value
    dtype: np.dtype
    lanes: int

    def pointer(self, column: Integer) -> Value:
        return simd.offset(self.start, column, storage.STORED_AS[self.dtype])

    def advanced(self, columns: Integer) -> "Line":
        return dataclasses.replace(self, start=self.pointer(columns))

    def load(self, column: Integer = 0, mask: Value | None = None) -> Value:
        stored = simd.load(self.pointer(column), storage.STORED_AS[self.dtype], self.lanes, mask)
        return storage.decode(stored, self.dtype)

    def scalar(self, column: Integer = 0) -> Value:
        return storage.decode(simd.load(self.pointer(column), storage.STORED_AS[self.dtype]), self.dtype)

    def splat(self, column: Integer = 0) -> Value:
        stored = simd.load(self.pointer(column), storage.STORED_AS[self.dtype])
        return storage.decode(stored.splat(self.lanes), self.dtype)

    def store(self, column: Integer, value: Value | float, mask: Value | None = None) -> None:
        """Stores a vector or a scalar. A Python number fills a vector."""
        if not isinstance(value, Value):
            value = simd.constant(value, storage.computed_as(self.dtype), self.lanes)
        simd.store(self.pointer(column), storage.encode(value, self.dtype), mask)

    def prefetch(self, count: int) -> None:
        for column in range(0, count, CACHE_LINE // self.dtype.itemsize):
            simd.prefetch(self.pointer(column))


def positions(first: Integer, lanes: int) -> Value:
    """`first`, `first + 1` and so on, in int32."""
    return simd.integer(first).convert(simd.INT32).splat(lanes) + simd.constant(
        range(lanes), simd.INT32, lanes
    )


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes. `count` must fit in 32 bits."""
    return simd.constant(range(lanes), simd.INT32, lanes) < count.convert(simd.INT32).splat(lanes)


def cover(start: Integer, stop: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Covers a range with vectors: where each starts, and the mask of one that is not whole."""
    whole = stop - (stop - start) % lanes
    for position in simd.loop(start, whole, lanes):
        yield position, None
    with simd.when(whole < stop):
        yield whole, first_lanes(stop - whole, lanes)


def cover_short(start: Integer, stop: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """`cover` for a short range. Where masks cost nothing one loop does it all, in half the code."""
    if processor().has_masks:
        return ((position, first_lanes(stop - position, lanes)) for position in simd.loop(start, stop, lanes))
    return cover(start, stop, lanes)


def across_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Combines a vector's lanes, and gives the result in every lane."""
    lanes = vector.ir.type.count
    for bit in reversed(range(lanes.bit_length() - 1)):
        vector = combine(vector, simd.shuffle([vector], [lane ^ (1 << bit) for lane in range(lanes)]))
    return vector

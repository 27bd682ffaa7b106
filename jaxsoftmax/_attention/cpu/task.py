"""One thread's share of an attention call: some queries of one key head, and the keys that they see.

The queries of all the heads in a group are the rows of one matrix, so each key is read once for them all.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsoftmax._attention.cpu.matrices import Block
from jaxsoftmax._backends.cpu import simd, storage
from jaxsoftmax._backends.cpu.simd import Integer, Value, loop, where
from jaxsoftmax._backends.cpu.target import processor
from jaxsoftmax._backends.cpu.tiles import coordinates
from jaxsoftmax._backends.cpu.vectors import Line, cover, positions
from jaxsoftmax._backends.cpu.xla_ffi import Frame


class Access(NamedTuple):
    name: str
    dtype: np.dtype
    group: int
    """How many consecutive rows belong to one position."""
    is_wide: bool
    """False if the array is broadcast along its last axis."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What a kernel is compiled for. Lengths are not among it."""

    operands: tuple[Access, ...]
    results: tuple[Access, ...]
    dtype: np.dtype
    features: int
    outer_rank: int
    """How many coordinates a task has: its batch entry's, its key head, and its part of the rows."""


class Sizes(NamedTuple):
    """The first of a call's numbers. The extent of each coordinate follows, then each array's strides."""

    tasks: Any
    tasks_per_claim: Any
    most_threads: Any
    rows: Any
    part_rows: Any
    keys: Any
    scale_bits: Any
    result_bytes: Any
    """The size of the first result."""


class Span(NamedTuple):
    start: Value
    stop: Value

    @property
    def length(self) -> Value:
        return self.stop - self.start


@dataclasses.dataclass(frozen=True)
class Array:
    """An operand or result, as a matrix with a row for each query or key of the task's head."""

    access: Access
    first: Line
    position_stride: Value
    group_stride: Value

    def __getitem__(self, row: Integer) -> Line:
        position, member = row // self.access.group, row % self.access.group
        return self.first.advanced(position * self.position_stride + member * self.group_stride)

    def load(self, row: Value, column: Value, mask: Value | None) -> Value:
        return self[row].load(column, mask) if self.access.is_wide else self[row].splat()


class Task:
    def __init__(self, kernel: Kernel, frame: Frame, number: Value):
        self.kernel = kernel
        self.lanes = processor().lanes(kernel.dtype)
        sizes, numbers = frame.numbers(Sizes)
        number = sizes.tasks - 1 - number  # Causal attention's last rows take longest, so they go first.
        place = coordinates(number, list(itertools.islice(numbers, kernel.outer_rank)))
        first_row = place[-1] * sizes.part_rows
        self.rows = Span(first_row, simd.lesser(first_row + sizes.part_rows, sizes.rows))
        self.keys = sizes.keys
        scale = sizes.scale_bits.reinterpret(simd.FLOAT64).convert(storage.STORED_AS[kernel.dtype])
        self.scale = scale.splat(self.lanes)

        def locate(access: Access, data: Value) -> Array:
            corner = sum(coordinate * next(numbers) for coordinate in place)
            return Array(
                access, Line(data, access.dtype, self.lanes).advanced(corner), next(numbers), next(numbers)
            )

        self.operands = {x.name: locate(x, frame.operand(i)) for i, x in enumerate(kernel.operands)}
        self.results = {x.name: locate(x, frame.result(i)) for i, x in enumerate(kernel.results)}

    def block(self, rows: int, columns: int) -> Block:
        return Block.allocate(rows, columns, self.kernel.dtype)

    def key_blocks(self, size: int) -> Iterator[Span]:
        return _runs(self._seen_by(self.rows), size)

    def strips(self, keys: Span, size: int) -> Iterator[tuple[Span, Span]]:
        """Runs of rows that see any of `keys`, each with those that it sees, from the start of a vector."""
        for rows in _runs(self.rows, size):
            seen = self._seen_by(rows)
            start, stop = simd.greater(seen.start, keys.start), simd.lesser(seen.stop, keys.stop)
            with simd.when(start < stop):
                yield rows, Span(start - (start - keys.start) % self.lanes, stop)

    def scores(self, row: Value, keys: Span, products: Line) -> Iterator[tuple[Value, Value, Value]]:
        """Goes through a row a vector at a time: its column in `products`, its scores, and which are kept."""
        start, stop = ((end - keys.start).convert(simd.INT32).splat(self.lanes) for end in self._span(row))
        bias, mask = (self.operands.get(name) for name in ("bias", "mask"))
        # `products` is padded, so only the caller's arrays need the last vector masked.
        unmasked = ((column, None) for column in loop(0, keys.length, self.lanes))
        for column, inside in cover(0, keys.length, self.lanes) if bias or mask else unmasked:
            position = positions(column, self.lanes)
            score, keep = products.load(column) * self.scale, (position >= start) & (position < stop)
            if bias:
                added = bias.load(row, keys.start + column, inside)
                score, keep = score + added, keep & added.differs(-math.inf)
            if mask:
                keep &= mask.load(row, keys.start + column, inside)
            yield column, score, keep

    def _span(self, row: Value) -> Span:
        return Span(*(self.operands[name][row].scalar().convert(simd.INT64) for name in ("start", "stop")))

    def _seen_by(self, rows: Span) -> Span:
        start, stop = simd.Variable(self.keys), simd.Variable(simd.constant(0))
        for row in loop(*rows):
            own = self._span(row)
            start.value = where(own.length > 0, simd.lesser(own.start, start.value), start.value)
            stop.value = where(own.length > 0, simd.greater(own.stop, stop.value), stop.value)
        return Span(start.value, stop.value)


def _runs(span: Span, size: int) -> Iterator[Span]:
    for start in loop(span.start, span.stop, size):
        yield Span(start, simd.lesser(start + size, span.stop))

"""One thread's share of an attention call: some queries of one key head, and the keys that they see.

The queries of all the heads in a group are the rows of one matrix, so each key is read once for them all.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxsoftmax._cpu import simd, storage
from jaxsoftmax._cpu.compiler import processor
from jaxsoftmax._cpu.launch import Buffer, Launched, coordinates, numbered_dims
from jaxsoftmax._cpu.matrices import Block
from jaxsoftmax._cpu.simd import Integer, Number, Value, loop, where
from jaxsoftmax._cpu.vectors import Line, cover, positions


class HeadShape(NamedTuple):
    """What a kernel is compiled for. Lengths are not among it."""

    dtype: np.dtype
    features: int
    group: int
    """How many query heads share a key head."""
    narrow: frozenset[str]
    """The operands that are broadcast along their last axis."""


class AttentionSizes(NamedTuple):
    batch: tuple[Number, ...]
    key_heads: Number
    parts: Number
    """Into how many runs a key head's rows are cut. Each is a task."""
    rows: Number
    part_rows: Number
    keys: Number
    scale_bits: Number


class Span(NamedTuple):
    start: Value
    stop: Value

    @property
    def length(self) -> Value:
        return self.stop - self.start


@dataclasses.dataclass(frozen=True)
class HeadMatrix:
    """An operand or result, as a matrix with a row for each query or key of the task's head."""

    first: Line
    group: int
    """How many consecutive rows belong to one position."""
    position_stride: Value
    group_stride: Value
    is_narrow: bool

    def __getitem__(self, row: Integer) -> Line:
        position, member = row // self.group, row % self.group
        return self.first.advanced(position * self.position_stride + member * self.group_stride)

    def load(self, row: Value, column: Value, mask: Value | None) -> Value:
        return self[row].splat() if self.is_narrow else self[row].load(column, mask)


class Task:
    def __init__(self, head: HeadShape, call: Launched[AttentionSizes], number: Value):
        self.head, self.lanes, sizes = head, processor().lanes(head.dtype), call.sizes
        number = call.tasks.total - 1 - number  # Causal attention's last rows take longest, so they go first.
        batch = numbered_dims("b", sizes.batch)
        place = coordinates(number, batch | {"k": sizes.key_heads, "part": sizes.parts})
        first_row = place["part"] * sizes.part_rows
        self.rows = Span(first_row, simd.lesser(first_row + sizes.part_rows, sizes.rows))
        self.keys = sizes.keys
        scale = sizes.scale_bits.reinterpret(simd.FLOAT64).convert(storage.STORED_AS[head.dtype])
        self.scale = scale.splat(self.lanes)

        def locate(name: str, buffer: Buffer) -> HeadMatrix:
            group, position = (head.group, "t") if "t" in buffer.strides else (1, "s")
            strides = buffer.strides[position], buffer.strides["g"]
            return HeadMatrix(buffer.at(place, self.lanes), group, *strides, name in head.narrow)

        self.operands = {name: locate(name, x) for name, x in call.inputs.items()}
        self.results = {name: locate(name, x) for name, x in call.outputs.items()}

    def block(self, rows: int, columns: int) -> Block:
        return Block.allocate(rows, columns, self.head.dtype)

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

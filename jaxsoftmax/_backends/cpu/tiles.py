"""Finds a tile's data in memory."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxsoftmax._backends.cpu import simd, storage, workspace
from jaxsoftmax._backends.cpu.layouts import MAX_TILE_BYTES, Layout, group
from jaxsoftmax._backends.cpu.plan import Access, Kernel, Sizes
from jaxsoftmax._backends.cpu.simd import Integer, Value
from jaxsoftmax._backends.cpu.target import CACHE_LINE
from jaxsoftmax._backends.cpu.vectors import Line, first_lanes, positions
from jaxsoftmax._backends.cpu.xla_ffi import Frame

PREFETCH_DISTANCE = 1024  # Entries of a tile.


@dataclasses.dataclass(frozen=True)
class Stream:
    """An array as seen from a tile's first entry. Strides count elements."""

    access: Access
    start: Value
    entry_stride: Integer
    row_stride: Integer
    width: int = 0
    """As in `Kernel`. If it is not 0, `row_stride` is the distance between blocks."""
    last_block: Integer = 0
    padded: bool = False
    """Whether it is scratch memory that ends on a whole vector, and so needs no masks."""

    @classmethod
    def per_row(cls, dtype: np.dtype, start: Value) -> "Stream":
        return cls(Access(dtype, along=False, across=True), start, 0, 1, padded=True)

    @classmethod
    def in_workspace(cls, dtype: np.dtype, kernel: Kernel) -> "Stream":
        """Room for one value for each row of a tile. Padding keeps such streams in different cache sets."""
        size = MAX_TILE_BYTES // kernel.dtype.itemsize * dtype.itemsize
        return cls.per_row(dtype, workspace.buffer(size + CACHE_LINE))

    def line(self, row: Integer, entry: Integer, lanes: int) -> Line:
        return Line(self.start, self.access.dtype, lanes).advanced(
            row * self.row_stride + entry * self.entry_stride
        )


@dataclasses.dataclass(frozen=True)
class Place:
    """One vector's worth of a tile. Its lanes go along a row, or else across rows."""

    row: Integer
    entry: Integer
    lanes: int
    along: bool = False
    mask: Value | None = None
    """The lanes that are inside the tile, if not all are."""

    def load(self, stream: Stream) -> Value:
        (line, mask), *others = self._pieces(stream)
        if not (stream.access.along if self.along else stream.access.across):
            return line.splat()
        value = line.load(0, mask)
        for line, mask in others:
            value = simd.where(mask, line.load(0, mask), value)
        return value

    def store(self, stream: Stream, value: Value) -> None:
        for line, mask in self._pieces(stream):
            line.store(0, value, mask)

    def prefetch(self, stream: Stream, rows: Integer = 0, entries: Integer = 0) -> None:
        stream.line(self.row + rows, self.entry + entries, self.lanes).prefetch(1)

    def prefetch_next_blocks(self, stream: Stream, length: Integer) -> None:
        """Small blocks lie end to end, so each place in a tile can fetch one vector of the next tile."""
        position = self.row * length + self.entry * self.lanes
        stream.line(stream.last_block + 1, 0, self.lanes).advanced(position).prefetch(1)

    def _pieces(self, stream: Stream) -> Iterator[tuple[Line, Any]]:
        """Each run of memory that the vector covers, placed to meet its own lanes, and their mask."""
        if not stream.width:
            yield stream.line(self.row, self.entry, self.lanes), None if stream.padded else self.mask
            return
        rows, blocks = group(stream.width, self.lanes)
        first = simd.integer(_block_of(self.row // rows * rows, stream.width, self.lanes))
        skipped = self.row % rows if rows > self.lanes else 0
        for block in range(blocks):
            start = skipped - block * stream.width
            own = (positions(start, self.lanes) >= 0) & (positions(start, self.lanes) < stream.width)
            # An access to unmapped memory takes hundreds of cycles, even with every lane masked.
            inside = simd.lesser(first + block, stream.last_block)
            line = stream.line(inside, self.entry, self.lanes).advanced(start)
            yield line, own if self.mask is None else own & self.mask

    @property
    def index(self) -> Value:
        if self.along:
            return positions(self.entry, self.lanes)
        return simd.integer(self.entry).convert(simd.INT32).splat(self.lanes)


def row_places(rows: Value, lanes: int) -> Iterator[Place]:
    """Covers values that belong to whole rows."""
    for row in simd.loop(0, rows, lanes):
        yield Place(row, 0, lanes, mask=first_lanes(rows - row, lanes))


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: Value
    streams: Sequence[Stream]
    """The operands, then the results."""


def _block_of(row: Integer, width: int, lanes: int) -> Integer:
    rows, blocks = group(width, lanes)
    return row // rows * blocks + row % rows // width


def coordinates(number: Value, extents: Sequence[Value]) -> list[Value]:
    """`np.unravel_index`."""
    if not extents:
        return []
    return [*coordinates(number // extents[-1], extents[:-1]), number % extents[-1]]


def locate(kernel: Kernel, frame: Frame, arrays: Sequence[Value], tile: Value) -> Tile:
    sizes, rest = frame.numbers(Sizes)
    extents = list(itertools.islice(rest, kernel.outer_rank))
    per_run = (sizes.rows + sizes.tile_rows - 1) // sizes.tile_rows
    *outer, position = coordinates(tile, [*extents, per_run]) if extents else [tile]
    first_row = position * sizes.tile_rows
    rows = simd.lesser(sizes.rows - first_row, sizes.tile_rows)
    first_step, last_step = (
        _block_of(row, kernel.width, kernel.lanes) if kernel.width else row for row in (first_row, rows - 1)
    )

    streams = []
    for access, array in zip(kernel.arrays, arrays, strict=True):
        entry_stride: Integer = next(rest)
        row_stride: Integer = next(rest)
        start = first_step * row_stride + sum(coordinate * next(rest) for coordinate in outer)
        # Strides that the layout fixes are made constants, which simplifies the addressing.
        if not access.along or kernel.layout != Layout.ACROSS:
            entry_stride = int(access.along)
        width = kernel.width * access.across
        if not width and (not access.across or not access.along or kernel.layout == Layout.ACROSS):
            row_stride = int(access.across)
        first = simd.offset(array, start, storage.STORED_AS[access.dtype])
        streams.append(Stream(access, first, entry_stride, row_stride, width, last_step))
    return Tile(rows, streams)

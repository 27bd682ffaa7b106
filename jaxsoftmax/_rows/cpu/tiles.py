"""Finds a tile's data in memory."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxsoftmax._cpu import simd, workspace
from jaxsoftmax._cpu.compiler import CACHE_LINE
from jaxsoftmax._cpu.launch import Launched, coordinates, numbered_dims
from jaxsoftmax._cpu.simd import Integer, Value
from jaxsoftmax._cpu.vectors import Line, first_lanes, positions
from jaxsoftmax._rows.cpu.layouts import MAX_TILE_BYTES, Layout
from jaxsoftmax._rows.cpu.plan import Access, TileSizes, Variant

PREFETCH_DISTANCE = 1024  # Entries of a tile.


class Blocks(NamedTuple):
    """The small blocks that a tile holds, in groups as `layouts.group` makes them."""

    width: Value
    group_rows: Value
    group_blocks: int
    last: Integer = 0

    def holding(self, row: Value) -> Value:
        return row // self.group_rows * self.group_blocks + row % self.group_rows // self.width

    def group_of(self, row: Integer) -> Value:
        """For a row of the tile. With so few rows a product is exact, and is much faster than a division."""
        return (row * (simd.constant(2**32) // self.group_rows + 1)) >> 32


@dataclasses.dataclass(frozen=True)
class Stream:
    """An array as seen from a tile's first entry. Strides count elements."""

    access: Access
    start: Value
    entry_stride: Integer
    row_stride: Integer
    blocks: Blocks | None = None
    """If there are any, `row_stride` is the distance between them."""
    padded: bool = False
    """Whether it is scratch memory that ends on a whole vector, and so needs no masks."""

    @classmethod
    def per_row(cls, dtype: np.dtype, start: Value) -> "Stream":
        return cls(Access(dtype, along=False, across=True), start, 0, 1, padded=True)

    @classmethod
    def in_workspace(cls, dtype: np.dtype, variant: Variant) -> "Stream":
        """Room for one value for each row of a tile. Padding keeps such streams in different cache sets."""
        size = MAX_TILE_BYTES // variant.dtype.itemsize * dtype.itemsize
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
            assert mask is not None
            value = simd.where(mask, line.load(0, mask), value)
        return value

    def store(self, stream: Stream, value: Value) -> None:
        for line, mask in self._pieces(stream):
            line.store(0, value, mask)

    def prefetch(self, stream: Stream, rows: Integer = 0, entries: Integer = 0) -> None:
        stream.line(self.row + rows, self.entry + entries, self.lanes).prefetch(1)

    def prefetch_next_blocks(self, stream: Stream, length: Integer) -> None:
        """Small blocks lie end to end, so each place in a tile can fetch one vector of the next tile."""
        assert stream.blocks is not None
        position = self.row * length + self.entry * self.lanes
        stream.line(stream.blocks.last + 1, 0, self.lanes).advanced(position).prefetch(1)

    def _pieces(self, stream: Stream) -> Iterator[tuple[Line, Value | None]]:
        """Each run of memory that the vector covers, placed to meet its own lanes, and their mask."""
        if (blocks := stream.blocks) is None:
            yield stream.line(self.row, self.entry, self.lanes), None if stream.padded else self.mask
            return
        group, width = blocks.group_of(self.row), blocks.width.convert(simd.INT32).splat(self.lanes)
        skipped = self.row - group * blocks.group_rows if blocks.group_blocks == 1 else 0
        for block in range(blocks.group_blocks):
            start = skipped - block * blocks.width
            own = (positions(start, self.lanes) >= 0) & (positions(start, self.lanes) < width)
            # An access to unmapped memory takes hundreds of cycles, even with every lane masked.
            inside = simd.lesser(group * blocks.group_blocks + block, blocks.last)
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


def locate(variant: Variant, call: Launched[TileSizes], tile: Value) -> Tile:
    sizes, lanes = call.sizes, variant.lanes
    outer = numbered_dims("outer", sizes.outer)
    place = coordinates(tile, outer | {"row": simd.ceil_divide(sizes.rows, sizes.tile_rows)})
    place["row"] *= sizes.tile_rows
    rows, blocks = simd.lesser(sizes.rows - place["row"], sizes.tile_rows), None
    if variant.group_blocks:
        group_rows = simd.round_up(sizes.width, lanes) if variant.group_blocks == 1 else simd.constant(lanes)
        blocks = Blocks(sizes.width, group_rows, variant.group_blocks)
        place["row"], blocks = blocks.holding(place["row"]), blocks._replace(last=blocks.holding(rows - 1))

    streams = []
    for access, array in zip(variant.arrays, (*call.inputs, *call.outputs), strict=True):
        entry_stride, row_stride = array.strides["entry"], array.strides["row"]
        # Strides that the layout fixes are made constants, which simplifies the addressing.
        if not access.along or variant.layout != Layout.ACROSS:
            entry_stride = int(access.along)
        elif variant.folded:
            entry_stride *= sizes.rows // sizes.true_rows
        own_blocks = blocks if access.across else None
        if not own_blocks and (not access.across or not access.along or variant.layout == Layout.ACROSS):
            row_stride = int(access.across)
        streams.append(Stream(access, array.at(place).start, entry_stride, row_stride, own_blocks))
    return Tile(rows, streams)

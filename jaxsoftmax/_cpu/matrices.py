"""Matrices in a kernel's memory: how to copy, transpose and multiply them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from jaxsoftmax._cpu import simd, storage, workspace
from jaxsoftmax._cpu.compiler import processor
from jaxsoftmax._cpu.simd import Integer, Value, loop
from jaxsoftmax._cpu.vectors import Line

ROWS_AHEAD = 24
"""How far ahead to fetch keys and values. A head's rows lie too far apart for the processor to foresee."""


class Matrix(Protocol):
    def __getitem__(self, row: Integer) -> Line: ...


@dataclasses.dataclass(frozen=True)
class Block:
    """A matrix in the workspace, whose rows are padded to whole vectors."""

    first: Line
    row_stride: int
    column_stride: int = 1

    @classmethod
    def allocate(cls, rows: int, columns: int, dtype: np.dtype) -> "Block":
        lanes = processor().lanes(dtype)
        vectors = -(-columns // lanes)
        # An odd stride spreads a column of a wide block over all the sets of the cache.
        stride = (vectors | 1 if vectors > 4 else vectors) * lanes
        return cls(Line(workspace.buffer(rows * stride * dtype.itemsize), dtype, lanes), stride)

    def __getitem__(self, row: Integer) -> Line:
        return self.at(row, 0).first

    def at(self, row: Integer, column: Integer) -> "Block":
        """The part from this row and column on."""
        return dataclasses.replace(
            self, first=self.first.advanced(row * self.row_stride + column * self.column_stride)
        )

    @property
    def T(self) -> "Block":
        """The transpose, as a view that can only be the left factor of a product."""
        return Block(self.first, self.column_stride, self.row_stride)


def columns(count: int, lanes: int) -> Iterator[tuple[int, Value | None]]:
    """Covers a row of known length with vectors: where each starts, and its mask if it is not whole."""
    for column in range(0, count, lanes):
        inside = [column + lane < count for lane in range(lanes)]
        yield column, None if all(inside) else simd.constant(inside, simd.BOOL, lanes)


def clear(target: Line, count: int) -> None:
    for column, mask in columns(count, target.lanes):
        target.store(column, 0, mask)


def copy(source: Line, target: Line, count: int) -> None:
    for column, mask in columns(count, target.lanes):
        target.store(column, source.load(column, mask))


def copy_finite(source: Line, target: Line, count: int) -> Value:
    """Copies with zeros for NaN and infinities, and returns whether there were none."""
    clean = simd.constant(True, simd.BOOL, target.lanes)
    for column, mask in columns(count, target.lanes):
        entries = source.load(column, mask)
        finite = abs(entries) < math.inf
        target.store(column, simd.where(finite, entries, 0))
        clean &= finite
    return ~simd.any_lane(~clean)


def transpose(source: Matrix, first: Value, rows: Value, count: int, target: Block) -> None:
    """Makes columns of `rows` rows from `first` on. The last is repeated to fill a vector."""
    lanes = target.first.lanes
    for row in loop(0, rows, lanes):
        lines = [source[first + simd.lesser(row + i, rows - 1)] for i in range(lanes)]
        for i in range(lanes):
            source[first + row + ROWS_AHEAD + i].prefetch(count)
        for column, mask in columns(count, lanes):
            square = _transposed([line.load(column, mask) for line in lines])
            for i, vector in enumerate(square[: count - column]):
                target[column + i].store(row, vector)


def _transposed(square: list[Value]) -> list[Value]:
    """Interleaving the two halves of a square's rows, once for each bit of its size, transposes it."""
    size, half = len(square), len(square) // 2
    zips = [[start + lane // 2 + size * (lane % 2) for lane in range(size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        square = [simd.shuffle(square[i::half], picks) for i in range(half) for picks in zips]
    return square


def multiply(
    left: Block, right: Block, target: Block, rows: Value, depth: Integer, width: Integer, *, add: bool
) -> None:
    """Sets `target` to `left @ right`, or adds that to it, in tiles that fill the registers."""
    lanes = target.first.lanes
    widest = 4 if processor().vector_bytes == 64 else 2
    for vector, vectors in _pieces((width + lanes - 1) // lanes, (widest, 1)):
        for row, height in _pieces(rows, (6, 2, 1)):
            corner = vector * lanes
            _multiply_tile(
                left.at(row, 0), right.at(0, corner), target.at(row, corner), height, depth, vectors, add
            )


def _pieces(count: Integer, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Covers `count` items with pieces of falling sizes. A known count ends with one piece that fits."""
    done: Integer = 0
    for size in (sizes[0], count % sizes[0]) if isinstance(count, int) else sizes:
        end = count - (count - done) % max(size, 1)
        if size and not (isinstance(end, int) and end == done):
            yield from ((start, size) for start in loop(done, end, size))
        done = end


def _multiply_tile(
    left: Block, right: Block, target: Block, rows: int, depth: Integer, vectors: int, add: bool
) -> None:
    lanes = target.first.lanes
    zero = simd.constant(0, storage.STORED_AS[target.first.dtype], lanes)
    sums = [[simd.Variable(zero) for _ in range(vectors)] for _ in range(rows)]
    for step in loop(0, depth):
        line, column = right[step], left.at(0, step)
        entries = [line.load(vector * lanes) for vector in range(vectors)]
        for row, own in enumerate(sums):
            factor = column[row].splat()
            for running, entry in zip(own, entries, strict=True):
                running.value = simd.fma(factor, entry, running.value)
    for row, own in enumerate(sums):
        line = target[row]
        for vector, running in enumerate(own):
            line.store(vector * lanes, running.value + line.load(vector * lanes) if add else running.value)

"""Decides what the lanes of a vector hold, so that few of them are idle whatever the shape."""

import enum
import math
from typing import NamedTuple

from jaxsoftmax._cpu.simd import ceil_divide, round_up

MAX_TILE_BYTES = 4096
"""The size of one value for each of a tile's rows, at most."""

_LONGEST_IN_REGISTERS = 12
_MOST_UNROLLED_VECTORS = 8
_SMALL_TILE = 4096  # Entries; its input and output stay in the first-level cache.
_SMALLEST_LONE_BLOCK = 512  # Entries. With fewer, starting a tile takes longer than its work.
_SMALLEST_FOLDED_BLOCK, _FEWEST_FOLDED_STEPS = 512, 8  # With less, folding costs more than it saves.


class Layout(enum.Enum):
    ALONG = "a vector holds neighbouring entries of one row"
    ACROSS = "a vector holds one entry of neighbouring rows, which lie side by side in memory"
    INTERLEAVED = "as ACROSS, for rows so short that they are transposed in registers"


class Tiling(NamedTuple):
    """Rows as a kernel counts them. Rows that lie side by side in memory make a *block*."""

    layout: Layout
    length: int
    rows: int
    tile_rows: int
    unrolled: int = 0
    """How many vectors make a row, if few enough to need no loop. Otherwise 0."""
    width: int = 0
    """If a tile holds many small blocks, how many rows make one. Otherwise 0.

    A vector then holds as many blocks as fit. Its spare lanes count as rows that are never stored.
    """
    folds: int = 1
    """How many consecutive entries of a long, narrow block count as one entry of that many more rows."""


def contiguous(length: int, rows: int, lanes: int, itemsize: int) -> Tiling:
    """For rows that lie end to end."""
    most_rows = min(MAX_TILE_BYTES // itemsize, rows)
    if length <= _LONGEST_IN_REGISTERS and length < lanes:
        return Tiling(Layout.INTERLEAVED, length, rows, most_rows, length)
    vectors, fitting = ceil_divide(length, lanes), max(_SMALL_TILE // length, 1)
    tile_rows = min(fitting // lanes * lanes or fitting, most_rows)
    return Tiling(Layout.ALONG, length, rows, tile_rows, vectors * (vectors <= _MOST_UNROLLED_VECTORS))


def side_by_side(length: int, width: int, blocks: int, lanes: int, itemsize: int, may_fold: bool) -> Tiling:
    """For blocks of `width` rows, of which a tile may take up to `blocks`."""
    most_rows, folds = MAX_TILE_BYTES // itemsize, lanes // math.gcd(width, lanes)
    folds *= 2 if width * folds == lanes else 1  # One vector's running sum would wait for itself.
    is_long = length >= _FEWEST_FOLDED_STEPS * folds and length * width >= _SMALLEST_FOLDED_BLOCK
    if may_fold and is_long and folds > 1 and width * lanes <= most_rows:
        return Tiling(Layout.ACROSS, ceil_divide(length, folds), width * folds, width * folds, folds=folds)
    unrolled = length * (length <= _LONGEST_IN_REGISTERS)
    if blocks > 1 and (width <= lanes or length * width < _SMALLEST_LONE_BLOCK):
        group_rows, group_blocks = group(width, lanes)
        groups, blocks_left = divmod(blocks, group_blocks)
        rows = groups * group_rows + blocks_left * width
        fitting = max(min(_SMALL_TILE // length, most_rows) // group_rows, 1)
        return Tiling(Layout.ACROSS, length, rows, min(fitting * group_rows, rows), unrolled, width)
    # Tiles are as wide as they can be, because memory is fastest in long runs.
    even = round_up(ceil_divide(width, ceil_divide(width, most_rows)), lanes)
    return Tiling(Layout.ACROSS, length, width, min(even, width), unrolled)


def group(width: int, lanes: int) -> tuple[int, int]:
    """Small blocks come in groups that fill whole vectors. These are a group's rows and its blocks."""
    return round_up(width, lanes), max(lanes // width, 1)

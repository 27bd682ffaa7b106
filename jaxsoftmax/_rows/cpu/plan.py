"""Decides how a call's rows are cut into tiles and tasks, and which kernel that takes.

A tile is a run of neighbouring rows that one thread takes through every pass while it is in cache.
Nothing here depends on the number of threads, so neither does the order of any sum.
"""

import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxsoftmax._core.dims import ArrayType
from jaxsoftmax._core.expressions import ancestors
from jaxsoftmax._cpu.compiler import CACHE_LINE, processor
from jaxsoftmax._cpu.launch import Tasks
from jaxsoftmax._cpu.pages import HUGE_PAGE
from jaxsoftmax._cpu.simd import Number, ceil_divide, round_up
from jaxsoftmax._rows.call import RowCall, joint_shape
from jaxsoftmax._rows.cpu import layouts
from jaxsoftmax._rows.cpu.layouts import Layout
from jaxsoftmax._rows.schedule import Schedule, schedule

_CHUNK = 2**15  # Entries that are worth a task of their own.
_SHORTEST_CHUNK = 128  # Keeps partial results far smaller than the input.
_MOST_CHUNKS = 64
_LARGEST_CACHED_TILE = 2**21
_ENTRIES_PER_THREAD = 24_000  # Less work than this is done before a sleeping thread has woken.
_SMALLEST_CLAIM, _LARGEST_CLAIM = 2**13, 2**17  # Entries that a thread takes at a time.
WORKSPACE_TILE = 2**13


class Reach(enum.Enum):
    """The smallest place that a tile fits in."""

    WORKSPACE = enum.auto()
    CACHE = enum.auto()
    MEMORY = enum.auto()


class Access(NamedTuple):
    """How a kernel sees an operand or a result."""

    dtype: np.dtype
    along: bool
    """Whether it varies along a row."""
    across: bool
    """Whether it varies among the rows of a tile."""

    @property
    def is_full(self) -> bool:
        return self.along and self.across


@dataclasses.dataclass(frozen=True)
class Variant:
    """All that a kernel's code depends on. Sizes are left to run time, so new shapes reuse it."""

    name: str
    schedule: Schedule
    reduces: bool
    precise: bool
    dtype: np.dtype
    lanes: int
    layout: Layout
    arrays: tuple[Access, ...]
    """The operands, then the results."""
    unrolled: int
    folded: bool
    """These two are explained in `layouts.Tiling`."""
    group_blocks: int
    """If a tile holds many small blocks, how many make a group (see `layouts.group`). Otherwise 0."""
    chunked: bool
    """Whether rows are cut into chunks that threads can share."""
    reach: Reach
    in_place: bool
    """Whether the result is written over an operand."""

    @property
    def passes(self) -> int:
        return len(self.schedule.stages) + 1

    @property
    def reductions(self) -> int:
        return sum(map(len, self.schedule.stages))


class TileSizes(NamedTuple):
    """What a kernel reads at run time."""

    length: Number
    rows: Number
    """The extent of the dimension that tiles run along."""
    true_rows: Number
    """`rows`, before any folding."""
    last_rows: Number
    """How many folded rows have a last entry."""
    tile_rows: Number
    chunk_length: Number
    chunks: Number
    width: Number
    """As in `layouts.Tiling`."""
    outer: tuple[Number, ...]
    """The extents of the batch dimensions besides the one that tiles run along."""


class TilePlan(NamedTuple):
    variant: Variant
    tasks: Tasks
    """One for each tile."""
    sizes: TileSizes
    array_dims: list[dict[str, int]]
    """The dimensions of each operand and result: "entry", "row", "outer0" and so on."""

    @property
    def scratch_bytes(self) -> int:
        return self.tasks.total * tile_scratch_bytes(self.variant, self.sizes) if self.variant.chunked else 0


class Dimension(NamedTuple):
    size: int
    in_row: bool
    varies: tuple[bool, ...]
    """For each array, whether it has this dimension or is broadcast over it."""
    first_axis: int = 0


def dimensions(call: RowCall, shapes: Sequence[tuple[int, ...]]) -> list[Dimension]:
    """The dimensions longer than 1, with neighbours merged wherever every array allows it."""
    shape = np.broadcast_shapes(*shapes)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    runs = itertools.groupby(axes, lambda axis: (axis in call.axes, tuple(s[axis] > 1 for s in shapes)))
    listed = [(key, list(run)) for key, run in runs]
    return [Dimension(math.prod(shape[axis] for axis in run), *key, run[0]) for key, run in listed]


def plan_tiles(call: RowCall, operands: Sequence[ArrayType]) -> TilePlan:
    """Plans a call whose rows make at most one of `dimensions`."""
    shape = joint_shape(operands)
    shapes = [x.shape for x in operands] + [call.result_shape(shape)] * len(call.result_dtypes)
    dtypes = [*(x.dtype for x in operands), *call.result_dtypes]
    dims = dimensions(call, shapes)
    absent = (False,) * len(shapes)
    if all(d.in_row for d in dims):
        dims.insert(0, Dimension(1, False, absent))
    if not any(d.in_row for d in dims):
        dims.append(Dimension(1, True, absent))
    (row,) = (i for i, d in enumerate(dims) if d.in_row)
    *outer, tiled = (i for i, d in enumerate(dims) if not d.in_row)
    arrays, work = tuple(map(Access, dtypes, dims[row].varies, dims[tiled].varies)), schedule(call, operands)

    itemsize, lanes = call.compute_dtype.itemsize, processor().lanes(call.compute_dtype)
    if row > tiled:
        tiling = layouts.contiguous(dims[row].size, dims[tiled].size, lanes, itemsize)
    else:
        blocks = _blocks_to_join(dims[outer[-1]], dims[tiled], lanes) if outer else 1
        shape_of_blocks = dims[row].size, dims[tiled].size, blocks
        tiling = layouts.side_by_side(*shape_of_blocks, lanes, itemsize, _may_fold(arrays, work))
    layout, length, rows, tile_rows, unrolled, width, folds = tiling
    tiled = outer.pop() if width else tiled

    tiles = math.prod(dims[i].size for i in outer) * ceil_divide(rows, tile_rows)
    tile = tile_rows * length
    chunk_length = round_up(ceil_divide(length, _chunks(layout, length, tile, tiles)), 4 * lanes)
    result_bytes = math.prod(shapes[-1]) * dtypes[-1].itemsize
    claim = min(max(math.prod(shape) // 32, _SMALLEST_CLAIM), _LARGEST_CLAIM)
    if result_bytes >= 8 * HUGE_PAGE:  # Threads that fault in the same huge page would each clear it.
        claim = HUGE_PAGE // dtypes[-1].itemsize
    sizes = TileSizes(
        length=length,
        rows=rows,
        true_rows=rows // folds,
        last_rows=((dims[row].size - 1) % folds + 1) * rows // folds,
        tile_rows=tile_rows,
        chunk_length=chunk_length,
        chunks=ceil_divide(length, chunk_length),
        width=width,
        outer=tuple(dims[i].size for i in outer),
    )
    reach = Reach.CACHE if tile <= _LARGEST_CACHED_TILE else Reach.MEMORY
    if layout == Layout.ALONG and tile_rows * round_up(length, lanes) <= WORKSPACE_TILE:
        reach = Reach.WORKSPACE
    variant = Variant(
        name=call.name,
        schedule=work,
        reduces=call.reduces,
        precise=call.precise,
        dtype=call.compute_dtype,
        lanes=lanes,
        layout=layout,
        arrays=arrays,
        unrolled=unrolled,
        folded=folds > 1,
        group_blocks=layouts.group(width, lanes)[1] if width else 0,
        chunked=sizes.chunks > 1,
        reach=reach,
        in_place=call.overwritten is not None,
    )
    names = {row: "entry", tiled: "row"} | {i: f"outer{number}" for number, i in enumerate(outer)}
    array_dims = [
        {names.get(i, "row in block"): d.size if d.varies[array] else 1 for i, d in enumerate(dims)}
        for array in range(len(shapes))
    ]
    tasks = Tasks(tiles, max(1, math.prod(shape) // _ENTRIES_PER_THREAD), max(1, claim // tile))
    return TilePlan(variant, tasks, sizes, array_dims)


def _blocks_to_join(blocks: Dimension, rows: Dimension, lanes: int) -> int:
    """A tile of several blocks masks every access, and needs whatever varies by block to vary by row."""
    is_worth_masks = rows.size <= lanes or processor().has_masks
    return blocks.size if is_worth_masks and all(map(operator.le, blocks.varies, rows.varies)) else 1


def _may_fold(arrays: Sequence[Access], work: Schedule) -> bool:
    """Folded rows are at different entries, so nothing may depend on the entry alone."""
    uses_index = any(node.operation == "row_index" for node in ancestors(work.results))
    return not uses_index and all(x.across or not x.along for x in arrays)


def _chunks(layout: Layout, length: int, tile: int, tiles: int) -> int:
    """How many pieces to cut rows into: an even number, so that two threads finish together."""
    if layout == Layout.ACROSS and tiles >= _MOST_CHUNKS:
        return 1  # There is work enough for all, and wide tiles have large partial results.
    return min(tile // _CHUNK, length // _SHORTEST_CHUNK, _MOST_CHUNKS) // 2 * 2 or 1


def partial_bytes(variant: Variant, sizes: TileSizes) -> Number:
    """The room for one chunk's share of one reduction."""
    return round_up(sizes.tile_rows * variant.dtype.itemsize, CACHE_LINE)


def tile_scratch_bytes(variant: Variant, sizes: TileSizes) -> Number:
    """A chunked tile has a count of its finished tasks, then every chunk's share of every reduction."""
    return CACHE_LINE + partial_bytes(variant, sizes) * sizes.chunks * variant.reductions

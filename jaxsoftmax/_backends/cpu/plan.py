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
from typing import Any, NamedTuple

import numpy as np

from jaxsoftmax._backends.cpu import layouts
from jaxsoftmax._backends.cpu.layouts import Layout, ceil_divide, round_up
from jaxsoftmax._backends.cpu.pages import HUGE_PAGE
from jaxsoftmax._backends.cpu.target import CACHE_LINE, processor
from jaxsoftmax._backends.interface import RowCall, joint_shape
from jaxsoftmax._backends.schedule import Schedule, ancestors, schedule

_SEGMENT = 2**15  # Entries that are worth a task of their own.
_SHORTEST_SEGMENT = 128  # Keeps partial results far smaller than the input.
_MOST_SEGMENTS = 64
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
class Kernel:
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
    outer_rank: int
    """How many batch dimensions there are besides the one that tiles run along."""
    unrolled: int
    width: int
    folded: bool
    """These three are explained in `layouts.Tiling`."""
    segmented: bool
    """Whether rows are cut into segments that threads can share."""
    reach: Reach
    in_place: bool
    """Whether the result is written over an operand."""

    @property
    def passes(self) -> int:
        return len(self.schedule.stages) + 1

    @property
    def reductions(self) -> int:
        return sum(map(len, self.schedule.stages))


class Sizes(NamedTuple):
    """What a kernel reads at run time."""

    length: Any
    rows: Any
    """The extent of the dimension that tiles run along."""
    true_rows: Any
    """`rows`, before any folding."""
    last_rows: Any
    """How many folded rows have a last entry."""
    tile_rows: Any
    tiles: Any
    segment_length: Any
    segments: Any
    tiles_per_claim: Any
    most_threads: Any
    result_bytes: Any


class Plan(NamedTuple):
    kernel: Kernel
    sizes: Sizes
    numbers: np.ndarray
    """`sizes`, then the outer dimensions and each array's strides."""

    @property
    def scratch_bytes(self) -> int:
        return self.sizes.tiles * tile_scratch_bytes(self.kernel, self.sizes) if self.kernel.segmented else 0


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


def plan(call: RowCall, operands: Sequence[Any]) -> Plan:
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
    segment_length = round_up(ceil_divide(length, _segments(layout, length, tile, tiles)), 4 * lanes)
    result_bytes = math.prod(shapes[-1]) * dtypes[-1].itemsize
    claim = min(max(math.prod(shape) // 32, _SMALLEST_CLAIM), _LARGEST_CLAIM)
    if result_bytes >= 8 * HUGE_PAGE:  # Threads that fault in the same huge page would each clear it.
        claim = HUGE_PAGE // dtypes[-1].itemsize
    sizes = Sizes(
        length=length,
        rows=rows,
        true_rows=rows // folds,
        last_rows=((dims[row].size - 1) % folds + 1) * rows // folds,
        tile_rows=tile_rows,
        tiles=tiles,
        segment_length=segment_length,
        segments=ceil_divide(length, segment_length),
        tiles_per_claim=max(1, claim // tile),
        most_threads=max(1, math.prod(shape) // _ENTRIES_PER_THREAD),
        result_bytes=result_bytes,
    )
    reach = Reach.CACHE if tile <= _LARGEST_CACHED_TILE else Reach.MEMORY
    if layout == Layout.ALONG and tile_rows * round_up(length, lanes) <= WORKSPACE_TILE:
        reach = Reach.WORKSPACE
    kernel = Kernel(
        name=call.name,
        schedule=work,
        reduces=call.reduces,
        precise=call.precise,
        dtype=call.compute_dtype,
        lanes=lanes,
        layout=layout,
        arrays=arrays,
        outer_rank=len(outer),
        unrolled=unrolled,
        width=width,
        folded=folds > 1,
        segmented=sizes.segments > 1,
        reach=reach,
        in_place=call.overwritten is not None,
    )
    steps = {row: folds} | dict.fromkeys((tiled, *outer), 1)
    strides = [_stride(dims, i, array) * step for array in range(len(shapes)) for i, step in steps.items()]
    return Plan(kernel, sizes, np.array([*sizes, *(dims[i].size for i in outer), *strides], np.int64))


def _blocks_to_join(blocks: Dimension, rows: Dimension, lanes: int) -> int:
    """A tile of several blocks masks every access, and needs whatever varies by block to vary by row."""
    is_worth_masks = rows.size <= lanes or processor().has_masks
    return blocks.size if is_worth_masks and all(map(operator.le, blocks.varies, rows.varies)) else 1


def _may_fold(arrays: Sequence[Access], work: Schedule) -> bool:
    """Folded rows are at different entries, so nothing may depend on the entry alone."""
    uses_index = any(node.operation == "row_index" for node in ancestors(work.results))
    return not uses_index and all(x.across or not x.along for x in arrays)


def _segments(layout: Layout, length: int, tile: int, tiles: int) -> int:
    """How many pieces to cut rows into: an even number, so that two threads finish together."""
    if layout == Layout.ACROSS and tiles >= _MOST_SEGMENTS:
        return 1  # There is work enough for all, and wide tiles have large partial results.
    return min(tile // _SEGMENT, length // _SHORTEST_SEGMENT, _MOST_SEGMENTS) // 2 * 2 or 1


def partial_bytes(kernel: Kernel, sizes: Sizes) -> Any:
    """The room for one segment's share of one reduction."""
    return round_up(sizes.tile_rows * kernel.dtype.itemsize, CACHE_LINE)


def tile_scratch_bytes(kernel: Kernel, sizes: Sizes) -> Any:
    """A segmented tile has a count of its finished tasks, then every segment's share of every reduction."""
    return CACHE_LINE + partial_bytes(kernel, sizes) * sizes.segments * kernel.reductions


def _stride(dims: Sequence[Dimension], dimension: int, array: int) -> int:
    return dims[dimension].varies[array] * math.prod(d.size for d in dims[dimension + 1 :] if d.varies[array])

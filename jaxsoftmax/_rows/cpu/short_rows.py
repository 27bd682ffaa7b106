"""Rows of a few entries: a row to a lane, with the whole formula in registers."""

from collections.abc import Sequence

from jaxsoftmax._core.expressions import REDUCTIONS, Node, ancestors
from jaxsoftmax._cpu import elementwise, simd, storage
from jaxsoftmax._cpu.compiler import processor
from jaxsoftmax._cpu.simd import Value, round_up
from jaxsoftmax._cpu.vectors import cover_short, first_lanes
from jaxsoftmax._rows.cpu.layouts import Layout
from jaxsoftmax._rows.cpu.plan import Variant
from jaxsoftmax._rows.cpu.reductions import Reducer
from jaxsoftmax._rows.cpu.tiles import PREFETCH_DISTANCE, Place, Stream, Tile

_MOST_GROUPS, _MOST_VECTORS = 4, 16  # In a bundle: enough to keep the processor busy.


def run_in_registers(variant: Variant, tile: Tile) -> None:
    lanes, length = variant.lanes, variant.unrolled
    groups = max(1, min(_MOST_GROUPS, _MOST_VECTORS // length)) if processor().has_masks else 1
    group = _InterleavedGroup if variant.layout == Layout.INTERLEAVED else _Group
    for first, mask in cover_short(0, tile.rows, groups * lanes):
        rows = [first + i * lanes for i in range(groups)]
        _run_groups(variant, tile, [group(row, mask and tile.rows - row, variant) for row in rows])


def _run_groups(variant: Variant, tile: Tile, groups: Sequence["_Group"]) -> None:
    """A value is a bundle with a vector for each group, and if it varies along rows, for each position."""
    length, lanes, results = variant.unrolled, variant.lanes, variant.schedule.results

    def columns(value: Value, group: int) -> list[Value]:
        parts = value.parts
        return [parts[(entry * len(groups) + group) % len(parts)] for entry in range(length)]

    values: dict[Node, Value] = {}
    for node in ancestors(results):
        inputs = [values[x] for x in node.inputs]
        if node.operation == "operand":
            loaded = [group.load(tile.streams[node.detail]) for group in groups]
            values[node] = simd.bundle([part for column in zip(*loaded, strict=True) for part in column])
        elif node.operation == "row_index":
            values[node] = simd.bundle(
                [simd.constant(i, simd.INT32, lanes) for i in range(length) for _ in groups]
            )
        elif node.operation in REDUCTIONS:
            values[node] = simd.bundle(
                [Reducer(node, lanes).tree(columns(inputs[0], g)) for g in range(len(groups))]
            )
        else:
            values[node] = elementwise.apply(node, inputs, lanes, variant.precise)
    for node, stream in zip(results, tile.streams[-len(results) :], strict=True):
        for g, group in enumerate(groups):
            group.store(stream, columns(values[node], g))


class _Group:
    """As many rows as a vector has lanes, side by side in memory."""

    def __init__(self, row: Value, rows_left: Value | None, variant: Variant):
        self.length, lanes = variant.unrolled, variant.lanes
        mask = rows_left and first_lanes(rows_left, lanes)
        self.entries = [Place(row, entry, lanes, mask=mask) for entry in range(self.length)]

    def load(self, stream: Stream) -> list[Value]:
        return [place.load(stream) for place in self._visit(stream)]

    def store(self, stream: Stream, columns: Sequence[Value]) -> None:
        for place, value in zip(self._visit(stream), columns, strict=False):
            place.store(stream, value)

    def _visit(self, stream: Stream) -> list[Place]:
        for place in self.entries if stream.access.is_full else ():
            if stream.blocks:
                place.prefetch_next_blocks(stream, self.length)
            else:
                place.prefetch(stream, rows=round_up(PREFETCH_DISTANCE // self.length, place.lanes))
        return self.entries if stream.access.along else self.entries[:1]


class _InterleavedGroup(_Group):
    """Rows that lie end to end, and fill `length` vectors of memory."""

    def __init__(self, row: Value, rows_left: Value | None, variant: Variant):
        super().__init__(row, rows_left, variant)
        lanes = variant.lanes
        self.pieces = [
            Place(row, start, lanes, True, rows_left and first_lanes(rows_left * self.length - start, lanes))
            for start in range(0, self.length * lanes, lanes)
        ]

    def load(self, stream: Stream) -> list[Value]:
        loaded = super().load(stream)
        if not stream.access.is_full:
            return loaded
        if stream.access.dtype == storage.BOOL:  # Shuffling single bits is slow.
            return [x.convert(simd.BOOL) for x in _unzip([x.convert(simd.INT32) for x in loaded])]
        return _unzip(loaded)

    def store(self, stream: Stream, columns: Sequence[Value]) -> None:
        super().store(stream, _zip(columns) if stream.access.is_full else columns)

    def _visit(self, stream: Stream) -> list[Place]:
        if not stream.access.is_full:
            return super()._visit(stream)
        for piece in self.pieces:
            piece.prefetch(stream, entries=PREFETCH_DISTANCE)
        return self.pieces


def _unzip(pieces: Sequence[Value]) -> list[Value]:
    """From rows laid end to end, a vector for each position. Halving first takes fewer shuffles."""
    count, lanes = len(pieces), pieces[0].ir.type.count
    if count % 2 or count == 2:
        return [simd.shuffle(pieces, range(first, count * lanes, count)) for first in range(count)]
    evens, odds = zip(*(_unzip(pieces[i : i + 2]) for i in range(0, count, 2)), strict=True)
    return [column for pair in zip(_unzip(evens), _unzip(odds), strict=True) for column in pair]


def _zip(columns: Sequence[Value]) -> list[Value]:
    """The inverse of `_unzip`."""
    count, lanes = len(columns), columns[0].ir.type.count
    if count % 2 or count == 2:
        picks = [i % count * lanes + i // count for i in range(count * lanes)]
        return [simd.shuffle(columns, picks[start : start + lanes]) for start in range(0, len(picks), lanes)]
    return [
        piece for pair in zip(_zip(columns[::2]), _zip(columns[1::2]), strict=True) for piece in _zip(pair)
    ]

"""Takes a tile through all the passes of a formula."""

import itertools
from collections.abc import Iterable, Sequence

from jaxsoftmax._core.expressions import REDUCTIONS, Node, ancestors
from jaxsoftmax._cpu import elementwise, simd, workspace
from jaxsoftmax._cpu.simd import Integer, Value, loop, round_up
from jaxsoftmax._rows.cpu import folding
from jaxsoftmax._rows.cpu.layouts import Layout
from jaxsoftmax._rows.cpu.plan import WORKSPACE_TILE, Access, Reach, TileSizes, Variant, partial_bytes
from jaxsoftmax._rows.cpu.reductions import Accumulator, Reducer
from jaxsoftmax._rows.cpu.sweeps import UNROLL, Sweep
from jaxsoftmax._rows.cpu.tiles import PREFETCH_DISTANCE, Place, Stream, Tile, row_places

Stores = Sequence[tuple[Node, Stream]]


class Passes:
    """Between passes, values that belong to whole rows are computed for the tile, a row to a lane."""

    def __init__(self, variant: Variant, sizes: TileSizes, tile: Tile):
        self.variant, self.sizes, self.tile = variant, sizes, tile
        self.stages, self.results = variant.schedule.stages, variant.schedule.results
        self.result_streams = tile.streams[-len(self.results) :]
        nodes = ancestors(self.results)
        self.reductions = [node for stage in self.stages for node in stage]
        self.operands = {node: tile.streams[node.detail] for node in nodes if node.operation == "operand"}
        if variant.folded:
            self.operands = {x: folding.repeated(variant, sizes, s) for x, s in self.operands.items()}
        self.indices = {node for node in nodes if node.operation == "row_index"}

        swept = [x for node in nodes if node.per_entry or node.operation in REDUCTIONS for x in node.inputs]
        swept += [] if variant.reduces else self.results
        needed = [node for node in swept if not node.per_entry and node.operation != "constant"]
        self.row_values = {
            node: Stream.in_workspace(node.dtype, variant) for node in (*self.reductions, *needed)
        }
        self.cache = self._cache()
        self.cached, self.cached_in_pass = self._exponential_to_cache() if self.cache else (None, 0)

    def run_all(self) -> None:
        for number in range(self.variant.passes):
            self._compute_row_values(number)
            reductions = self._reductions_of(number)
            self._sweep(number, 0, self.sizes.length, [self.row_values[x] for x in reductions])
            self._unfold(reductions)

    def run_chunk(self, only_pass: Value, chunk: Value, partials: Value) -> None:
        """Does one pass over one chunk. Every chunk must have finished the passes before it."""
        start = chunk * self.sizes.chunk_length
        stop = simd.lesser(start + self.sizes.chunk_length, self.sizes.length)
        for number in range(self.variant.passes):
            with simd.when(only_pass >= number):
                self._compute_row_values(number)
            reductions = self._reductions_of(number)
            with simd.when(only_pass.equals(number)):
                self._sweep(number, start, stop, [self._partial(partials, x, chunk) for x in reductions])
            with simd.when(only_pass > number):
                for node in reductions:
                    self._combine_chunks(partials, node)
                self._unfold(reductions)

    def _unfold(self, reductions: Sequence[Node]) -> None:
        for node in reductions if self.variant.folded else ():
            folding.combine(
                self.sizes, Reducer(node, self.variant.lanes), self.row_values[node], self.variant.lanes
            )

    def _reductions_of(self, number: int) -> Sequence[Node]:
        return self.stages[number] if number < len(self.stages) else ()

    def _wanted_by(self, number: int) -> Sequence[Node]:
        return [node.inputs[0] for node in self._reductions_of(number)] or self.results

    def _cache(self) -> Stream | None:
        """Where an exponential can wait for later passes, if anywhere is cheaper than computing it again."""
        variant, result = self.variant, self.result_streams[0]
        if variant.reach == Reach.WORKSPACE:
            row_stride = round_up(self.sizes.length, variant.lanes)
            memory = workspace.buffer(WORKSPACE_TILE * variant.dtype.itemsize)
            return Stream(Access(variant.dtype, along=True, across=True), memory, 1, row_stride, padded=True)
        fits = not variant.reduces and result.access.dtype == variant.dtype
        return result if fits and variant.reach == Reach.CACHE else None

    def _exponential_to_cache(self) -> tuple[Node | None, int]:
        """An exponential that several passes need, and the first of them."""
        used = [
            ancestors(self._wanted_by(number), stop=self.row_values) for number in range(self.variant.passes)
        ]
        for number, nodes in enumerate(used):
            for node in nodes:
                is_shared = node.per_entry and any(node in later for later in used[number + 1 :])
                if node.operation == "row_exp" and is_shared and not self._cache_destroys(node, number):
                    return node, number
        return None, 0

    def _cache_destroys(self, cached: Node, number: int) -> bool:
        """Whether a pass after `number` reads an operand that may share the result's memory."""
        if not self.variant.in_place or self.variant.reach == Reach.WORKSPACE:
            return False
        later = [node for n in range(number + 1, self.variant.passes) for node in self._wanted_by(n)]
        needed = ancestors(later, stop={cached, *self.row_values})
        return any(
            self.operands[x].access == self.result_streams[0].access for x in needed if x in self.operands
        )

    def _evaluate(
        self, nodes: Sequence[Node], places: Sequence[Place], streams: dict[Node, Stream], stored: Stores = ()
    ) -> list[Value]:
        """The values of `nodes` at `places`. The `stored` nodes are written out on the way."""

        def read(node: Node) -> Value:
            return simd.bundle([p.index if node in self.indices else p.load(streams[node]) for p in places])

        wanted, given = [*nodes, *(node for node, _ in stored)], {*streams, *self.indices}
        values = elementwise.evaluate(wanted, given, read, self.variant.lanes, self.variant.precise)
        for (_, stream), value in zip(stored, values[len(nodes) :], strict=True):
            for place, part in zip(places, itertools.cycle(value.parts)):
                place.store(stream, part)
        return values[: len(nodes)]

    def _compute_row_values(self, stage: int) -> None:
        known = {x: s for x, s in self.row_values.items() if x.stage < stage or x.operation in REDUCTIONS}
        if stored := [(x, s) for x, s in self.row_values.items() if x.stage == stage and x not in known]:
            for place in row_places(self.tile.rows, self.variant.lanes):
                self._evaluate([], [place], self.operands | known, stored)

    def _sweep(self, number: int, start: Integer, stop: Value, outputs: Sequence[Stream]) -> None:
        reductions, streams = self._reductions_of(number), self.operands | self.row_values
        stored = [] if reductions else list(zip(self.results, self.result_streams, strict=True))
        if self.cached and self.cache:
            if number == self.cached_in_pass:
                stored.append((self.cached, self.cache))
            elif number > self.cached_in_pass:
                streams[self.cached] = self.cache

        def visit(places: Sequence[Place]) -> list[Value]:
            for place in places:
                self._prefetch(number, place, [stream for _, stream in stored], streams)
            return self._evaluate([node.inputs[0] for node in reductions], places, streams, stored)

        if reductions or not self.variant.reduces:
            reducers = [Reducer(node, self.variant.lanes) for node in reductions]
            Sweep(self.variant, self.sizes, self.tile.rows, start, stop, visit, reducers, outputs).visit_all()
        else:
            with simd.when(simd.integer(start).equals(0)):
                rows = self.sizes.true_rows if self.variant.folded else self.tile.rows
                for place in row_places(rows, self.variant.lanes):
                    self._evaluate([], [place], streams, stored)

    def _prefetch(
        self, number: int, place: Place, written: Sequence[Stream], streams: dict[Node, Stream]
    ) -> None:
        def large(candidates: Iterable[Stream]) -> list[Stream]:
            return [s for s in candidates if s.access.is_full and not s.padded]

        # The second pass computes much and finds its data in cache, so memory can work ahead.
        works_ahead = number == min(1, len(self.stages)) and not self.variant.chunked
        if self.variant.group_blocks:
            for stream in large(self.tile.streams) if works_ahead else ():
                place.prefetch_next_blocks(stream, self.sizes.length)
        elif self.variant.layout == Layout.ACROSS:
            # The processor's own prefetcher loses track of several short runs taken in turn.
            needed = ancestors(self._wanted_by(number), stop=streams)
            read = [streams[node] for node in needed if node in streams]
            uncached = number == 0 or self.variant.reach == Reach.MEMORY
            for stream in large([*(read if uncached else []), *written]):
                place.prefetch(
                    stream, entries=simd.constant(PREFETCH_DISTANCE) // self.sizes.tile_rows + UNROLL
                )
        elif works_ahead:
            for stream in large(self.operands.values()):
                place.prefetch(stream, rows=self.sizes.tile_rows)
            for stream in large(self.result_streams):
                place.prefetch(stream)

    def _partial(self, partials: Value, node: Node, chunk: Value) -> Stream:
        position = chunk + self.sizes.chunks * self.reductions.index(node)
        return Stream.per_row(
            node.dtype, simd.offset(partials, position * partial_bytes(self.variant, self.sizes))
        )

    def _combine_chunks(self, partials: Value, node: Node) -> None:
        for place in row_places(self.tile.rows, self.variant.lanes):
            accumulator = Accumulator(Reducer(node, self.variant.lanes))
            for chunk in loop(0, self.sizes.chunks):
                accumulator.add(place.load(self._partial(partials, node, chunk)))
            place.store(self.row_values[node], accumulator.value)

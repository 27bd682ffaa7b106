"""One pass over a tile, with vectors along its rows or across them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from jaxsoftmax._cpu import simd, storage
from jaxsoftmax._cpu.simd import Integer, Value, loop
from jaxsoftmax._cpu.vectors import cover_short, first_lanes
from jaxsoftmax._rows.cpu.layouts import Layout
from jaxsoftmax._rows.cpu.plan import TileSizes, Variant
from jaxsoftmax._rows.cpu.reductions import Accumulator, Reducer, Running
from jaxsoftmax._rows.cpu.tiles import Place, Stream

UNROLL = 4  # Vectors per step: enough to hide the latency of a compensated sum.
_ROWS_IN_A_BUNDLE = {1: 4, 2: 2, 3: 2}  # By the number of vectors in a row.


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Visits entries `start` to `stop` of each row, and reduces what `visit` returns into `outputs`."""

    variant: Variant
    sizes: TileSizes
    rows: Value
    start: Integer
    stop: Value
    visit: Callable[[Sequence[Place]], Sequence[Value]]
    reducers: Sequence[Reducer]
    outputs: Sequence[Stream]

    def visit_all(self) -> None:
        self._along() if self.variant.layout == Layout.ALONG else self._across()

    def _visit(self, places: Sequence[Place]) -> list[list[Value]]:
        """For each reduction, what each place adds to it."""
        return [
            [
                reducer.masked(part, p.mask if p.along or self.variant.folded else None)
                for p, part in zip(places, itertools.cycle(value.parts))
            ]
            for reducer, value in zip(self.reducers, self.visit(places), strict=True)
        ]

    def _reduce_places(self, places: Sequence[Place]) -> list[Value]:
        return [
            reducer.tree(parts) for reducer, parts in zip(self.reducers, self._visit(places), strict=True)
        ]

    def _along(self) -> None:
        """Reducing one vector's lanes is slow, so rows wait until there is one for each lane."""
        lanes, element = self.variant.lanes, storage.computed_as(self.variant.dtype)
        waiting = [simd.stack_buffer(lanes * lanes * self.variant.dtype.itemsize) for _ in self.reducers]
        together = _ROWS_IN_A_BUNDLE.get(self.variant.unrolled, 1)
        for group in loop(0, self.rows, lanes):
            for lane in loop(0, simd.lesser(self.rows - group, lanes), together):
                # Past the end the last row is repeated, which stores the same values again.
                rows = [simd.lesser(group + lane + i, self.rows - 1) for i in range(together)]
                reduced = self._short_rows(rows) if self.variant.unrolled else self._long_row(*rows)
                for buffer, values in zip(waiting, reduced, strict=True):
                    for i, value in enumerate(values):
                        simd.store(simd.offset(buffer, (lane + i) * lanes, element), value)
            for buffer, reducer, output in zip(waiting, self.reducers, self.outputs, strict=True):
                rows = [
                    simd.load(simd.offset(buffer, i * lanes, element), element, lanes) for i in range(lanes)
                ]
                Place(group, 0, lanes).store(output, reducer.reduce_each(rows))

    def _short_rows(self, rows: Sequence[Value]) -> list[list[Value]]:
        """Rows of a few vectors each, all in one bundle."""
        lanes, count = self.variant.lanes, self.variant.unrolled
        masks = [*[None] * (count - 1), first_lanes(self.stop - (count - 1) * lanes, lanes)]
        places = [Place(row, i * lanes, lanes, True, mask) for row in rows for i, mask in enumerate(masks)]
        return [
            [reducer.tree(parts[first : first + count]) for first in range(0, len(parts), count)]
            for reducer, parts in zip(self.reducers, self._visit(places), strict=True)
        ]

    def _long_row(self, row: Value) -> list[list[Value]]:
        lanes = self.variant.lanes
        accumulators = [Accumulator(reducer) for reducer in self.reducers]

        def add(places: Sequence[Place]) -> None:
            for accumulator, value in zip(accumulators, self._reduce_places(places), strict=True):
                accumulator.add(value)

        step = UNROLL * lanes
        whole = self.stop - (self.stop - self.start) % step
        for entry in loop(self.start, whole, step):
            add([Place(row, entry + i * lanes, lanes, along=True) for i in range(UNROLL)])
        for entry, mask in cover_short(whole, self.stop, lanes):
            add([Place(row, entry, lanes, along=True, mask=mask)])
        return [[accumulator.value] for accumulator in accumulators]

    def _across(self) -> None:
        """Memory is read in long runs, so the running reductions live in scratch, not in registers."""
        lanes = self.variant.lanes
        errors = [Stream.in_workspace(reducer.dtype, self.variant) for reducer in self.reducers]
        states = list(zip(self.outputs, errors, strict=True))

        def save(row: Value, state: Sequence[Stream], running: Running) -> None:
            for stream, value in zip(state, running, strict=True):
                Place(row, 0, lanes).store(stream, value)

        def add(entries: Sequence[Value], vectors: Iterable[tuple[Value, Value | None]]) -> None:
            for row, mask in vectors:
                values = self._reduce_places([Place(row, entry, lanes, mask=mask) for entry in entries])
                for reducer, state, value in zip(self.reducers, states, values, strict=True):
                    save(row, state, reducer.advance(Running(*map(Place(row, 0, lanes).load, state)), value))

        for row in loop(0, self.rows, lanes):
            for reducer, state in zip(self.reducers, states, strict=True):
                save(row, state, reducer.start)
        # Folded rows fill whole vectors, but not all of them have a last entry.
        folded, last = self.variant.folded, self.sizes.length - 1
        stop = simd.lesser(self.stop, last) if folded else self.stop
        whole = stop - (stop - self.start) % UNROLL
        for entry in loop(self.start, whole, UNROLL):
            unmasked = ((row, None) for row in loop(0, self.rows, lanes))
            add([entry + i for i in range(UNROLL)], unmasked if folded else cover_short(0, self.rows, lanes))
        for entry in loop(whole, self.stop):
            rows = simd.where(entry < last, self.rows, self.sizes.last_rows) if folded else self.rows
            add([entry], cover_short(0, rows, lanes))

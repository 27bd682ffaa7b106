"""Values of whole rows in a folded tile, where every `true_rows`th row is a part of the same true row."""

import dataclasses

from jaxsoftmax._cpu.simd import Value, loop
from jaxsoftmax._rows.cpu.plan import TileSizes, Variant
from jaxsoftmax._rows.cpu.reductions import Accumulator, Reducer
from jaxsoftmax._rows.cpu.tiles import Place, Stream, row_places


def repeated(variant: Variant, sizes: TileSizes, operand: Stream) -> Stream:
    """An operand as folded rows see it. One with a value for each true row is copied to each part."""
    if operand.access.along or not operand.access.across:
        return operand
    copies = Stream.in_workspace(operand.access.dtype, variant)
    for place in row_places(sizes.true_rows, variant.lanes):
        _store_in_every_part(sizes, place, copies, place.load(operand))
    return copies


def combine(sizes: TileSizes, reducer: Reducer, reductions: Stream, lanes: int) -> None:
    """Replaces each part's reduction with that of its whole row."""
    for place in row_places(sizes.true_rows, lanes):
        accumulator = Accumulator(reducer)
        for row in loop(place.row, sizes.rows, sizes.true_rows):
            accumulator.add(Place(row, 0, lanes).load(reductions))
        _store_in_every_part(sizes, place, reductions, accumulator.value)


def _store_in_every_part(sizes: TileSizes, place: Place, stream: Stream, value: Value) -> None:
    masked = dataclasses.replace(stream, padded=False)  # What follows a part is the next one, not padding.
    for row in loop(place.row, sizes.rows, sizes.true_rows):
        dataclasses.replace(place, row=row).store(masked, value)

"""What the operations in `op.py` define in plain JAX, for one row. Arrays arrive as `Line`s."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from operator import add

import numpy as np

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._cpu import simd, vector_math, workspace
from jaxsoftmax._cpu.compiler import processor
from jaxsoftmax._cpu.lanes import compress, count_lanes, lane, reduce
from jaxsoftmax._cpu.simd import FLOAT64, INT32, INT64, Value, Variable, greater, lesser, when, where
from jaxsoftmax._cpu.vectors import Line, cover, positions
from jaxsoftmax._sampling.blocks import BLOCK

_GATHERED_BYTES = 2**16
_WORTH_GATHERING = 4  # Gathering costs a pass, so it waits until only one entry in this many is a candidate.

Weigh = Callable[[Value], Value]


def _logit_vectors(logits: Tree, length: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
    """Where each vector of a row starts, and its logits: -inf if masked or past the end."""
    x, keep = (line and dataclasses.replace(line, lanes=lanes) for line in (logits.x, logits.keep))
    for position, inside in cover(0, length, lanes):
        values = x.load(position, inside)
        kept = inside if keep is None else keep.load(position, inside)
        yield position, values if kept is None else where(kept, values, -math.inf)


def _weigher(logits: Tree, top: Value, lanes: int) -> Weigh:
    if logits.temperature is None:
        return lambda x: vector_math.exp_nonpositive(x - top.splat(lanes))
    scale = 1 / logits.temperature.scalar()
    # `greater` drops the NaN that -inf makes at an infinite temperature.
    return lambda x: vector_math.exp_nonpositive(
        greater((x - top.splat(lanes)) * scale.splat(lanes), -math.inf)
    )


def block_masses(length: Value, logits: Tree, cut: Tree, masses: Line) -> None:
    weigh = _weigher(logits, cut.top.scalar(), BLOCK)
    threshold, last_tie = cut.threshold.scalar().splat(BLOCK), cut.last_tie.scalar().splat(BLOCK)
    usable = cut.threshold.scalar() < math.inf
    for position, x in _logit_vectors(logits, length, BLOCK):
        kept = (x > threshold) | (x.equals(threshold) & (positions(position, BLOCK) <= last_tie))
        masses.store(position // BLOCK, where(usable, reduce(add, where(kept, weigh(x), 0)), 0))


class _Candidates:
    """The logits from `low` to `high`, among which a threshold lies. Once few, they are gathered."""

    def __init__(self, length: Value, logits: Tree, dtype: np.dtype):
        self.lanes = lanes = processor().lanes(dtype)
        self._length, self._logits = length, logits
        self._buffer = Line(workspace.buffer(_GATHERED_BYTES + lanes * dtype.itemsize), dtype, lanes)
        self._extent = Variable(length)  # Of the row, or once less than that, of the buffer.

        infinity = simd.constant(math.inf, simd.FLOAT32 if dtype == np.float32 else FLOAT64, lanes)
        low, high, count = Variable(infinity), Variable(-infinity), Variable(simd.constant(0, INT32, lanes))
        for _, x in self.whole_row():
            present = x > -math.inf
            high.value = greater(where(x.equals(x), x, math.inf), high.value)
            low.value = where(present, lesser(x, low.value), low.value)
            count.value += present.convert(INT32)
        self.top = reduce(greater, high.value)
        self.low, self.high = Variable(reduce(lesser, low.value)), Variable(self.top)
        self.count = Variable(reduce(add, count.value))
        self.passed = Variable(simd.constant(0, INT32))  # How many logits are above `high`.

    def whole_row(self) -> Iterator[tuple[Value, Value]]:
        return _logit_vectors(self._logits, self._length, self.lanes)

    def _vectors(self) -> Iterator[Value]:
        with when(self._extent.value.equals(self._length)):
            yield from (x for _, x in self.whole_row())
        with when(self._extent.value < self._length):
            for position in simd.loop(0, self._extent.value, self.lanes):
                yield self._buffer.load(position)

    def gather_if_few(self) -> None:
        count = self.count.value.convert(INT64)
        is_worth_it = (count * _WORTH_GATHERING <= self._extent.value) & (self._extent.value > 4 * self.lanes)
        with when(is_worth_it & (count * self._buffer.dtype.itemsize <= _GATHERED_BYTES)):
            low, high = self.low.value.splat(self.lanes), self.high.value.splat(self.lanes)
            filled = Variable(simd.constant(0))
            for x in self._vectors():
                inside = (x >= low) & (x <= high)
                self._buffer.store(filled.value, compress(x, inside))
                # The bound holds even if a caller changes the logits during the call.
                filled.value = lesser(filled.value + count_lanes(inside).convert(INT64), count)
            self._buffer.store(filled.value, -math.inf)
            self._extent.value = filled.value

    def split(self, pivot: Value, weigh: Weigh | None) -> tuple[Value, Value, Value, Value]:
        """The count and mass of the candidates above `pivot`, and its neighbours below and above."""
        pivot, high = pivot.splat(self.lanes), self.high.value.splat(self.lanes)
        count, mass = (Variable(simd.constant(0, kind, self.lanes)) for kind in (INT32, FLOAT64))
        below, above = Variable(pivot.like(-math.inf)), Variable(high)
        for x in self._vectors():
            is_above = x > pivot
            counts = is_above & (x <= high)
            count.value += counts.convert(INT32)
            if weigh is not None:
                mass.value += where(counts, weigh(x), 0).convert(FLOAT64)
            below.value = where(is_above, below.value, greater(x, below.value))
            above.value = where(is_above, lesser(x, above.value), above.value)
        number = reduce(add, count.value)
        total = number.convert(FLOAT64) if weigh is None else reduce(add, mass.value)
        return number, total, reduce(greater, below.value), reduce(lesser, above.value)

    def narrow(self, goal: Value, weigh: Weigh | None) -> Value:
        """Bisects down to the logit at which the mass from the top reaches `goal`. Gives the mass above."""
        mass_passed = Variable(goal.like(0))
        with simd.while_(lambda: self.low.value < self.high.value):
            self.gather_if_few()
            low, high = self.low.value, self.high.value
            middle = low * 0.5 + high * 0.5
            count, mass, below, above = self.split(where(middle < high, greater(middle, low), low), weigh)
            enough = mass_passed.value + mass >= goal
            self.low.value, self.high.value = where(enough, above, low), where(enough, high, below)
            self.count.value = where(enough, count, self.count.value - count)
            self.passed.value += where(enough, count.like(0), count)
            mass_passed.value += where(enough, mass.like(0), mass)
        return mass_passed.value

    def reopen(self) -> None:
        """Takes back the logits above `high`, for another search."""
        self.high.value, self._extent.value = self.top, self._length
        self.count.value += self.passed.value
        self.passed.value = self.passed.value.like(0)

    def index_of_tie(self, rank: Value) -> Value:
        """Where the `rank`th logit that equals `low` is, counting from 1."""
        index, left, threshold = Variable(rank.like(0)), Variable(rank), self.low.value.splat(self.lanes)
        for position, x in self.whole_row():
            ties = count_lanes(x.equals(threshold))
            with when((left.value > 0) & (left.value <= ties)):
                index.value = lane(
                    compress(positions(position, self.lanes), x.equals(threshold)), left.value - 1
                )
            left.value -= ties
        return index.value


def search(length: Value, logits: Tree, top_k: Line | None, top_p: Line | None, cut: Tree) -> None:
    top, threshold, last_tie = cut
    row = _Candidates(length, logits, top.dtype)
    usable = (row.top > -math.inf) & (row.top < math.inf)
    top.store(0, where(usable, row.top, 0))
    threshold.store(0, row.top.like(math.inf))
    last_tie.store(0, (length - 1).convert(INT32))
    with when(usable):
        spare = Variable(simd.constant(0, INT32))  # How many of the logits that equal `low` are not kept.
        if top_k is not None:
            k = top_k.scalar()
            with when((k > 0) & (k < row.count.value)):
                row.narrow(k.convert(FLOAT64), None)
                spare.value = row.passed.value + row.count.value - k
        if top_p is not None:
            with when(top_p.scalar() < 1):
                spare.value = _apply_top_p(row, top_p, _weigher(logits, row.top, row.lanes), spare.value)
        threshold.store(0, row.low.value)
        with when(spare.value > 0):
            last_tie.store(0, row.index_of_tie(row.count.value - spare.value))


def _apply_top_p(row: _Candidates, top_p: Line, weigh: Weigh, spare: Value) -> Value:
    """Narrows what top-k kept, and returns the new number of spare ties."""

    def weight_at_low() -> Value:
        return lane(weigh(row.low.value.splat(row.lanes))).convert(FLOAT64)

    floor = row.low.value
    row.reopen()
    row.gather_if_few()
    count, mass, _, _ = row.split(floor, weigh)
    total = mass + (row.count.value - count - spare).convert(FLOAT64) * weight_at_low()
    goal = top_p.scalar().convert(FLOAT64) * total
    mass_passed = row.narrow(goal, weigh)
    needed = (goal - mass_passed) * (1 - float(np.finfo(top_p.dtype).epsneg)) / weight_at_low()
    unneeded = row.count.value.convert(FLOAT64) - greater(needed, 1)
    # Converting rounds down, so `needed` rounds up. Ties that top-k dropped stay dropped.
    return greater(greater(unneeded, 0).convert(INT32), where(row.low.value.equals(floor), spare, 0))


ON_ONE_ROW: dict[str, Callable[..., None]] = {"block_masses": block_masses, "search": search}

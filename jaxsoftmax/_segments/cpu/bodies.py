"""What `reference.py` defines, as the steps of CPU kernels."""

import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from jaxsoftmax._cpu import simd, vector_math
from jaxsoftmax._cpu.launch import Launched
from jaxsoftmax._cpu.simd import FLOAT32, FLOAT64, Value, loop, where
from jaxsoftmax._segments.cpu.tables import SegmentSizes, Step, Steps, Vector
from jaxsoftmax._segments.reference import NEAR_ZERO


def chunk(width: int) -> int:
    """How many entries stay in the first-level cache while they go through several loops."""
    return max(2048 // width, 1)


class _Sums(Steps):
    """Sums are float64. Where that is not enough, a second table keeps what rounding takes."""

    def __init__(self, call: Launched[SegmentSizes], width: int, dtype: np.dtype):
        super().__init__(call, width, dtype)
        self.x, self.weights, self.top = self.arrays["x"], self.arrays["weights"], self.arrays["maxima"]
        self.tables, self.is_near_zero = (
            [self.arrays["sums"], self.arrays["errors"]],
            self.arrays["is_near_zero"],
        )
        self.sums = self.tables if dtype == np.float64 else self.tables[:1]

    def find_maxima(self, part: Value) -> None:
        table = self.new_table(part, self.top, self.element, -math.inf)
        for entry, slot in self.members(*self.entries_of(part)):
            slot.update(table, simd.greater, entry.load(self.x))

    def merge_maxima(self) -> None:
        self.merge(self.top, self.element, simd.greater)

    def weights_of(self, part: Value, start: Value) -> Value:
        """Each of a part's chunks takes the place of the one before."""
        return simd.offset(self.weights, (part * chunk(self.width) - start) * self.width, self.element)

    def add_weights(self, part: Value, sums: Sequence[Value] = ()) -> None:
        tables = [self.new_table(part, own, FLOAT64, 0) for own in sums or self.sums]
        first, last = self.entries_of(part)
        for start in loop(first, last, chunk(self.width)):
            stop, weights = simd.lesser(start + chunk(self.width), last), self.weights_of(part, start)
            for entry, slot in self.members(start, stop):
                entry.store(weights, slot.load(self.top))
            for vector in self.cover(start, stop):
                vector.update(weights, _weight, vector.load(self.x))
            for entry, slot in self.members(start, stop):
                weight = entry.load(weights)
                # Then no entry vanishes beside the maximum, and a sum of exactly 1 needs no second round.
                visible = weight if len(tables) > 1 else simd.greater(weight.like(2.0**-52), weight)
                _add(slot, visible.convert(FLOAT64), *tables)

    def merge_sums(self, sums: Sequence[Value]) -> None:
        for part in loop(1, self.sizes.parts):
            for slot in self.slots():
                for tables in sums:
                    _add(slot, slot.load(self.table_of(part, tables, FLOAT64), FLOAT64), *sums)

    def excesses(self, sums: Sequence[Value]) -> Iterator[tuple[Vector, Value, Value]]:
        """Each slot, with its maximum and its merged sum minus 1."""
        for slot in self.slots():
            total, *errors = (slot.load(tables, FLOAT64) for tables in sums)
            yield slot, slot.load(self.top), sum(errors, total - 1).convert(self.element)


def _add(slot: Vector, value: Value, sums: Value, errors: Value | None = None) -> None:
    total, lost = _two_sum(slot.load(sums, FLOAT64), value)
    slot.store(sums, total)
    if errors is not None:
        slot.update(errors, operator.add, lost)


def _two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """`a + b` and its rounding error (Knuth)."""
    total = a + b
    part_of_b = total - a
    return total, (a - (total - part_of_b)) + (b - part_of_b)


def _weight(x: Value, top: Value) -> Value:
    return where(x.equals(top), 1, vector_math.exp_nonpositive(*_two_sum(x, -top)))


class LogsumexpSteps(_Sums):
    def steps(self) -> list[Step]:
        steps: list[Step] = [(self.find_maxima, self.merge_maxima), (self.add_weights, self.finish)]
        return steps if self.dtype == np.float64 else [*steps, (self.add_again, self.finish_again)]

    def finish(self) -> None:
        self.merge_sums(self.sums)
        limit = self.sizes.entries.convert(self.element).splat(self.lanes) * NEAR_ZERO
        near_zero = simd.Variable(simd.constant(False, simd.BOOL, self.lanes))
        for slot, top, excess in self.excesses(self.sums):
            self.report(slot, logsumexp=top + vector_math.log1p(excess), top=top, excess=excess)
            near_zero.value |= (abs(top) < limit) & (excess > 0) & (excess < limit)
        simd.store(self.is_near_zero, simd.any_lane(near_zero.value).convert(simd.INT32))

    def add_again(self, part: Value) -> None:
        with simd.when(simd.load(self.is_near_zero, simd.INT32).differs(0)):
            self.add_weights(part, self.tables)

    def finish_again(self) -> None:
        with simd.when(simd.load(self.is_near_zero, simd.INT32).differs(0)):
            self.merge_sums(self.tables)
            for slot, top, excess in self.excesses(self.tables):
                self.report(slot, logsumexp=top + vector_math.log1p(excess), top=top, excess=excess)


class SoftmaxSteps(_Sums):
    def steps(self) -> list[Step]:
        *others, (add, merge) = self.summing_steps()

        def find_factors() -> None:
            """They normalise the weights, and take the place of the maxima."""
            merge()
            for slot, top, excess in self.excesses(self.sums):
                mass = where(top.equals(math.inf), math.nan, top.differs(-math.inf).convert(self.element))
                slot.store(self.top, mass / (1 + excess))

        return [*others, (add, find_factors), (self.scale_weights, lambda: None)]

    def summing_steps(self) -> list[Step]:
        return [(self.find_maxima, self.merge_maxima), (self.add_weights, lambda: self.merge_sums(self.sums))]

    def weights_of(self, part: Value, start: Value) -> Value:
        return self.weights

    def scale_weights(self, part: Value) -> None:
        for entry, slot in self.members(*self.entries_of(part), clear=self.weights):
            entry.update(self.weights, operator.mul, slot.load(self.top))


class BothSteps(SoftmaxSteps, LogsumexpSteps):
    def summing_steps(self) -> list[Step]:
        return LogsumexpSteps.steps(self)


class JacobianSteps(Steps):
    """Rounded probabilities do not sum to 1. Dividing by their sum lets a confident entry keep its slope."""

    def __init__(self, call: Launched[SegmentSizes], width: int, dtype: np.dtype):
        super().__init__(call, width, dtype)
        self.p, self.vector, self.result = self.arrays["p"], self.arrays["vector"], self.arrays["result"]
        self.masses, self.means = self.arrays["mass_tables"], self.arrays["mean_tables"]

    def steps(self) -> list[Step]:
        return [(self.add_moments, self.find_means), (self.centre, lambda: None)]

    def add_moments(self, part: Value) -> None:
        masses, moments = (self.new_table(part, tables, FLOAT64, 0) for tables in (self.masses, self.means))
        for entry, slot in self.members(*self.entries_of(part)):
            p = entry.load(self.p)
            vector = where(p.equals(0), 0, entry.load(self.vector))
            slot.update(masses, operator.add, p.convert(FLOAT64))
            slot.update(moments, operator.add, p.convert(FLOAT64) * vector.convert(FLOAT64))

    def find_means(self) -> None:
        for tables in (self.masses, self.means):
            self.merge(tables, FLOAT64, operator.add)
        for slot in self.slots():
            mass = slot.load(self.masses, FLOAT64)
            mean = slot.load(self.means, FLOAT64) / mass
            slot.store(self.means, mean)
            self.report(slot, masses=mass, means=mean)

    def centre(self, part: Value) -> None:
        for entry, slot in self.members(*self.entries_of(part), clear=self.result):
            p = entry.load(self.p)
            centred = entry.load(self.vector).convert(FLOAT64) - slot.load(self.means, FLOAT64)
            entry.store(self.result, where(p.equals(0), 0, p * centred.convert(FLOAT32)))

"""What the CPU kernels for segments share: their memory, their loops and their threads."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from llvmlite import ir

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._cpu import simd, storage
from jaxsoftmax._cpu.compiler import processor
from jaxsoftmax._cpu.launch import Body, Launched, Tasks, launch
from jaxsoftmax._cpu.simd import INT32, INT64, Number, Value, loop, when
from jaxsoftmax._cpu.vectors import cover

_MOST_PARTS = 4
_SMALLEST_PART = 2**15  # Less work than this is done before a sleeping thread has woken.
_GAP = 256  # Unused numbers after each part's table, so that no two threads write to one cache line.


class SegmentSizes(NamedTuple):
    entries: Number
    segments: Number
    parts: Number
    """How many runs of entries there are for threads to share. Each has its own tables of segments."""

    @classmethod
    def of(cls, x: Array, segments: int) -> "SegmentSizes":
        # Every part costs a table, so small segments get few parts.
        parts = min(x.size // _SMALLEST_PART, math.isqrt(2 * len(x) // segments), _MOST_PARTS)
        return cls(len(x), segments, parts & ~1 or 1)

    def tables(self, width: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        """Room for each part's table. It is counted in bytes, since JAX may not allow float64."""
        return jax.ShapeDtypeStruct((self.parts, (self.segments * width + _GAP) * dtype.itemsize), np.int8)


class Vector(NamedTuple):
    """Neighbouring positions, which make one vector of any array."""

    start: Value
    lanes: int
    element: ir.Type
    """The type of the logits, and of an array that is not said to have another."""
    mask: Value | None = None

    def load(self, array: Value, element: ir.Type | None = None) -> Value:
        element = element or self.element
        return simd.load(simd.offset(array, self.start, element), element, self.lanes, self.mask)

    def store(self, array: Value, value: Value) -> None:
        simd.store(simd.offset(array, self.start, value.element), value, self.mask)

    def fill(self, array: Value, number: float, element: ir.Type | None = None) -> None:
        self.store(array, simd.constant(number, element or self.element, self.lanes))

    def update(self, array: Value, combine: Callable[[Value, Value], Value], value: Value) -> None:
        self.store(array, combine(value, self.load(array, value.element)))


Step = tuple[Callable[[Value], None], Callable[[], None]]
"""What threads do for each part, and what the calling thread does after them."""


class Steps(abc.ABC):
    """What follows ids goes an entry at a time. The rest takes whole vectors, however narrow an entry is."""

    def __init__(self, call: Launched[SegmentSizes], width: int, dtype: np.dtype):
        self.sizes, self.width, self.dtype = call.sizes, width, dtype
        self.element, self.lanes = storage.STORED_AS[dtype], processor().lanes(dtype)
        self.arrays = {name: x.start for name, x in (call.inputs | call.outputs | call.scratch).items()}
        self.ids = self.arrays["ids"]

    @abc.abstractmethod
    def steps(self) -> list[Step]: ...

    def report(self, slot: Vector, **values: Value) -> None:
        """Stores those of these per-segment results that the caller has asked for."""
        for name, value in values.items():
            if name in self.arrays:
                slot.store(self.arrays[name], value.convert(self.element))

    def entries_of(self, part: Value) -> tuple[Value, Value]:
        entries, _, parts = self.sizes
        return entries * part // parts, entries * (part + 1) // parts

    def table_of(self, part: Value, tables: Value, element: ir.Type) -> Value:
        return simd.offset(tables, part * (self.sizes.segments * self.width + _GAP), element)

    def new_table(self, part: Value, tables: Value, element: ir.Type, initial: float) -> Value:
        table = self.table_of(part, tables, element)
        for slot in self.slots():
            slot.fill(table, initial, element)
        return table

    def merge(self, tables: Value, element: ir.Type, combine: Callable[[Value, Value], Value]) -> None:
        """Merges every part's table into the first."""
        for part in loop(1, self.sizes.parts):
            for slot in self.slots():
                slot.update(tables, combine, slot.load(self.table_of(part, tables, element), element))

    def slots(self) -> Iterator[Vector]:
        return self.cover(0, self.sizes.segments)

    def cover(self, start: simd.Integer, stop: Value) -> Iterator[Vector]:
        """Vectors that cover these rows of an array."""
        for position, mask in cover(start * self.width, stop * self.width, self.lanes):
            yield Vector(position, self.lanes, self.element, mask)

    def members(
        self, start: Value, stop: Value, clear: Value | None = None
    ) -> Iterator[tuple[Vector, Vector]]:
        """Each piece of these entries, with its segment's slot. Padding is skipped, and zeroed in `clear`."""
        for entry in loop(start, stop):
            segment = simd.load(simd.offset(self.ids, entry, INT32), INT32).convert(INT64)
            is_member = (segment >= 0) & (segment < self.sizes.segments)
            with when(is_member):
                for column, lanes in self._pieces():
                    own, slot = (
                        Vector(row * self.width + column, lanes, self.element) for row in (entry, segment)
                    )
                    yield own, slot
            if clear is not None:
                with when(~is_member):
                    for column, lanes in self._pieces():
                        Vector(entry * self.width + column, lanes, self.element).fill(clear, 0)

    def _pieces(self) -> Iterator[tuple[simd.Integer, int]]:
        whole = self.width // self.lanes * self.lanes
        for column in loop(0, whole, self.lanes):
            yield column, self.lanes
        if whole < self.width:
            yield whole, self.width - whole


@dataclasses.dataclass(frozen=True)
class SegmentBody(Body[SegmentSizes]):
    kind: type[Steps]
    width: int
    dtype: np.dtype

    @property
    def name(self) -> str:
        return f"segment_{self.kind.__name__}"

    def launch(self, sizes: SegmentSizes, inputs: Tree, outputs: Tree, scratch: Tree) -> dict[str, Array]:
        scratch = scratch | {"step_number": jax.ShapeDtypeStruct((8,), np.int8)}
        tasks = Tasks(sizes.parts, most_threads=sizes.parts)
        return launch(self, tasks=tasks, sizes=sizes, inputs=inputs, outputs=outputs, scratch=scratch)

    def main(self, call: Launched[SegmentSizes]) -> None:
        for number, (_, finish) in enumerate(self.kind(call, self.width, self.dtype).steps()):
            simd.store(call.scratch["step_number"].start, simd.constant(number))
            super().main(call)
            finish()

    def task(self, call: Launched[SegmentSizes], number: Value) -> None:
        for step, (shared, _) in enumerate(self.kind(call, self.width, self.dtype).steps()):
            with when(simd.load(call.scratch["step_number"].start, INT64).equals(step)):
                shared(number)

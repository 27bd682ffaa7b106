"""What the CPU kernels for segments share: their memory, their loops and their threads."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsoftmax._backends.cpu import pages, registry, simd, storage, target, threads
from jaxsoftmax._backends.cpu.simd import INT32, INT64, Value, loop, when
from jaxsoftmax._backends.cpu.vectors import cover
from jaxsoftmax._backends.cpu.xla_ffi import Frame

_MOST_PARTS = 4
_SMALLEST_PART = 2**15  # Less work than this is done before a sleeping thread has woken.
_GAP = 256  # Unused numbers after each part's table, so that no two threads write to one cache line.


class Sizes(NamedTuple):
    entries: Any
    segments: Any
    parts: Any
    """How many runs of entries there are for threads to share. Each has its own tables of segments."""

    @classmethod
    def of(cls, x: Array, segments: int) -> "Sizes":
        # Every part costs a table, so small segments get few parts.
        parts = min(x.size // _SMALLEST_PART, math.isqrt(2 * len(x) // segments), _MOST_PARTS)
        return cls(len(x), segments, parts & ~1 or 1)

    def tables(self, width: int, dtype: np.dtype, wide: bool = False) -> tuple[int, ...]:
        """A shape of `dtype` with room for each part's table. JAX may not allow a `wide` one's float64."""
        return self.parts, (self.segments * width + _GAP) * (8 // dtype.itemsize if wide else 1)


class Span(NamedTuple):
    """Neighbouring positions, which make one vector of any array."""

    start: Value
    lanes: int
    element: Any
    """The type of the logits, and of an array that is not said to have another."""
    mask: Value | None = None

    def load(self, array: Value, element: Any = None) -> Value:
        element = element or self.element
        return simd.load(simd.offset(array, self.start, element), element, self.lanes, self.mask)

    def store(self, array: Value, value: Value) -> None:
        simd.store(simd.offset(array, self.start, value.element), value, self.mask)

    def fill(self, array: Value, number: float, element: Any = None) -> None:
        self.store(array, simd.constant(number, element or self.element, self.lanes))

    def update(self, array: Value, combine: Callable[[Value, Value], Value], value: Value) -> None:
        self.store(array, combine(value, self.load(array, value.element)))


Step = tuple[Callable[[Value], None], Callable[[], None]]
"""What threads do for each part, and what the calling thread does after them."""


class Kernel:
    """What follows ids goes an entry at a time. The rest takes whole vectors, however narrow an entry is."""

    def __init__(self, frame: Frame, width: int, dtype: np.dtype):
        self.frame, self.width, self.dtype = frame, width, dtype
        self.element, self.lanes = storage.STORED_AS[dtype], target.processor().lanes(dtype)
        self.ids, self.step_number = frame.operand(0), frame.result(0)
        self.sizes, _ = frame.numbers(Sizes)

    def steps(self) -> list[Step]:
        raise NotImplementedError

    @classmethod
    def call(cls, sizes: Sizes, operands: Sequence[Array], shapes: Sequence[tuple[int, ...]]) -> Any:
        """`operands` are the ids, then arrays of entries. The results start at `frame.result(1)`."""
        width, dtype = operands[1].shape[1], operands[1].dtype
        name = _target_name(cls, width, dtype)  # type: ignore[arg-type]
        types = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(2,), *shapes]]
        function = jax.ffi.ffi_call(name, types, vmap_method="sequential")
        return function(*operands, numbers=np.array(sizes, np.int64))[1:]

    def entries_of(self, part: Value) -> tuple[Value, Value]:
        entries, _, parts = self.sizes
        return entries * part // parts, entries * (part + 1) // parts

    def table_of(self, part: Value, tables: Value, element: Any) -> Value:
        return simd.offset(tables, part * (self.sizes.segments * self.width + _GAP), element)

    def new_table(self, part: Value, tables: Value, element: Any, initial: float) -> Value:
        table = self.table_of(part, tables, element)
        for slot in self.slots():
            slot.fill(table, initial, element)
        return table

    def merge(self, tables: Value, element: Any, combine: Callable[[Value, Value], Value]) -> None:
        """Folds every part's table into the first."""
        for part in loop(1, self.sizes.parts):
            for slot in self.slots():
                slot.update(tables, combine, slot.load(self.table_of(part, tables, element), element))

    def slots(self) -> Iterator[Span]:
        return self.cover(0, self.sizes.segments)

    def cover(self, start: simd.Integer, stop: Value) -> Iterator[Span]:
        """Vectors that cover these rows of an array."""
        for position, mask in cover(start * self.width, stop * self.width, self.lanes):
            yield Span(position, self.lanes, self.element, mask)

    def members(self, start: Value, stop: Value, clear: Value | None = None) -> Iterator[tuple[Span, Span]]:
        """Each piece of these entries, with its segment's slot. Padding is skipped, and zeroed in `clear`."""
        for entry in loop(start, stop):
            segment = simd.load(simd.offset(self.ids, entry, INT32), INT32).convert(INT64)
            is_member = (segment >= 0) & (segment < self.sizes.segments)
            with when(is_member):
                for column, lanes in self._pieces():
                    own, slot = (
                        Span(row * self.width + column, lanes, self.element) for row in (entry, segment)
                    )
                    yield own, slot
            if clear is not None:
                with when(~is_member):
                    for column, lanes in self._pieces():
                        Span(entry * self.width + column, lanes, self.element).fill(clear, 0)

    def _pieces(self) -> Iterator[tuple[simd.Integer, int]]:
        whole = self.width // self.lanes * self.lanes
        for column in loop(0, whole, self.lanes):
            yield column, self.lanes
        if whole < self.width:
            yield whole, self.width - whole

    def ask_for_huge_pages(self, entries: Value) -> None:
        pages.ask_for_huge_pages(entries, self.sizes.entries * (self.dtype.itemsize * self.width))


@functools.cache
def _target_name(kind: type[Kernel], width: int, dtype: np.dtype) -> str:
    def task(frame: Frame, part: Value) -> None:
        kernel = kind(frame, width, dtype)
        for number, (shared, _) in enumerate(kernel.steps()):
            with when(simd.load(kernel.step_number, INT64).equals(number)):
                shared(part)

    def main(frame: Frame) -> None:
        kernel = kind(frame, width, dtype)
        for number, (_, finish) in enumerate(kernel.steps()):
            simd.store(kernel.step_number, simd.constant(number))
            threads.run_tasks(frame, kernel.sizes.parts, most_threads=kernel.sizes.parts)
            finish()

    return registry.register(f"segment{kind.__name__}", main, task)

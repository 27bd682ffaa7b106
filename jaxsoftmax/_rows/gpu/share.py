"""One thread's share of a row: which entries it takes, and how they are read and written."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsoftmax._gpu.machine import Address, Ref
from jaxsoftmax._gpu.team import Team, split
from jaxsoftmax._rows.gpu.layout import ArrayView, RowLayout

T = TypeVar("T")

_SMALLEST_COPY = 4  # Bytes. Anything narrower reaches shared memory through registers.


class Piece(NamedTuple):
    """Consecutive entries of a row: a packet, or a loose entry, which has no `step`."""

    column: Array
    size: int
    step: Array | None


class Share:
    """A packet is moved in one instruction, so it must be aligned, which a row need not be.

    A row is therefore a head, whole packets, and a tail. The few *loose* entries of the head and tail
    go to the first members, one each, and wait in registers. No entry is ever masked.
    """

    def __init__(
        self,
        team: Team,
        layout: RowLayout,
        operands: Sequence[tuple[Ref, ArrayView]],
        staged: Mapping[int, Ref],
    ):
        self.team, self.layout, self.operands, self.staged = team, layout, operands, staged
        self.machine, self.plan = team.machine, team.plan
        plan, length = team.plan, layout.length

        # Spare teams in the last block take no entries, but must still join in shuffles and barriers.
        self.has_row = team.row < layout.rows
        row = jnp.minimum(team.row, layout.rows - 1)
        self.coordinates = _unravel(row, layout.batch)
        self.head = (row * (-length % plan.alignment)) & (plan.alignment - 1)
        packets, _ = split(length - self.head, plan.packet)
        steps, _ = split(packets - team.member + (plan.team - 1), plan.team)
        self.steps = jnp.where(self.has_row, steps, 0)

        self.is_ragged = bool(length % plan.alignment or length % plan.packet)
        column = jnp.where(team.member < self.head, team.member, team.member + packets * plan.packet)
        self.has_loose = self.has_row & (column < length)
        self.loose = Piece(jnp.minimum(column, length - 1), 1, None)
        self.loose_values: dict[int, list[Array]] = {}

    def start_reading(self) -> None:
        """Requests the whole share at once. `Machine.finish_copies` waits for it."""
        # Copies that pass through registers make the thread wait, so they go last.
        for operand in sorted(self.staged, key=self._needs_registers):
            lax.fori_loop(np.int32(0), self.steps, functools.partial(self._stage, operand), None)
        for operand, (ref, view) in enumerate(self.operands):
            if self.is_ragged and view.stride:
                self.loose_values[operand] = self._load(ref, view, self.loose)

    def sweep(self, visit: Callable[[Piece, T], T], state: T) -> T:
        """One pass over the share."""
        state = lax.fori_loop(np.int32(0), self.steps, lambda i, s: visit(self._packet(i), s), state)
        if self.is_ragged:
            return lax.cond(self.has_loose, lambda s: visit(self.loose, s), lambda s: s, state)
        return state

    def read(self, operand: int, piece: Piece) -> list[Array]:
        if piece.step is None:
            return self.loose_values[operand]
        if operand not in self.staged:
            return self._load(*self.operands[operand], piece)
        values = self.machine.load(self.staged[operand], self._slot(piece.step), piece.size)
        return [x != 0 for x in values] if self.operands[operand][1].dtype == jnp.bool_ else values

    def write(self, ref: Ref, view: ArrayView, piece: Piece, values: Sequence[Array]) -> None:
        for offset, count in self._runs(view, piece.size):
            self.machine.store(
                ref, self.address(view, piece.column + offset), values[offset : offset + count]
            )

    def address(self, view: ArrayView, column: Array | None = None) -> Address:
        terms = [*zip(self.coordinates, view.batch_strides, strict=True), (column, view.stride)]
        return [(index, stride) for index, stride in terms if index is not None and stride]

    def _packet(self, step: Array) -> Piece:
        plan = self.plan
        return Piece(self.head + (self.team.member + step * plan.team) * plan.packet, plan.packet, step)

    def _slot(self, step: Array, offset: int = 0) -> Address:
        """A thread reads back only the slots that it filled, so they need no barrier."""
        return [((step * self.plan.threads + self.team.thread) * self.plan.packet + offset, 1)]

    def _runs(self, view: ArrayView, size: int) -> list[tuple[int, int]]:
        """The offset and length of each access that a piece needs: one, if it is aligned in this array."""
        in_step = view.is_whole or not any(n % size for n in (self.layout.length, *view.batch_strides))
        return [(0, size)] if view.stride == 1 and in_step else [(i, 1) for i in range(size)]

    def _load(self, ref: Ref, view: ArrayView, piece: Piece) -> list[Array]:
        return [
            value
            for offset, count in self._runs(view, piece.size)
            for value in self.machine.load(ref, self.address(view, piece.column + offset), count)
        ]

    def _needs_registers(self, operand: int) -> bool:
        _, view = self.operands[operand]
        (_, count), *_ = self._runs(view, self.plan.packet)
        return count * view.dtype.itemsize < _SMALLEST_COPY

    def _stage(self, operand: int, step: Array, _: None) -> None:
        (ref, view), target, piece = self.operands[operand], self.staged[operand], self._packet(step)
        if self._needs_registers(operand):
            self.machine.store(target, self._slot(step), self._load(ref, view, piece))
            return
        for offset, count in self._runs(view, piece.size):
            source = self.address(view, piece.column + offset)
            self.machine.start_copy(ref, source, target, self._slot(step, offset), count)


def _unravel(row: Array, batch: tuple[int, ...]) -> list[Array]:
    if len(batch) <= 1:
        return [row] * len(batch)
    outer, last = split(row, batch[-1])
    return [*_unravel(outer, batch[:-1]), last]

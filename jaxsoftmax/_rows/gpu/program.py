"""The one kernel: read a row, make a pass over it for each stage of a formula, write the results."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxsoftmax._core.expressions import REDUCTIONS, Node, ancestors
from jaxsoftmax._gpu import partials
from jaxsoftmax._gpu.arithmetic import Arithmetic, convert
from jaxsoftmax._gpu.machine import Machine, Ref, in_memory, in_registers
from jaxsoftmax._gpu.mailboxes import Mailboxes
from jaxsoftmax._gpu.partials import Partial
from jaxsoftmax._gpu.team import Team
from jaxsoftmax._gpu.team_plan import Card
from jaxsoftmax._rows.call import RowCall, joint_shape, whole_over
from jaxsoftmax._rows.gpu.layout import ArrayView, RowLayout, are_adjacent, result_types
from jaxsoftmax._rows.gpu.plan import plan
from jaxsoftmax._rows.gpu.share import Piece, Share
from jaxsoftmax._rows.schedule import Schedule, schedule


def launch(machine: Machine, card: Card, call: RowCall, operands: Sequence[Array]) -> list[Array]:
    shape = joint_shape(operands)
    if not are_adjacent(call.axes, shape):
        last = tuple(range(len(shape) - len(call.axes), len(shape)))
        moved = [jnp.moveaxis(x, call.axes, last) for x in operands]
        results = launch(machine, card, dataclasses.replace(call, axes=last), moved)
        return [jnp.moveaxis(x, last, call.axes) for x in results]
    work = schedule(call, operands)
    with jax.enable_x64(True):  # Sums are kept in float64.
        return _launch_adjacent(
            machine, card, call, work, [whole_over(call.axes, shape, x) for x in operands]
        )


def _launch_adjacent(
    machine: Machine, card: Card, call: RowCall, work: Schedule, operands: list[Array]
) -> list[Array]:
    layout = RowLayout.of(operands, call.axes)
    types = result_types(call, layout.shape)
    operand_views, result_views = [layout.view(x) for x in operands], [layout.view(x) for x in types]
    chosen = plan(card, layout, operands, types)
    mailboxes = Mailboxes(chosen, jax.eval_shape(lambda: [_empty(stage, call) for stage in work.stages]))

    def program(operand_refs: list[Ref], result_refs: list[Ref], shared: tuple[dict, dict]) -> None:
        staged, mail = shared
        team = Team(machine, chosen, mailboxes, mail)
        share = Share(team, layout, list(zip(operand_refs, operand_views, strict=True)), staged)
        _Thread(share, call, work).process(list(zip(result_refs, result_views, strict=True)))

    slots = (chosen.threads * chosen.steps * chosen.packet,)
    staged = {i: jax.ShapeDtypeStruct(slots, in_memory(operands[i].dtype)) for i in chosen.staged}
    results = machine.launch(
        re.sub(r"\W", "_", f"jaxsoftmax_{call.name}"),
        program,
        chosen,
        -(-layout.rows // chosen.rows_per_block),
        [x.reshape(-1) for x in operands],
        [jax.ShapeDtypeStruct((math.prod(x.shape),), x.dtype) for x in types],
        (staged, mailboxes.types()),
    )
    return [x.reshape(call.result_shape(layout.shape)) for x in results]


def _empty(stage: Sequence[Node], call: RowCall) -> list[Partial]:
    return [partials.empty(node, call.precise) for node in stage]


class _Thread:
    """What each thread does."""

    def __init__(self, share: Share, call: RowCall, work: Schedule):
        self.share, self.team, self.machine = share, share.team, share.machine
        self.call, self.work = call, work
        self.arithmetic = Arithmetic(share.machine, call.precise)
        self.per_row: dict[Node, Array] = {}

    def process(self, results: Sequence[tuple[Ref, ArrayView]]) -> None:
        self.share.start_reading()
        for node in ancestors(self.work.results):
            if node.operation == "operand" and not node.per_entry:
                ref, view = self.share.operands[node.detail]
                (self.per_row[node],) = self.machine.load(ref, self.share.address(view), 1)
        self.team.open_mailboxes()
        self.machine.finish_copies()

        for number, stage in enumerate(self.work.stages):
            inputs = [node.inputs[0] for node in stage]
            self._compute_per_row(inputs)
            own = self.share.sweep(functools.partial(self._accumulate, inputs), _empty(stage, self.call))
            for node, merged in zip(stage, self.team.merge(number, own), strict=True):
                self.per_row[node] = merged.value.astype(node.dtype)

        self._compute_per_row(self.work.results)
        if self.call.reduces:
            first = Piece(jnp.int32(0), 1, None)
            pl.when(self.share.has_row & (self.team.member == 0))(lambda: self._write(results, first))
        else:
            self.share.sweep(lambda piece, _: self._write(results, piece), None)

    def _compute_per_row(self, nodes: Sequence[Node]) -> None:
        """Computes, ahead of a pass, all that `nodes` need that is the same for the whole row."""
        needed = ancestors(nodes, stop=self.per_row)
        uniform = [node for node in needed if not node.per_entry and node.operation not in REDUCTIONS]
        self.arithmetic.evaluate(uniform, self.per_row)

    def _values(self, nodes: Sequence[Node], piece: Piece) -> list[tuple[Array, ...]]:
        """For each node, its value at each entry of the piece."""
        entries = [dict(self.per_row) for _ in range(piece.size)]
        for node in ancestors(nodes, stop=self.per_row):
            if node.operation == "row_index":
                values = [piece.column + i for i in range(piece.size)]
            elif node.operation == "operand" and node.per_entry:
                values = self.share.read(node.detail, piece)
            else:
                continue
            for known, value in zip(entries, values, strict=True):
                known[node] = value
        return list(zip(*(self.arithmetic.evaluate(nodes, known) for known in entries), strict=True))

    def _accumulate(self, nodes: Sequence[Node], piece: Piece, so_far: list[Partial]) -> list[Partial]:
        return [
            partial.add(values) for partial, values in zip(so_far, self._values(nodes, piece), strict=True)
        ]

    def _write(self, results: Sequence[tuple[Ref, ArrayView]], piece: Piece) -> None:
        for (ref, view), values in zip(results, self._values(self.work.results, piece), strict=True):
            self.share.write(ref, view, piece, [convert(x, in_registers(view.dtype)) for x in values])

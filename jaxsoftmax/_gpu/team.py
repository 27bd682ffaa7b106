"""The threads that share a row, and how they merge their partial results."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxsoftmax._gpu import partials
from jaxsoftmax._gpu.machine import Address, Machine, Ref
from jaxsoftmax._gpu.mailboxes import SIGNALS, Box, Mailboxes
from jaxsoftmax._gpu.partials import Partial
from jaxsoftmax._gpu.team_plan import TeamPlan


def split(index: Array, size: int) -> tuple[Array, Array]:
    """`divmod` for an index, which is never negative."""
    return lax.div(index, np.int32(size)), lax.rem(index, np.int32(size))


class Team:
    """One thread's place in its team."""

    def __init__(self, machine: Machine, plan: TeamPlan, mailboxes: Mailboxes, mail: Mapping[str, Ref]):
        self.machine, self.plan, self.mailboxes, self.mail = machine, plan, mailboxes, mail
        cluster, self.block, self.thread = machine.position()
        rest, self.neighbour = split(self.thread, plan.spacing)
        self.group, self.local_member = split(rest, plan.members)
        self.row = cluster * plan.rows_per_block + self.group * plan.spacing + self.neighbour
        self.member = self.block * plan.members + self.local_member
        self.lanes = min(plan.members, plan.warp // plan.spacing)
        self.warp, self.lane = split(self.local_member, self.lanes)

    def open_mailboxes(self) -> None:
        if self.mailboxes.from_blocks:
            boxes = map(jax.tree.leaves, self.mailboxes.from_blocks)
            sizes = [sum(box.slots * box.dtype.itemsize for box in each_pass) for each_pass in boxes]
            self.machine.expect(self.mail[SIGNALS], sizes)

    def merge(self, stage: int, own: list[Partial]) -> list[Partial]:
        """Gives every member the whole team's result."""
        merged = self._across_lanes(own, self.lanes)
        if self.mailboxes.from_warps:
            merged = self._across_warps(stage, merged)
        if self.mailboxes.from_blocks:
            merged = self._across_blocks(stage, merged)
        return merged

    def _across_lanes(self, own: list[Partial], lanes: int) -> list[Partial]:
        if lanes == 1:
            return own
        others = jax.tree.map(lambda x: self.machine.shuffle(x, lanes // 2 * self.plan.spacing), own)
        return self._across_lanes(partials.merge(own, others), lanes // 2)

    def _across_warps(self, stage: int, own: list[Partial]) -> list[Partial]:
        boxes, warps = self.mailboxes.from_warps[stage], self.plan.members // self.lanes

        def leave(box: Box, value: Array) -> None:
            self.machine.store(*self._slot(box, self.group * warps + self.warp), [value])

        pl.when(self.lane == 0)(lambda: _for_each(leave, boxes, own))
        self.machine.synchronize_block()
        return self._collect(boxes, self.group * warps, warps)

    def _across_blocks(self, stage: int, own: list[Partial]) -> list[Partial]:
        # Results are pushed, not fetched, so no block has to stay alive for the others to read it.
        boxes, signals, recipient = self.mailboxes.from_blocks[stage], self.mail[SIGNALS], self.local_member

        def send(box: Box, value: Array) -> None:
            self.machine.send(value, recipient, *self._slot(box, self.block), signals, stage)

        pl.when(recipient < self.plan.cluster)(lambda: _for_each(send, boxes, own))
        self.machine.receive(signals, stage)
        return self._collect(boxes, 0, self.plan.cluster)

    def _slot(self, box: Box, sender: Array) -> tuple[Ref, Address]:
        return self.mail[box.dtype.name], [(box.start + sender * self.plan.spacing + self.neighbour, 1)]

    def _collect(self, boxes: Any, first: Array | int, senders: int) -> list[Partial]:
        """Merges what consecutive senders left. The lanes of each warp share the reading."""
        readers = min(self.lanes, senders)
        _, reader = split(self.lane, readers)

        def read(sender: Array) -> list[Partial]:
            return jax.tree.map(lambda box: self.machine.load(*self._slot(box, sender), 1)[0], boxes)

        mail = [read(first + reader + skipped) for skipped in range(0, senders, readers)]
        return self._across_lanes(partials.pairwise(partials.merge, mail), readers)


def _for_each(action: Callable[[Box, Array], None], boxes: Any, values: Any) -> None:
    """`jax.tree.map` with no result, which `pl.when` would refuse."""
    jax.tree.map(action, boxes, values)

"""Shares rows out among threads.

A *team* of threads works on each row: a few lanes of a warp for a short row, a whole cluster of
blocks for a long one. A member takes the row's entries a *packet* at a time, and keeps its packets
in shared memory, so however many passes a formula needs, the row is read from device memory once.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxsoftmax._backends.gpu.layout import Layout


@dataclasses.dataclass(frozen=True)
class Card:
    """What a plan must fit, and the sizes that ran fastest. Tuned on an H200; an H100 has the same limits."""

    warp: int = 32
    smallest_block: int = 128
    largest_block: int = 512
    largest_cluster: int = 16
    packet_bytes: int = 16
    sector_bytes: int = 32
    line_bytes: int = 128
    shared_bytes: int = 216 * 1024
    """What a block may fill with packets. The rest of its 227 KiB is left for mailboxes."""
    thread_bytes: int = 256
    """A thread's usual share of a row."""
    busy_threads: int = 132 * 512
    """With fewer threads than this, rows are spread more thinly."""
    spacing_bytes: int = 64
    """Along an inner axis, how much of each line of memory one block takes."""


@dataclasses.dataclass(frozen=True)
class Plan:
    warp: int
    threads: int
    """In each block."""
    cluster: int
    """Blocks in each team."""
    members: int
    """A team's threads in each of its blocks."""
    spacing: int
    """From one member's thread to the next. Above 1, rows interleave in memory, and so do their teams."""
    packet: int
    """Entries in a packet."""
    alignment: int
    """A row's first packet starts at a multiple of this many entries from the start of the array."""
    steps: int
    """The most packets that one member takes."""
    staged: tuple[int, ...]
    """The operands that are kept in shared memory. Others are read again in each pass."""

    @property
    def team(self) -> int:
        return self.members * self.cluster

    @property
    def rows_per_block(self) -> int:
        return self.threads // self.members


def plan(card: Card, layout: Layout, operands: Sequence[Any], results: Sequence[Any]) -> Plan:
    sizes = {i: x.dtype.itemsize for i, x in enumerate(operands) if layout.view(x).stride}
    widest = max((x.dtype.itemsize for x in (*operands, *results) if layout.view(x).stride), default=4)
    row_bytes = layout.length * max(sum(sizes.values()), widest)
    spacing = _spacing(card, layout, row_bytes, widest)
    packet = min(card.packet_bytes // widest, _round_down(layout.length))

    team = _team_size(card, layout, row_bytes, packet, spacing)
    threads = _block_size(card, team, spacing)
    members = min(team, threads // spacing)
    cluster = min(team // members, card.largest_cluster, members)
    team = members * cluster

    # Entries before the first packet and after the last are taken singly, at most one by each member.
    while layout.length % packet and 2 * (packet - 1) > team:
        packet //= 2
    alignment = 1 if layout.after else card.line_bytes // widest
    while alignment > packet and (alignment + packet > team or alignment > layout.length):
        alignment //= 2

    steps = -(-(layout.length // packet) // team)
    staged = _staged(sizes, card.shared_bytes // (threads * steps * packet))
    return Plan(card.warp, threads, cluster, members, spacing, packet, alignment, steps, staged)


def _block_size(card: Card, team: int, spacing: int) -> int:
    """The smallest of which one cluster holds the team, because small blocks overlap best."""
    threads = card.smallest_block
    while threads < card.largest_block:
        members = threads // spacing
        # The first members of a block each write to one block, so a cluster has no more blocks than that.
        if team <= members * min(card.largest_cluster, members):
            break
        threads *= 2
    return threads


def _staged(sizes: dict[int, int], room: int) -> tuple[int, ...]:
    """Past the first, an operand is left to the L2 cache rather than keep a second block off the core."""
    staged: list[int] = []
    for operand, size in sizes.items():
        if sum(sizes[i] for i in staged) + size <= (room // 2 if staged else room):
            staged.append(operand)
    return tuple(staged)


def _spacing(card: Card, layout: Layout, row_bytes: int, itemsize: int) -> int:
    """Neighbouring threads take neighbouring rows: fewer if they are long, but at least a sector."""
    fitting = _round_down(card.largest_cluster * 2 * card.smallest_block * card.thread_bytes // row_bytes)
    wanted = min(max(fitting, card.sector_bytes // itemsize), card.spacing_bytes // itemsize)
    return min(wanted, card.warp, _round_up(math.prod(layout.after)))


def _team_size(card: Card, layout: Layout, row_bytes: int, packet: int, spacing: int) -> int:
    # Interleaved rows are moved an entry at a time, so narrow entries take no less work than float32.
    entry_bytes = 4 if spacing == 1 else min(row_bytes // layout.length, 4)
    thread_bytes = card.thread_bytes * entry_bytes // 4
    enough_for_row = _round_up(-(-row_bytes // thread_bytes))
    enough_for_card = _round_down(card.busy_threads // layout.rows)
    enough_for_line = card.line_bytes // card.packet_bytes if spacing == 1 else 1
    return min(max(enough_for_row, enough_for_card, enough_for_line), _round_down(layout.length // packet))


def _round_up(number: int) -> int:
    """To a power of two, as is `_round_down`."""
    return 1 << (number - 1).bit_length()


def _round_down(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)

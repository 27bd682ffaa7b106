"""Chooses the size of each row's team of threads, and what it keeps in shared memory."""

import math
from collections.abc import Sequence

from jaxsoftmax._core.dims import ArrayType
from jaxsoftmax._gpu.team_plan import Card, TeamPlan
from jaxsoftmax._rows.gpu.layout import RowLayout


def plan(
    card: Card, layout: RowLayout, operands: Sequence[ArrayType], results: Sequence[ArrayType]
) -> TeamPlan:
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
    return TeamPlan(card.warp, threads, cluster, members, spacing, packet, alignment, steps, staged)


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


def _spacing(card: Card, layout: RowLayout, row_bytes: int, itemsize: int) -> int:
    """Neighbouring threads take neighbouring rows: fewer if they are long, but at least a sector."""
    fitting = _round_down(card.largest_cluster * 2 * card.smallest_block * card.thread_bytes // row_bytes)
    wanted = min(max(fitting, card.sector_bytes // itemsize), card.spacing_bytes // itemsize)
    return min(wanted, card.warp, _round_up(math.prod(layout.after)))


def _team_size(card: Card, layout: RowLayout, row_bytes: int, packet: int, spacing: int) -> int:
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

"""How rows are shared out among threads.

A *team* of threads works on each row: a few lanes of a warp for a short row, a whole cluster of
blocks for a long one. A member takes the row's entries a *packet* at a time, and keeps its packets
in shared memory, so however many passes a formula needs, the row is read from device memory once.
"""

import dataclasses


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
class TeamPlan:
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

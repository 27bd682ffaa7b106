"""Lays out the shared memory through which a team's warps and blocks exchange partial results."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsoftmax._gpu.partials import Partial
from jaxsoftmax._gpu.team_plan import TeamPlan

SIGNALS = "signals"


@dataclasses.dataclass(frozen=True)
class Box:
    """A slot for each sender, in the array of shared memory that holds all the mail of one type."""

    dtype: np.dtype
    start: int
    slots: int


class Mailboxes:
    """A `Box` for each number that is merged, so that no slot is ever overwritten."""

    def __init__(self, plan: TeamPlan, passes: Sequence[Sequence[Partial]]):
        self.used: Counter[np.dtype] = Counter()
        spans_warps = plan.members * plan.spacing > plan.warp
        self.from_warps = self._boxes(passes, plan.threads // plan.warp * plan.spacing) if spans_warps else []
        self.from_blocks = self._boxes(passes, plan.cluster * plan.spacing) if plan.cluster > 1 else []

    def _boxes(self, passes: Sequence[Sequence[Partial]], slots: int) -> Any:
        def box(number: Array) -> Box:
            self.used[number.dtype] += slots
            return Box(number.dtype, self.used[number.dtype] - slots, slots)

        return jax.tree.map(box, passes)

    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Few arrays, because Pallas pads each to a kilobyte."""
        types = {dtype.name: jax.ShapeDtypeStruct((size,), dtype) for dtype, size in self.used.items()}
        if self.from_blocks:  # Each pass has a signal of two words.
            types[SIGNALS] = jax.ShapeDtypeStruct((2 * len(self.from_blocks),), np.int32)
        return types

"""How far a kernel's version of an element-wise value may be from XLA's.

A kernel rounds each step as written. XLA multiplies by a reciprocal in place of dividing, contracts
multiply-adds, regroups constants and skips roundings to half precision. The rest of the program sees XLA's
version, and may hand the kernel a threshold or a maximum taken from it. So a kernel never takes a step
that could turn a difference in the last bits into a large one.
"""

import enum
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np


class Drift(enum.IntEnum):
    NONE = 0
    """Stored numbers, moved or selected."""
    ONE_SUM = 1
    """One sum of those, which has only one way to be rounded."""
    LAST_BITS = 2
    CANCELLED = 3
    """The last bits of its terms, which may be all that is left of them, as in `z - threshold`."""


def is_half(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def after_step(operation: str, inputs: Sequence[Drift], before: np.dtype, after: np.dtype) -> Drift | None:
    """The drift of a StableHLO operation's result, or None if only XLA may compute it.

    `before` is the type of its first input, and `after` that of its result.
    """
    worst = max(inputs)
    match operation:
        case "compare":
            return None if worst else worst
        case "convert" if after.itemsize > before.itemsize:
            # A narrow type's last bits are large in a wide one.
            return None if worst else worst
        case "convert":
            return max(worst, Drift.LAST_BITS)
        case "multiply" | "divide":
            return None if worst == Drift.CANCELLED else Drift.LAST_BITS
        case "add" | "subtract" | "maximum" | "minimum" if worst >= Drift.LAST_BITS:
            return Drift.CANCELLED
        case "add" | "subtract":
            return Drift.LAST_BITS if worst or is_half(after) else Drift.ONE_SUM
    return worst

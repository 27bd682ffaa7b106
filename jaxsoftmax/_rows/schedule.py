"""Orders a formula's work into passes over the row.

The formula is traced on scalars. Each reduction must see the whole row before anything that uses
it can start, so reductions fall into stages, and each stage takes one pass.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array

from jaxsoftmax._core.dims import ArrayType
from jaxsoftmax._core.expressions import MARKERS, REDUCTIONS, Node, ancestors, trace
from jaxsoftmax._core.settings import Settings
from jaxsoftmax._rows.call import RowCall


@dataclasses.dataclass(frozen=True)
class Schedule:
    results: tuple[Node, ...]
    stages: tuple[tuple[Node, ...], ...]
    """The reductions that each pass computes."""


def schedule(call: RowCall, operands: Sequence[ArrayType]) -> Schedule:
    per_entry = tuple(any(x.shape[axis] != 1 for axis in call.axes) for x in operands)
    # Without the fields that change nothing here, more calls share a schedule, and so a kernel.
    call = RowCall(call.formula, call.operand_tree, (), call.reduces, call.result_dtypes, call.compute_dtype)
    return _schedule(call, tuple(x.dtype for x in operands), per_entry, Settings.current())


@functools.lru_cache(maxsize=1024)
def _schedule(
    call: RowCall, dtypes: tuple[np.dtype, ...], per_entry: tuple[bool, ...], settings: Settings
) -> Schedule:
    del settings  # They are part of the key, because they decide the types of constants.
    operands = [Node("operand", dtypes[i], detail=i, per_entry=per_entry[i]) for i in range(len(dtypes))]
    results = trace(lambda *xs: call.evaluate(_MarkingRow(), xs), operands)
    reductions = [node for node in ancestors(results) if node.operation in REDUCTIONS]
    passes = sorted({node.stage for node in reductions})
    return Schedule(tuple(results), tuple(tuple(n for n in reductions if n.stage == k) for k in passes))


class _MarkingRow:
    """Leaves a mark in the trace for each `Row` operation."""

    def __init__(self) -> None:
        self.ordinals: Iterator[int] = itertools.count()

    @property
    def index(self) -> Array:
        return MARKERS["row_index"].bind(np.int32(0))

    def max(self, values: Array) -> Array:
        return MARKERS["row_max"].bind(values, ordinal=next(self.ordinals))

    def sum(self, values: Array) -> Array:
        return MARKERS["row_sum"].bind(values, ordinal=next(self.ordinals))

    total = sum

    def exp(self, exponent: Array, lost: Array | None = None) -> Array:
        return MARKERS["row_exp"].bind(exponent, *(() if lost is None else (lost,)))

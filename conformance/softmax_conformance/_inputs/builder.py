"""Turns rows of numbers into cases for one op and dtype."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._case import MERGE_ORDERS, REDUCING_OPS, Case
from .._formats import DTYPES, rounded
from . import patterns
from .patterns import Pattern, Shape

T = TypeVar("T")
Cases = Iterator[Case]

# Most checks share these shapes, since some targets compile for each new one.
ROW, BATCH, WIDE = (1, 5), (12, 37), (8, 1100)
SHARED_SHAPES = (ROW, BATCH, WIDE)


@dataclass(frozen=True)
class Inputs:
    """Builds the cases of one check, for one op and dtype."""

    op: str
    dtype: str
    rng: np.random.Generator
    examples: int
    few_shapes: bool

    def case(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> Case:
        """Rounds `x`, and adds whatever else the op takes."""
        rng, case = self.rng, Case(self.op, np.atleast_2d(rounded(x, DTYPES[self.dtype])))
        rows, length = case.x.shape
        match self.op:
            case "masked_softmax":
                if mask is None:
                    mask = patterns.keeping_something(patterns.keep_masks(rng, (rows, length)), case.x)
                return replace(case, mask=np.broadcast_to(mask, case.x.shape).copy())
            case "cross_entropy" if length == 0:
                return replace(case, labels=np.zeros(rows, np.int64))
            case "cross_entropy":
                best, anywhere = case.kept_logits().argmax(-1), rng.integers(length, size=rows)
                style = patterns.per_row(rng, (rows, 1), range(4)).ravel()
                return replace(case, labels=np.choose(style, [best, anywhere, 0, length - 1]))
            case "online":
                size = max(1, math.ceil(length / (3 if self.few_shapes else rng.integers(2, 8))))
                cuts = tuple(range(size, length, size))
                return replace(case, cuts=cuts, order=str(rng.choice(MERGE_ORDERS)))
            case "sample":
                draws = min(200_000, 2**22 // case.x.size)
                return replace(case, draws=draws, seed=int(rng.integers(2**31 - 1)))
        return case

    def unmasked(self, *arrays: ArrayLike) -> Cases:
        return (self.case(x, mask=True) for x in arrays)

    def sweep(self, pattern: Pattern, shapes: Iterable[Shape] = SHARED_SHAPES) -> Cases:
        return (self.case(pattern(self.rng, shape)) for shape in shapes)

    def either(self, *, few: Sequence[T], many: Iterable[T]) -> Sequence[T]:
        """`few` for a target that asks for few shapes, and otherwise both lists."""
        return few if self.few_shapes else list(dict.fromkeys([*many, *few]))

    def with_cotangent(self, case: Case) -> Case:
        cotangent = self.rng.standard_normal(case.batch_shape if self.op in REDUCING_OPS else case.x.shape)
        if self.op == "log_softmax":  # nobody differentiates an output that is -inf
            cotangent[np.isinf(case.kept_logits())] = 0
        return replace(case, cotangent=rounded(cotangent, case.x.dtype))

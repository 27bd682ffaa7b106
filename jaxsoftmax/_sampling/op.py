"""The two steps of sampling that need loops or shapes, which no formula can express.

Classes lie along the last axis, and each device gets whole rows. Neither is differentiable.
"""

import abc
import dataclasses
from typing import ClassVar, Self

import jax
import numpy as np
from jax import Array

from jaxsoftmax._core.dims import Dims, ResultType, Tree, numbered
from jaxsoftmax._core.op import Op, Platform
from jaxsoftmax._rows import working_dtype
from jaxsoftmax._rows.call import joint_shape
from jaxsoftmax._rows.reference import ArrayRow, broadcast, pin
from jaxsoftmax._sampling import blocks, search
from jaxsoftmax._sampling.cut import Cut


class WholeRowOp(Op):
    """Its first argument is `Logits`. All arrays have one rank, and broadcast."""

    kernel_classes: ClassVar = {"cpu": "jaxsoftmax._sampling.cpu.kernel:WholeRowKernel"}

    @abc.abstractmethod
    def result_dtypes(self, dtype: np.dtype) -> Tree: ...

    @abc.abstractmethod
    def on_rows(self, row: ArrayRow, narrow: np.dtype, *arguments: Tree) -> Tree:
        """`narrow` is the type that the logits had, before they were widened."""

    def result_length(self, classes: int) -> int:
        return 1

    def dims(self, *types: Tree) -> Dims:
        *batch, classes = joint_shape(jax.tree.leaves(types))
        names, shape = f"{numbered('b', len(batch))} classes", (*batch, self.result_length(classes))
        dtypes = self.result_dtypes(working_dtype(types[0].x.dtype))
        results = jax.tree.map(lambda dtype: ResultType(names, shape, dtype), dtypes)
        return Dims(jax.tree.map(lambda _: names, types), results, whole=["classes"])

    def reference(self, platform: Platform, *arguments: Tree) -> Tree:
        (logits, *others), shape = jax.tree.map(pin, arguments), joint_shape(jax.tree.leaves(arguments))
        wide = logits._replace(x=logits.x.astype(working_dtype(logits.x.dtype)))
        results = self.on_rows(ArrayRow(shape, (len(shape) - 1,)), logits.x.dtype, wide, *others)
        types = self.dims(*arguments).results
        return jax.tree.map(lambda x, kind: broadcast(x, kind.shape).astype(kind.dtype), results, types)

    def with_batch_axis(self, axis: int) -> tuple[Self, int]:
        return self, 0


@dataclasses.dataclass(frozen=True)
class Search(WholeRowOp):
    """Takes the logits, top-k and top-p, and finds their `Cut`."""

    name = "search"

    def result_dtypes(self, dtype: np.dtype) -> Tree:
        return Cut(dtype, dtype, np.dtype(np.int32))  # type: ignore[arg-type]

    def on_rows(self, row: ArrayRow, narrow: np.dtype, *arguments: Tree) -> Cut:
        return search.find_cut(row, narrow, *arguments)


@dataclasses.dataclass(frozen=True)
class BlockMasses(WholeRowOp):
    """Takes the logits and their `Cut`, and adds up the kept weights in each block of classes."""

    name = "block_masses"

    def result_dtypes(self, dtype: np.dtype) -> Tree:
        return dtype

    def result_length(self, classes: int) -> int:
        return -(-classes // blocks.BLOCK)

    def on_rows(self, row: ArrayRow, narrow: np.dtype, *arguments: Tree) -> Array:
        logits, cut = arguments
        return blocks.in_blocks(cut.weights(row, logits, row.index)).sum(-1)

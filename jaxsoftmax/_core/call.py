"""An operation as JAX's rules see it: on flat lists of arrays, perhaps with batch axes in front."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.tree_util import PyTreeDef

from jaxsoftmax._core.dims import ArrayType, FlatDims, Tree
from jaxsoftmax._core.op import AxisNames, Op, Platform
from jaxsoftmax._core.settings import Settings

Runner = Callable[..., list[Array]]
"""`run(*operands, call=call)`."""


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    op: Op
    tree: PyTreeDef
    """The structure of the arguments."""
    settings: Settings
    batch_rank: int = 0
    """How many leading axes `vmap` has added that the operation does not know about."""

    def __repr__(self) -> str:
        return self.op.name

    def types(self, operands: Sequence[ArrayType]) -> tuple[Tree, ...]:
        """The types of the arguments, as the operation sees them."""
        return self.tree.unflatten(
            jax.ShapeDtypeStruct(x.shape[self.batch_rank :], x.dtype) for x in operands
        )

    def dims(self, operands: Sequence[ArrayType]) -> FlatDims:
        return FlatDims.of(self.op.dims(*self.types(operands)), operands, self.batch_rank)

    def result_tree(self, operands: Sequence[ArrayType]) -> PyTreeDef:
        return jax.tree.structure(self.op.dims(*self.types(operands)).results)

    def across(self, axis_name: AxisNames) -> "Call":
        return dataclasses.replace(self, op=self.op.across(axis_name)) if axis_name else self

    def apply(self, function: Callable[..., Tree], *operands: Array) -> list[Array]:
        """`function(*arguments)` for each entry of the batch."""
        return map_batch(
            lambda *arrays: jax.tree.leaves(function(*self.tree.unflatten(arrays))),
            self.batch_rank,
            *operands,
        )

    def reference(self, platform: Platform, *operands: Array) -> list[Array]:
        return self.apply(functools.partial(self.op.reference, platform), *operands)


def map_batch(function: Runner, rank: int, *operands: Array) -> list[Array]:
    """`vmap` over leading axes that broadcast."""
    if rank == 0:
        return function(*operands)
    is_single = all(x.shape[0] == 1 for x in operands)
    axes = [None if x.shape[0] == 1 and not is_single else 0 for x in operands]
    mapped = jax.vmap(functools.partial(map_batch, function, rank - 1), axes)
    return mapped(*(x[0] if axis is None else x for x, axis in zip(operands, axes, strict=True)))

"""Row operations that need loops or shapes, which no formula can express."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxsoftmax._backends.interface import Formula, RowCall
from jaxsoftmax._rows import primitive
from jaxsoftmax._rows.operations import working_dtype


@dataclasses.dataclass(frozen=True, repr=False)
class WholeRowCall(RowCall):
    """Its formula only ever sees whole arrays. A CPU runs the hand-written kernel of the same name."""

    kernel_modules: ClassVar[Mapping[str, str]] = {"cpu": "jaxsoftmax._sampling.cpu"}
    is_formula: ClassVar[bool] = False

    block: int | None = None
    """How many entries of a row each result stands for, if not all."""

    def result_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self.block is None:
            return super().result_shape(shape)
        return tuple(-(-size // self.block) if axis in self.axes else size for axis, size in enumerate(shape))


def reduce_whole_rows(
    formula: Formula, *operands: Any, dtypes: list[DTypeLike], block: int | None = None
) -> list[Array]:
    """`Rows.reduce` over the last axis, for a formula that may use all of JAX. Not differentiable."""
    flat, tree = jax.tree.flatten(operands)
    axes, results = (flat[0].ndim - 1,), tuple(jnp.dtype(dtype) for dtype in dtypes)
    call = WholeRowCall(formula, tree, axes, True, results, working_dtype(*dtypes), block=block)
    return primitive.bind(call, flat)

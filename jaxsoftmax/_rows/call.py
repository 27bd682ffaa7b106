"""Formulas, and how one is applied to the rows of arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxsoftmax._core.dims import ArrayType, Tree
from jaxsoftmax._core.op import AxisNames


class Row(Protocol):
    """The operations of a formula that each back end does in its own way.

    A formula is a function `formula(row, *operands)`. Apart from these operations it uses only
    element-wise `jax.numpy`, and never looks at shapes, so a back end may hand it whole arrays,
    registers or scalars.
    """

    @property
    def index(self) -> Array:
        """Each entry's position in its row."""

    def max(self, values: Array) -> Array:
        """The row's maximum, as a constant for differentiation. It may skip NaN."""

    def sum(self, values: Array) -> Array:
        """The row's sum, in any order. Linear, so JAX can transpose it."""

    def total(self, values: Array) -> Array:
        """The sum of non-negative values, to about 2 ULP however long the row is."""

    def exp(self, exponent: Array, lost: Array | None = None) -> Array:
        """`exp(exponent + lost)`, where `lost` is the rounding error that `exponent` carries.

        The result must not overflow. Where `exponent` is not finite, `lost` may hold anything.
        """


Formula = Callable[..., Tree]


@dataclasses.dataclass(frozen=True)
class RowCall:
    """A formula and how to apply it. The operands have one rank, and broadcast against each other."""

    formula: Formula
    operand_tree: PyTreeDef
    axes: tuple[int, ...]
    reduces: bool
    """Whether results have one value per row (`axes` kept, with length 1) or one per entry."""
    result_dtypes: tuple[np.dtype, ...]
    compute_dtype: np.dtype
    axis_name: AxisNames = ()
    fuses: bool = False
    """Whether a kernel may compute its operands itself, and so round them differently from XLA."""
    fuses_on_gpu: bool = False
    """Whether XLA fuses it with its neighbours on a GPU, which a kernel would prevent."""
    donated: int | None = None
    """The position of an operand that programs rarely need afterwards, so the result may take its memory."""
    overwritten: int | None = None
    """The position of the operand whose memory the result takes. Set during lowering."""
    temporaries: tuple[int, ...] = ()
    """The positions of full-sized operands that XLA computes in the same program. Set during lowering."""
    runs_once: bool = False
    """Whether the call is known to be outside any loop. Set during lowering."""
    linear: bool = False
    """Whether the formula is linear in its last operand, and JAX may want to transpose it."""

    @property
    def name(self) -> str:
        return getattr(self.formula, "__name__", type(self.formula).__name__).strip("_")

    @property
    def precise(self) -> bool:
        """False when every result is rounded to half precision, which hides float32's last bits."""
        return any(dtype.itemsize >= 4 for dtype in self.result_dtypes)

    def widen(self, x: Array) -> Array:
        return x.astype(self.compute_dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x

    def evaluate(self, row: Row, operands: Sequence[Array]) -> list[Array]:
        """Applies the formula to flat operands. Results are not yet rounded to `result_dtypes`."""
        return jax.tree.leaves(self.formula(row, *self.operand_tree.unflatten(map(self.widen, operands))))

    def result_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(1 if self.reduces and axis in self.axes else size for axis, size in enumerate(shape))


def joint_shape(operands: Sequence[ArrayType]) -> tuple[int, ...]:
    return tuple(jnp.broadcast_shapes(*(x.shape for x in operands)))


def whole_over(axes: Sequence[int], shape: tuple[int, ...], x: Array) -> Array:
    """`x`, broadcast over all of `axes` if it varies over any. They then merge into one dimension."""
    if all(x.shape[axis] == 1 for axis in axes):
        return x
    return jnp.broadcast_to(x, [shape[axis] if axis in axes else size for axis, size in enumerate(x.shape)])

"""Applies formulas to the rows of arrays."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.op import AxisNames, Implementation
from jaxsoftmax._rows.call import Formula, RowCall
from jaxsoftmax._rows.op import Transpose, apply


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The type that arithmetic is done in: float32, or the widest of `dtypes`."""
    wide = [d for d in dtypes if jnp.issubdtype(d, jnp.inexact) and jnp.dtype(d).itemsize >= 4]
    return np.result_type(np.float32, *wide)


@dataclasses.dataclass(frozen=True)
class Rows:
    """Which entries form a row, and what runs formulas on them.

    Operands are pytrees of arrays that have one rank and broadcast against each other. One with
    length 1 along `axes` holds a value per row. Static options ride along as static pytree nodes.
    """

    axes: tuple[int, ...]
    axis_name: AxisNames = ()
    implementation: Implementation = None
    fuses: bool = True
    fuses_on_gpu: bool = False
    """These two are as in `RowCall`."""

    @property
    def unfused(self) -> "Rows":
        """For calls that hand each other a row's maximum, and so must see the very same logits."""
        return dataclasses.replace(self, fuses=False)

    def map(self, formula: Formula, *operands: Tree, dtype: DTypeLike, donates_first: bool = False) -> Array:
        """Applies a formula that gives a value for each entry. It may take a donated operand's memory."""
        call, flat = self._call(formula, operands, False, [dtype])
        return apply(
            dataclasses.replace(call, donated=0 if donates_first else None), flat, self.implementation
        )[0]

    def reduce(self, formula: Formula, *operands: Tree, dtypes: list[DTypeLike]) -> list[Array]:
        """Applies a formula that gives one or more values for each row. `axes` stay, with length 1."""
        return apply(*self._call(formula, operands, True, dtypes), self.implementation)

    def linear(
        self, formula: Formula, transpose: Formula, *operands: Tree, dtype: DTypeLike, reduces: bool = False
    ) -> Array:
        """Applies a formula that is linear in its last operand, a full-sized tangent.

        Reverse mode calls `transpose` with the same operands, but the cotangent last.
        """
        call, flat = self._call(formula, operands, reduces, [dtype])
        call = dataclasses.replace(call, donated=len(flat) - 1, linear=True)
        return apply(call, flat, self.implementation, Transpose(transpose, reduces=False))[0]

    def _call(
        self, formula: Formula, operands: Tree, reduces: bool, dtypes: list[DTypeLike]
    ) -> tuple[RowCall, list[Array]]:
        flat, tree = jax.tree.flatten(operands)
        call = RowCall(
            formula,
            tree,
            self.axes,
            reduces,
            result_dtypes=tuple(jnp.dtype(d) for d in dtypes),
            compute_dtype=working_dtype(*dtypes, *(x.dtype for x in flat)),
            axis_name=self.axis_name,
            fuses=self.fuses,
            fuses_on_gpu=self.fuses_on_gpu,
        )
        return call, flat

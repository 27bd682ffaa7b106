"""Applies formulas to the rows of arrays."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsoftmax._backends.interface import Formula, Implementation, RowCall
from jaxsoftmax._rows import primitive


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
    axis_name: tuple[Hashable, ...] = ()
    implementation: Implementation = None
    fuses: bool = True

    @property
    def unfused(self) -> "Rows":
        """For calls that hand each other a row's maximum, and so must see the very same logits."""
        return dataclasses.replace(self, fuses=False)

    def map(self, formula: Formula, *operands: Any, dtype: DTypeLike, spends_first: bool = False) -> Array:
        """Applies a formula that gives a value for each entry. It may take a spent operand's memory."""
        call, flat = self._call(formula, operands, False, [dtype])
        return primitive.bind(dataclasses.replace(call, spent=0 if spends_first else None), flat)[0]

    def reduce(self, formula: Formula, *operands: Any, dtypes: list[DTypeLike]) -> list[Array]:
        """Applies a formula that gives one or more values for each row. `axes` stay, with length 1."""
        return primitive.bind(*self._call(formula, operands, True, dtypes))

    def linear(
        self, formula: Formula, transpose: Formula, *operands: Any, dtype: DTypeLike, reduces: bool = False
    ) -> Array:
        """Applies a formula that is linear in its last operand, a full-sized tangent.

        Reverse mode calls `transpose` with the same operands, but the cotangent last.
        """
        call, flat = self._call(formula, operands, reduces, [dtype])
        call = dataclasses.replace(call, spent=len(flat) - 1)
        return primitive.bind(call, flat, primitive.Transpose(transpose, reduces=False))[0]

    def _call(
        self, formula: Formula, operands: Any, reduces: bool, dtypes: list[DTypeLike]
    ) -> tuple[RowCall, list[Array]]:
        flat, tree = jax.tree.flatten(operands)
        compute_dtype = working_dtype(*dtypes, *(x.dtype for x in flat))
        result_dtypes = tuple(jnp.dtype(d) for d in dtypes)
        options = self.axis_name, self.implementation, self.fuses
        return RowCall(formula, tree, self.axes, reduces, result_dtypes, compute_dtype, *options), flat

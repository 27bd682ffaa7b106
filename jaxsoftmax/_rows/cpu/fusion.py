"""Moves the element-wise work that makes a call's operands into its CPU kernel.

XLA cannot fuse into a kernel, so `softmax(x / 8 + bias)` would write out its logits only to read them
back. The kernel instead takes `x` and `bias`, and XLA drops the steps if nothing else needs them.
Each step is rounded to its own type, as written, and `drift.py` says where that is safe.

The call also learns which operands are temporaries. A donated one gives its memory to the result, which
is always safe, because XLA first copies an operand that it still needs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.interpreters.mlir import ir

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.drift import Drift
from jaxsoftmax._core.producers import Source, Step, producer, sources
from jaxsoftmax._rows.call import Row, RowCall, joint_shape
from jaxsoftmax._rows.distribution import Logits
from jaxsoftmax._rows.reference import ArrayRow, pin


class _Recipe(NamedTuple):
    """A `Step` whose sources have been replaced by their positions among the kernel's operands."""

    function: Callable[..., Array]
    dtype: np.dtype
    inputs: tuple["_Recipe | int", ...]


def fuse(
    call: RowCall,
    given: list[Source],
    functions: ir.SymbolTable,
    runs_well: Callable[[RowCall, list[Source]], bool],
) -> tuple[RowCall, list[Source]]:
    """A call with the same results, and the arrays to give it."""
    shape = joint_shape(given)

    def read(x: Source, tolerated: Drift) -> Step | Source:
        # Steps that make a broadcast operand would be repeated for every row that shares it.
        is_once = x.shape == shape or all(x.shape[axis] == 1 for axis in call.axes)
        made = producer(x, call.compute_dtype, functions) if is_once else None
        return made if made is not None and made.drift <= tolerated else x

    if call.fuses and (made := list(map(read, given, _tolerated_drifts(call)))) != given:
        arrays = list(dict.fromkeys(source for x in made for source in sources(x)))
        formula = _Fused(call, tuple(_recipe(x, arrays) for x in made))
        fused = dataclasses.replace(call, formula=formula, operand_tree=jax.tree.structure([0] * len(arrays)))
        if joint_shape(arrays) == shape and runs_well(fused, arrays):
            return _with_temporaries(fused, made, arrays), arrays
    return _with_temporaries(call, given, given), given


def _tolerated_drifts(call: RowCall) -> list[Drift]:
    """For each operand. Logits and tangents come first and last, and only their absolute errors matter."""
    count = call.operand_tree.num_leaves
    parts = jax.tree.leaves(call.operand_tree.unflatten(range(count)), lambda x: isinstance(x, Logits))
    if any(isinstance(x, Logits) and x.temperature is not None for x in parts):
        return [Drift.ONE_SUM] * count  # A low temperature magnifies any error.
    absolute = (0, count - 1) if call.linear else (0,)
    return [Drift.CANCELLED if position in absolute else Drift.LAST_BITS for position in range(count)]


def _with_temporaries(call: RowCall, made: Sequence[Step | Source], arrays: list[Source]) -> RowCall:
    """`made` says how the operands that `call.donated` counts come from `arrays`."""
    shape = joint_shape(arrays)
    temporaries = tuple(i for i, x in enumerate(arrays) if x.shape == shape and x.is_temporary)
    donors = [] if call.donated is None or call.reduces else sources(made[call.donated])
    fitting = (i for i in temporaries if arrays[i] in donors and (arrays[i].dtype,) == call.result_dtypes)
    return dataclasses.replace(call, overwritten=next(fitting, None), temporaries=temporaries)


def _recipe(made: Step | Source, arrays: list[Source]) -> _Recipe | int:
    if isinstance(made, Source):
        return arrays.index(made)
    return _Recipe(made.function, made.dtype, tuple(_recipe(x, arrays) for x in made.inputs))


@dataclasses.dataclass(frozen=True)
class _Fused:
    call: RowCall
    recipes: tuple[_Recipe | int, ...]

    @property
    def __name__(self) -> str:
        return self.call.name

    def __call__(self, row: Row, *sources: Array) -> Tree:
        def make(recipe: _Recipe | int) -> Array:
            if isinstance(recipe, int):
                return sources[recipe]
            return self.call.widen(recipe.function(*map(make, recipe.inputs)).astype(recipe.dtype))

        operands = [make(recipe) for recipe in self.recipes]
        # Plain JAX runs this only if the kernel could not be built.
        return self.call.evaluate(row, list(map(pin, operands)) if isinstance(row, ArrayRow) else operands)

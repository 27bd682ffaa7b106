"""The one form that attention's arrays take inside the library.

All have one rank. Any leading axes are a batch, and broadcast. The last four are named by letters:
`t` for queries, `s` for keys, `k` for key heads, `g` for the query heads that share a key head, and
`h` for features.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._rows import working_dtype

_AXES = {"query": "tkgh", "output": "tkgh", "key": "skgh", "value": "skgh"}
SCORE_AXES = "kgts"
"""The axes of every other array. One with a value per query has length 1 along `s`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """Attention's inputs, or their tangents or gradients, where None stands for zero."""

    query: Tree
    key: Tree
    value: Tree
    bias: Tree = None
    mask: Tree = None
    start: Tree = None
    """Each query's first key. Causality, windows and lengths all come down to this and `stop`."""
    stop: Tree = None
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.query.dtype)

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_of(self)

    @property
    def lengths(self) -> dict[str, int]:
        return {**dict(zip("tkgh", self.query.shape[-4:], strict=True)), "s": self.key.shape[-4]}

    def with_spans(self) -> "Operands":
        """The same, with a `start` and `stop` even if every query sees every key."""
        if self.start is not None:
            return self
        start = jnp.zeros((1,) * self.query.ndim, jnp.int32)
        return dataclasses.replace(self, start=start, stop=start + self.lengths["s"])

    def result_types(self) -> "Result":
        """Without the batch axes, as are the gradients'."""
        t, k, g, _ = self.query.shape[-4:]
        per_query = self._type((k, g, t, 1))
        return Result(self._type(self.query.shape[-4:]), per_query, per_query)

    def gradient_types(self, with_bias: bool) -> "Operands":
        """Nothing is summed over the batch or over the bias's heads, so threads need not share an entry."""
        query, key = (self._type(x.shape[-4:]) for x in (self.query, self.key))
        bias = self._type((*self.query.shape[-3:-1], *self.bias.shape[-2:])) if with_bias else None
        return Operands(query, key, key, bias)

    def _type(self, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, self.dtype)


class Result(NamedTuple):
    output: Tree
    top: Tree
    """Each query's largest score, a constant for differentiation. Added to it, `log(total)` can be lost."""
    total: Tree
    """The sum of `exp(score - top)`, or 1 for a query with no key."""


class Adjoint(NamedTuple):
    """What the backward pass needs besides the operands.

    A score's probability is `exp(score - top) * share`, and its gradient is that times
    `dot(output, value) - mean`.
    """

    output: Array
    """The output's cotangent."""
    top: Array
    share: Array
    mean: Array


def batch_of(tree: Tree) -> tuple[int, ...]:
    return tuple(jnp.broadcast_shapes(*(x.shape[:-4] for x in jax.tree.leaves(tree))))


def axes_of(name: str) -> str:
    return _AXES.get(name, SCORE_AXES)


def by_name(tree: Tree) -> dict[str, Tree]:
    return {path[-1].name: x for path, x in jax.tree.leaves_with_path(tree)}


def map_axes(function: Callable[..., Tree], tree: Tree, *others: Tree) -> Tree:
    """Calls `function(axes, array, ...)` on each array, with the letters of its last four axes."""
    return jax.tree.map_with_path(
        lambda path, *arrays: function(axes_of(path[-1].name), *arrays), tree, *others
    )


def like_scores(per_query: Array) -> Array:
    """From the axes of the output to those of the scores."""
    return jnp.moveaxis(per_query, -4, -2)


def like_output(per_query: Array) -> Array:
    return jnp.moveaxis(per_query, -2, -4)

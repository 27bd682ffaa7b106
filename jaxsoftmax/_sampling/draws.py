"""Draws classes by the Gumbel-max trick, down a tree: a group of blocks, a block of it, a class of that.

The winner of a race among blocks, each weighing as much as its classes together, is distributed as the
block of the winner among all classes. So a draw needs noise for a few hundred entries at most.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim
from jax.typing import DTypeLike

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._core.primitive import bind
from jaxsoftmax._rows import Logits, Row, Rows
from jaxsoftmax._rows.call import Formula
from jaxsoftmax._rows.reference import ArrayRow
from jaxsoftmax._sampling.blocks import BLOCK, in_blocks
from jaxsoftmax._sampling.cut import Cut
from jaxsoftmax._sampling.noise import Words, exponential
from jaxsoftmax._sampling.op import BlockMasses

_DEEPEST = 5  # Enough levels of blocks for any int32 length. One that is not needed changes no draw.
_LARGEST_SINGLE_RACE = 2**21  # Entries whose noise costs an accelerator less than launching a tree's kernels.


class Noise(NamedTuple):
    seed: Words
    draw: Array
    """A different number for each draw. Its shape is theirs."""
    greedy: Array | None
    """Rows whose first class with any weight always wins."""
    skipped: Array | None = None
    """How many of a draw's random numbers belong to the races below this one."""


class _Window(NamedTuple):
    """The part of a level that each draw races in."""

    first: Array | None = None
    """The first entry of the block that won the race above."""
    start: Array | None = None
    """Where the window starts: before `first`, if the block is a short one at the end."""

    @classmethod
    def at(cls, first: Array, length: int) -> "_Window":
        return cls(first, jnp.minimum(first, max_dim(length - BLOCK, 0)))

    def of(self, level: Array) -> Array:
        if self.start is None:
            return level
        size = min_dim(level.shape[-1], BLOCK)
        cut_out = functools.partial(lax.dynamic_slice, slice_sizes=(size,), allow_negative_indices=False)
        return jnp.vectorize(cut_out, signature="(n),(one)->(size)")(level, self.start)

    def locate(self, position: Array) -> Array:
        return position if self.start is None else self.start + position


_WHOLE_LEVEL = _Window()


def draw(implementation: Implementation, logits: Logits, cut: Cut, noise: Noise) -> Array:
    """A class along the last axis for each of `noise.draw`, or -1."""
    length = logits.x.shape[-1]
    entries = length * math.prod(noise.draw.shape)
    if isinstance(entries, int) and length > BLOCK and 0 < entries <= _LARGEST_SINGLE_RACE:
        tree, race = (functools.partial(way, implementation) for way in (_draw_down_tree, _draw_class))
        return lax.platform_dependent(logits, cut, noise, cpu=tree, default=race)
    return _draw_down_tree(implementation, logits, cut, noise)


def _draw_down_tree(implementation: Implementation, logits: Logits, cut: Cut, noise: Noise) -> Array:
    levels = [logits.x]
    while len(levels) <= _DEEPEST and not (isinstance(width := levels[-1].shape[-1], int) and width <= BLOCK):
        if len(levels) == 1:
            levels.append(bind(BlockMasses(implementation=implementation), logits, cut))
        else:
            levels.append(_reduce(implementation, _sum, in_blocks(levels[-1]), dtype=cut.top.dtype)[..., 0])

    window = _WHOLE_LEVEL
    for level in range(len(levels) - 1, 0, -1):
        own_noise = noise._replace(skipped=jnp.full((1,) * logits.x.ndim, level * BLOCK, jnp.int32))
        block = _reduce(implementation, _race, window.of(levels[level]), window, own_noise, dtype=jnp.int32)
        window = _Window.at(block * BLOCK, levels[level - 1].shape[-1])
    return _draw_class(implementation, logits, cut, noise, window)


def _draw_class(
    implementation: Implementation, logits: Logits, cut: Cut, noise: Noise, window: _Window = _WHOLE_LEVEL
) -> Array:
    seen = Logits(window.of(logits.x), jax.tree.map(window.of, logits.keep), logits.temperature)
    return _reduce(implementation, _class_race, seen, cut, window, noise, dtype=jnp.int32)


def _reduce(implementation: Implementation, formula: Formula, *operands: Tree, dtype: DTypeLike) -> Array:
    last_axis = jax.tree.leaves(operands)[0].ndim - 1
    return Rows((last_axis,), (), implementation).reduce(formula, *operands, dtypes=[dtype])[0]


def _sum(row: Row, masses: Array) -> Array:
    return row.sum(masses)


def _race(row: Row, weights: Array, window: _Window, noise: Noise) -> Array:
    if window.first is not None:
        weights = jnp.where(window.locate(row.index) >= window.first, weights, 0)
    number = row.index if noise.skipped is None else noise.skipped + row.index
    # This is exp(log(weights) + Gumbel noise), which has the same winner and takes one logarithm, not three.
    scores = weights / exponential(noise.seed, (noise.draw, number), weights.dtype)
    if noise.greedy is not None:
        scores = jnp.where(noise.greedy, jnp.sign(weights), scores)
    return window.locate(_first_maximum(row, scores))


def _class_race(row: Row, logits: Logits, cut: Cut, window: _Window, noise: Noise) -> Array:
    winner = _race(row, cut.weights(row, logits, window.locate(row.index)), window, noise)
    return jnp.where(cut.threshold < jnp.inf, winner, -1)


def _first_maximum(row: Row, scores: Array) -> Array:
    if isinstance(row, ArrayRow) and not row.axis_name:
        # In two passes XLA might compute the scores twice, and round them differently. A kernel never does.
        return jnp.argmax(scores, row.axes[0], keepdims=True).astype(jnp.int32)
    negated = row.max(jnp.where(scores == row.max(scores), -row.index.astype(scores.dtype), -jnp.inf))
    return -negated.astype(jnp.int32)

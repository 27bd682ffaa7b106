"""Finds the cut of top-k and top-p without sorting, in plain JAX."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._rows import Distribution, Logits
from jaxsoftmax._rows.reference import ArrayRow
from jaxsoftmax._sampling.cut import MOST_CLASSES, Cut, uncut

_LAUNCH_BOUND = 2**21  # Entries.


def find_cut(
    row: ArrayRow, narrow: np.dtype, logits: Logits, top_k: Array | None, top_p: Array | None
) -> Cut:
    """Top-k, then top-p. Each finds a threshold, and how many of the classes that equal it are needed."""
    bits = 1 + jnp.finfo(logits.x.dtype).nexp + jnp.finfo(narrow).nmant  # The rest of a widened logit is 0.
    top, threshold = uncut(row, logits)
    x, ties = Distribution(row, logits).x, jnp.zeros_like(top, jnp.int32)

    def count(chosen: Array) -> Array:
        return jnp.sum(chosen, row.axes, jnp.int32, keepdims=True)

    def weigh(values: Array) -> Array:
        return Distribution(row, Logits(values, None, logits.temperature), top).weights

    if top_k is not None:
        top_k = jnp.where(top_k == 0, MOST_CLASSES, top_k)
        threshold = jnp.maximum(threshold, _highest(row, bits, x, [jnp.int32(1)], top_k))
        ties = top_k - count(x > threshold)
    if top_p is not None:
        weights = jnp.where(x >= threshold, weigh(x), 0)
        # As in `row.total`, the coarse parts add up exactly in any order. One split serves all steps.
        grid = row.sum(weights)
        coarse = (grid + weights) - grid
        parts = [coarse, weights - coarse]

        def mass_above(level: Array) -> Array:
            return jnp.add(*(row.sum(jnp.where(x > level, part, 0)) for part in parts))

        total = mass_above(threshold) + ties.astype(top.dtype) * weigh(threshold)
        goal = jnp.maximum(top_p * total, 1)  # The first class weighs 1.
        found = jnp.where(top_p < 1, _highest(row, bits, x, parts, goal), -jnp.inf)
        # 0.3 is a little more in float32, yet three of ten equal classes should reach it.
        missing = (goal - mass_above(found)) * (1 - jnp.finfo(goal.dtype).epsneg)
        needed = jnp.maximum(jnp.ceil(missing / weigh(found)).astype(jnp.int32), 1)
        stricter = (found > threshold) | ((found == threshold) & (needed < ties))
        threshold, ties = jnp.where(stricter, found, threshold), jnp.where(stricter, needed, ties)
    return Cut(top, threshold, count(jnp.cumsum(x == threshold, row.axes[0], jnp.int32) < ties))


def _highest(row: ArrayRow, bits: int, x: Array, parts: list[Array], goal: Array) -> Array:
    """The highest threshold at and above which `parts` add up to `goal`, or -inf.

    Floats are ranked as integers, and the rank is found a digit at a time, from the sign down.
    """
    axes, integer = row.axes, jnp.iinfo(f"int{8 * x.dtype.itemsize}")
    infinity = np.array(np.inf, x.dtype).view(integer.dtype).item()

    def to_float(rank: Array) -> Array:
        magnitude = lax.bitcast_convert_type(jnp.abs(jnp.maximum(rank, -infinity)), x.dtype)
        return jnp.where(rank < 0, -magnitude, magnitude)

    def search(digit_bits: int, sum_each: Callable[[Tree, tuple[int, ...]], Tree]) -> Array:
        def step(rank: Array, unit: Array) -> tuple[Array, None]:
            trials = [x >= to_float(rank + digit * unit) for digit in range(1, 2**digit_bits)]
            sums = sum_each([[jnp.where(trial, part, 0) for part in parts] for trial in trials], axes)
            digit = sum((jnp.expand_dims(sum(own), axes) >= goal).astype(rank.dtype) for own in sums)
            return rank + digit * unit, None

        shifts = integer.bits - digit_bits - jnp.arange(0, bits, digit_bits, dtype=integer.dtype)
        per_row = row.max(x).astype(goal.dtype) + goal  # The carry must vary wherever these do.
        lowest = jnp.full_like(per_row, integer.min, integer.dtype)
        return to_float(lax.scan(step, lowest, 1 << shifts)[0])

    # A GPU pays for each launch, so it takes all of a step's sums in one reduction. On a small input
    # launches are all that it pays for, and wider steps make them fewer.
    is_small = isinstance(x.size, int) and x.size < _LAUNCH_BOUND
    return lax.platform_dependent(
        cuda=lambda: search(4 if is_small else 2, _sum_jointly), default=lambda: search(2, _sum_apart)
    )


def _sum_apart(arrays: Tree, axes: tuple[int, ...]) -> Tree:
    return jax.tree.map(lambda array: array.sum(axes, array.dtype), arrays)


def _sum_jointly(arrays: Tree, axes: tuple[int, ...]) -> Tree:
    zeros = jax.tree.map(lambda array: np.zeros((), array.dtype), arrays)
    return lax.reduce(arrays, zeros, functools.partial(jax.tree.map, lax.add), axes)

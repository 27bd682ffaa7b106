"""Turns temperature, top-k, top-p and min-p into a cut of each row. Classes lie along the last axis."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsoftmax._core.op import Implementation
from jaxsoftmax._core.primitive import bind
from jaxsoftmax._rows import Distribution, Logits, Row, Rows, working_dtype
from jaxsoftmax._sampling.cut import MOST_CLASSES, Cut, uncut
from jaxsoftmax._sampling.op import Search


class Filters(NamedTuple):
    top_k: Array | None = None
    top_p: Array | None = None
    min_p: Array | None = None


def truncate(
    implementation: Implementation, logits: Logits, filters: Filters
) -> tuple[Logits, Cut, Array | None]:
    """The logits at a positive temperature, their cut, and the greedy rows, which keep only their maxima."""
    temperature, greedy, in_range = logits.temperature, None, []

    def within(value: Array | None, highest: float) -> Array | None:
        if value is None:
            return None
        in_range.append((value >= 0) & (value <= highest))
        return jnp.where(in_range[-1], value, 0)

    filters = Filters(*map(within, filters, (MOST_CLASSES, 1, 1)))
    if (temperature := within(temperature, math.inf)) is not None:
        greedy = _is_greedy(temperature)
        logits = logits._replace(temperature=jnp.where(greedy, 1, temperature))
        min_p = jnp.zeros_like(temperature) if filters.min_p is None else filters.min_p
        filters = filters._replace(min_p=jnp.where(greedy, 1, min_p))
    cut = _find_cut(implementation, logits, filters)
    for valid in in_range:
        cut = cut._replace(threshold=jnp.where(valid, cut.threshold, jnp.inf))
    return logits, cut, greedy


def kept_classes(implementation: Implementation, logits: Logits, filters: Filters) -> Array:
    if logits.temperature is not None:  # Of a greedy row's maxima, only the first is ever drawn.
        top_k = jnp.int32(0) if filters.top_k is None else filters.top_k
        filters = filters._replace(top_k=jnp.where(_is_greedy(logits.temperature) & (top_k >= 0), 1, top_k))
    logits, cut, _ = truncate(implementation, logits, filters)
    return Rows((logits.x.ndim - 1,), (), implementation).map(_kept, logits, cut, dtype=bool)


def _kept(row: Row, logits: Logits, cut: Cut) -> Array:
    p = Distribution(row, logits, cut.top)
    return p.present & cut.keeps(p.x, row.index)


def _is_greedy(temperature: Array) -> Array:
    return jnp.abs(temperature) < jnp.finfo(temperature.dtype).tiny


def _find_cut(implementation: Implementation, logits: Logits, filters: Filters) -> Cut:
    """The temperature is positive, and the filters are in range."""
    dtype, (top_k, top_p, min_p) = working_dtype(logits.x.dtype), filters
    if top_k is None and top_p is None:
        top, threshold = Rows((logits.x.ndim - 1,), (), implementation).reduce(
            uncut, logits, dtypes=[dtype, dtype]
        )
        cut = Cut(top, threshold, jnp.full((1,) * top.ndim, MOST_CLASSES, jnp.int32))
    else:
        cut = bind(Search(implementation=implementation), logits, top_k, top_p)
    return cut if min_p is None else _apply_min_p(cut, min_p, logits.temperature)


def _apply_min_p(cut: Cut, min_p: Array, temperature: Array | None) -> Cut:
    gap = jnp.log(min_p) * (1 if temperature is None else jnp.where(min_p < 1, temperature, 1))
    floor = cut.top + gap
    # Beside a large maximum, rounding down could let in a class that is far too unlikely.
    floor = jnp.where(floor - cut.top < gap, jnp.nextafter(floor, jnp.inf), floor)
    stricter = floor > cut.threshold
    return Cut(cut.top, jnp.maximum(floor, cut.threshold), jnp.where(stricter, MOST_CLASSES, cut.last_tie))

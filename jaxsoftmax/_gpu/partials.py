"""Partial results of a reduction, which merge in any order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._core.expressions import Node

T = TypeVar("T")


def pairwise(merge: Callable[[T, T], T], items: Sequence[T]) -> T:
    half = len(items) // 2
    return merge(pairwise(merge, items[:half]), pairwise(merge, items[half:])) if half else items[0]


class Maximum(NamedTuple):
    value: Array

    def add(self, values: Sequence[Array]) -> "Maximum":
        return self.merge(Maximum(pairwise(lax.max, values)))

    def merge(self, other: "Maximum") -> "Maximum":
        return Maximum(lax.max(self.value, other.value))


class Sum(NamedTuple):
    """It may be wider than its terms."""

    value: Array

    def add(self, values: Sequence[Array]) -> "Sum":
        return self.merge(Sum(pairwise(lax.add, values).astype(self.value.dtype)))

    def merge(self, other: "Sum") -> "Sum":
        return Sum(self.value + other.value)


class CompensatedSum(NamedTuple):
    """A sum, and what rounding has taken from it."""

    rounded: Array
    error: Array

    @property
    def value(self) -> Array:
        return jnp.where(jnp.abs(self.rounded) < jnp.inf, self.rounded + self.error, self.rounded)

    def add(self, values: Sequence[Array]) -> "CompensatedSum":
        rounded, error = _two_sum(self.rounded, pairwise(lax.add, values))
        return CompensatedSum(rounded, self.error + error)

    def merge(self, other: "CompensatedSum") -> "CompensatedSum":
        # Symmetric to the last bit, so the threads that swap these all end with one value.
        rounded, error = _two_sum(self.rounded, other.rounded)
        return CompensatedSum(rounded, (self.error + other.error) + error)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` and its exact rounding error (Knuth)."""
    rounded = a + b
    from_b = rounded - a
    return rounded, (a - (rounded - from_b)) + (b - from_b)


Partial = Maximum | Sum | CompensatedSum


def empty(reduction: Node, precise: bool) -> Partial:
    is_float = jnp.issubdtype(reduction.dtype, jnp.floating)
    if reduction.operation == "row_max":
        return Maximum(jnp.asarray(-jnp.inf if is_float else jnp.iinfo(reduction.dtype).min, reduction.dtype))
    if not (precise and is_float):
        return Sum(jnp.zeros((), reduction.dtype))
    # Hopper adds float64 at half the speed of float32, which is far cheaper than compensating.
    zero = jnp.zeros((), jnp.float64)
    return CompensatedSum(zero, zero) if reduction.dtype == jnp.float64 else Sum(zero)


def merge(these: Sequence[Partial], those: Sequence[Partial]) -> list[Partial]:
    return [a.merge(b) for a, b in zip(these, those, strict=True)]  # type: ignore[arg-type]

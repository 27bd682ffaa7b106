"""Names for an operation's axes, from which its result types, `vmap` and sharding all follow."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

Tree = Any
"""A pytree."""
Shape = tuple[int, ...]
Names = Sequence[str]


class ArrayType(Protocol):
    """An array, or anything that describes one."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


@dataclasses.dataclass(frozen=True)
class ResultType:
    """An axis that is not as long as the dimension that it names, such as a reduced one, is never split."""

    names: str
    shape: Shape
    dtype: np.dtype
    is_merged: bool = False
    """Whether the operation itself combines the parts on `axis_name`, and gives every device the same."""


class Dims(NamedTuple):
    """Axes with the same name have one length, or length 1, and are split over devices alike.

    A result that lacks a split dimension is summed over the devices, unless it `is_merged`.
    """

    arguments: Tree
    """For each array, the names of its axes, such as "entries width"."""
    results: Tree
    """For each array, a `ResultType`."""
    whole: Collection[str] = ()
    """Dimensions that must not be split."""
    collective: Names = ()
    """Dimensions whose mesh axes the operation must be told about, through `Op.across`."""


class Axes(NamedTuple):
    """The dimension that each axis of an array follows, or None."""

    names: tuple[str | None, ...]
    shape: Shape

    def spec(self, mesh_axes: Mapping[str, tuple[str, ...]]) -> jax.P:
        return jax.P(*(mesh_axes.get(name or "") or None for name in self.names))


class FlatDims(NamedTuple):
    """`Dims` for a flat list of operands, with any batch axes in front."""

    operands: list[Axes]
    results: list[Axes]
    result_types: list[ResultType]
    whole: Collection[str]
    collective: Names

    @classmethod
    def of(cls, dims: Dims, operands: Sequence[ArrayType], batch_rank: int) -> "FlatDims":
        batch = [f"batch{axis}" for axis in range(batch_rank)]
        names = [batch + own.split() for own in jax.tree.leaves(dims.arguments)]
        lengths = _lengths(zip(names, (x.shape for x in operands), strict=True))

        def axes(names: Names, shape: Shape) -> Axes:
            pairs = zip(names, shape, strict=True)
            return Axes(
                tuple(name if 1 != size == lengths.get(name) else None for name, size in pairs), shape
            )

        types, batch_shape = jax.tree.leaves(dims.results), tuple(lengths[name] for name in batch)
        return cls(
            [axes(own, x.shape) for own, x in zip(names, operands, strict=True)],
            [axes(batch + x.names.split(), batch_shape + x.shape) for x in types],
            types,
            dims.whole,
            dims.collective,
        )


def numbered(prefix: str, count: int) -> str:
    """Names for a run of axes."""
    return " ".join(f"{prefix}{axis}" for axis in range(count))


def sum_to(x: Array, shape: Shape) -> Array:
    """Undoes broadcasting from `shape`."""
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return x.sum(axes, keepdims=True) if axes else x


def _lengths(arrays: Iterable[tuple[Names, Shape]]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for names, shape in arrays:
        for name, size in zip(names, shape, strict=True):
            if lengths.get(name, 1) == 1:
                lengths[name] = size
    return lengths

"""Describes where each row of each array lies in memory, so that no axis needs to be moved."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxsoftmax._core.dims import ArrayType
from jaxsoftmax._rows.call import RowCall, joint_shape


@dataclasses.dataclass(frozen=True)
class ArrayView:
    """One array, flattened. Strides count entries, and are 0 wherever the array is broadcast."""

    dtype: np.dtype
    batch_strides: tuple[int, ...]
    stride: int
    """From one entry of a row to the next."""
    is_whole: bool
    """Whether it is broadcast along no axis."""


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """A joint shape, with the axes that form a row merged into one."""

    before: tuple[int, ...]
    length: int
    after: tuple[int, ...]
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @staticmethod
    def of(operands: Sequence[ArrayType], axes: tuple[int, ...]) -> "RowLayout":
        """The axes must be adjacent: see `are_adjacent`."""
        shape = joint_shape(operands)
        first = min((axis for axis in axes if shape[axis] > 1), default=len(shape))
        before = tuple(size for size in shape[:first] if size > 1)
        after = tuple(
            size for axis, size in enumerate(shape) if axis > first and axis not in axes and size > 1
        )
        return RowLayout(before, math.prod(shape[axis] for axis in axes), after, shape, axes)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.before + self.after

    @property
    def rows(self) -> int:
        return math.prod(self.batch)

    def view(self, array: ArrayType) -> ArrayView:
        """The array must span all of the row's axes or none of them."""
        shape = array.shape
        strides = {
            axis: math.prod(shape[axis + 1 :]) if size > 1 else 0
            for axis, size in enumerate(shape)
            if self.shape[axis] > 1
        }
        along_row = [stride for axis, stride in strides.items() if axis in self.axes]
        across_rows = tuple(stride for axis, stride in strides.items() if axis not in self.axes)
        return ArrayView(array.dtype, across_rows, min(along_row, default=0), shape == self.shape)


def result_types(call: RowCall, shape: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(call.result_shape(shape), dtype) for dtype in call.result_dtypes]


def are_adjacent(axes: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether one stride leads through all of `axes`."""
    long = [axis for axis in axes if shape[axis] > 1]
    return not long or all(axis in axes or shape[axis] == 1 for axis in range(min(long), max(long)))

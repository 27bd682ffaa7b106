"""Checks the labels and options that both cross-entropies take."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsoftmax._arguments import NUMBERS, Arguments
from jaxsoftmax._losses.cross_entropy_formulas import Indices, Options
from jaxsoftmax._rows import nan_where

_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "label_smoothing": ("between 0 and 1", lambda x: (x >= 0) & (x <= 1)),
    "z_loss": ("finite and not negative", lambda x: (x >= 0) & (x < math.inf)),
    "soft_cap": ("finite and positive", lambda x: (x > 0) & (x < math.inf)),
}


class LossArguments(Arguments):
    """`options` and `ignore_index` run on every call, and the others inside `jax.jit`."""

    def options(self, *values: Any) -> Options:
        return Options(*map(self._option, Options._fields, values))

    def _option(self, argument: str, value: Any) -> Any:
        if not isinstance(value, NUMBERS):
            return self.optional_array(argument, value)
        description, allows = _RANGES[argument]
        if not allows(value):
            raise self.invalid(argument, f"must be {description}, got {value}")
        return float(value) or None

    def option_arrays(self, options: Options, dtype: np.dtype) -> dict[str, Array]:
        """The options in use. A traced one cannot raise, so it becomes NaN where it is out of range."""
        given = {name: self.floats(name, x) for name, x in options._asdict().items() if x is not None}
        return {name: nan_where(~_RANGES[name][1](x), x.astype(dtype)) for name, x in given.items()}

    def ignore_index(self, value: Any) -> Any:
        if value is None or (type(value) is int and abs(value) < 2**31):
            return value
        index = self.array("ignore_index", value)
        if index.shape or not jnp.issubdtype(index.dtype, jnp.integer):
            raise self.invalid("ignore_index", f"must be an int or None, got {value!r}", TypeError)
        return index

    def indices(
        self,
        labels: Array,
        shape: tuple[int, ...],
        classes: int,
        axis_name: tuple[Hashable, ...],
        ignore_index: Array | None,
    ) -> Indices:
        """Integer labels for rows of this shape, of which each device holds this many classes."""
        if not jnp.issubdtype(labels.dtype, jnp.integer):
            raise self.invalid("labels", f"must be class indices, got dtype {labels.dtype}", TypeError)
        if labels.shape not in (shape, ()):
            raise self.invalid(
                "labels", f"has shape {labels.shape}, but needs one index per row: shape {shape}"
            )
        labels = jnp.broadcast_to(labels, shape) if labels.shape != shape else jnp.asarray(labels)
        labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
        classes *= math.prod(map(lax.axis_size, axis_name))
        label = jnp.where((labels >= 0) & (labels < classes), labels.astype(jnp.int32), -1)
        if ignore_index is None:
            return Indices(label)
        with jax.numpy_dtype_promotion("standard"):
            counted = labels != ignore_index
        return Indices(jnp.where(counted, label, 0), counted)

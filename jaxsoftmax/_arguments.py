"""Checks the arguments of public functions and brings them to one form."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.op import AxisNames, Implementation
from jaxsoftmax._rows import Logits, Rows, working_dtype

Axis = int | Sequence[int] | None
AxisName = Hashable | Sequence[Hashable]
ArrayInput = jax.typing.ArrayLike | Sequence[Any]

T = TypeVar("T")

NUMBERS = (float, int, np.floating, np.integer)


class RowOptions(NamedTuple):
    """The static options that make `Rows`, once the input's rank is known."""

    axis: int | tuple[int, ...] | None
    axis_name: AxisNames = ()
    implementation: Implementation = None


_along = functools.lru_cache(maxsize=64)(RowOptions)


@dataclasses.dataclass(frozen=True, eq=False)
class Arguments:
    """The checks for one public function, whose name goes into every message.

    Those down to `count` run on every call, to make values that `jax.jit` accepts.
    The others run inside it, once for each shape.
    """

    function: str

    def invalid(self, argument: str, problem: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"{self.function}: `{argument}` {problem}")

    def array(self, argument: str, value: Any) -> Any:
        if isinstance(value, jax.Array) or (type(value) is np.ndarray and value.dtype.char in "?fdil"):
            return value
        try:
            return jnp.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise self.invalid(argument, f"must be a numeric array, got {value!r:.80}", TypeError) from error

    def optional_array(self, argument: str, value: Any) -> Any:
        return None if value is None else self.array(argument, value)

    def axis(self, axis: Any) -> int | tuple[int, ...] | None:
        if axis is None or type(axis) is int:
            return axis
        try:
            return tuple(map(_index, axis)) if isinstance(axis, Sequence) or np.ndim(axis) else _index(axis)
        except TypeError:
            problem = f"must be an int, a sequence of ints or None, got {axis!r}"
            raise self.invalid("axis", problem, TypeError) from None

    def axis_name(self, names: AxisName) -> AxisNames:
        return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)

    def implementation(self, value: Implementation) -> Implementation:
        if value is not None and not (isinstance(value, str) and value in ("xla", "kernel")):
            raise self.invalid("implementation", f"must be None, 'xla' or 'kernel', got {value!r}")
        return value

    def row_options(self, axis: Axis, axis_name: AxisName, implementation: Implementation) -> RowOptions:
        if type(axis) is int and axis_name is None and implementation is None:
            return _along(axis)  # The usual call. Building this anew would add a tenth to a small one.
        return RowOptions(self.axis(axis), self.axis_name(axis_name), self.implementation(implementation))

    def temperature(self, value: object) -> Any:
        """The temperature, or None for the usual 1, which then costs nothing."""
        if not isinstance(value, NUMBERS):
            return self.array("temperature", value)
        if not value >= 0:
            raise self.invalid("temperature", f"must be zero or positive, got {value}")
        return None if value == 1 else float(value)

    def count(self, argument: str, value: object, least: int = 1) -> int:
        try:
            number = _index(value)
        except TypeError:
            raise self.invalid(argument, f"must be an int, got {value!r}", TypeError) from None
        if number < least:
            raise self.invalid(argument, f"must be at least {least}, got {value}")
        return number

    def floats(self, argument: str, x: jax.typing.ArrayLike) -> Array:
        """`x` as a real floating-point array. Integers and booleans become the default float."""
        x = jnp.asarray(x)
        if jnp.issubdtype(x.dtype, jnp.floating):
            return x.astype(x.dtype)  # Drops weak typing.
        if jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == jnp.bool_:
            return x.astype(jnp.result_type(float))
        raise self.invalid(argument, f"must hold real numbers, got dtype {x.dtype}", TypeError)

    def booleans(self, argument: str, mask: Any) -> Array:
        mask = jnp.asarray(mask)
        if mask.dtype != jnp.bool_:
            raise self.invalid(argument, f"must be boolean (True = kept), got dtype {mask.dtype}", TypeError)
        return mask

    def align(self, **arrays: Array | None) -> list[Any]:
        """Gives the arrays one rank, and the first their joint shape. The others are not expanded."""
        given = {name: x for name, x in arrays.items() if x is not None}
        (first, head), *others = given.items()
        shape = head.shape
        for name, x in others:
            try:
                shape = tuple(jnp.broadcast_shapes(shape, x.shape))
            except (TypeError, ValueError):
                problem = (
                    f"has shape {x.shape}, which does not broadcast with `{first}` of shape {head.shape}"
                )
                raise self.invalid(name, problem) from None
        aligned = {name: jnp.expand_dims(x, range(len(shape) - x.ndim)) for name, x in given.items()}
        if head.shape != shape:
            aligned[first] = jnp.broadcast_to(aligned[first], shape)
        return [aligned.get(name) for name in arrays]

    def broadcasts_to(self, argument: str, x: Array, shape: tuple[int, ...], meaning: str) -> Array:
        """`x` with the rank of `shape`, which it must not enlarge."""
        if not fits(x.shape, shape):
            problem = f"has shape {x.shape}, which does not broadcast to {meaning}, {shape}"
            raise self.invalid(argument, problem)
        return x.reshape((1,) * (len(shape) - x.ndim) + x.shape)

    def rows(self, ndim: int, options: RowOptions) -> Rows:
        axis, axis_name, implementation = options
        for name in axis_name:
            try:
                jax.lax.axis_size(name)
            except NameError:
                raise self.invalid("axis_name", f"{name!r} is not an axis of any enclosing map") from None
        rank = max(ndim, 1)  # A 0-d input is one class.
        listed = range(ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        if not all(-rank <= a < rank for a in listed):
            raise self.invalid("axis", f"{axis} is out of range for an input with {ndim} dimensions")
        axes = sorted({a % rank for a in listed})
        if len(axes) < len(listed):
            raise self.invalid("axis", f"{axis} names an axis twice")
        return Rows(tuple(axes) if ndim else (), axis_name, implementation)

    def per_row(self, argument: str, value: Array, shape: tuple[int, ...], rows: Rows) -> Array:
        """An option with a value for each row, given the rank of the input."""
        batch = without_axes(shape, rows.axes)
        given = value.shape
        if value.ndim == len(shape) and math.prod(given[axis] for axis in rows.axes) == 1:
            value = value.squeeze(rows.axes)
        if not fits(value.shape, batch):
            raise self.invalid(argument, f"has shape {given}, but needs one value per row: shape {batch}")
        return jnp.expand_dims(jnp.expand_dims(value, range(len(batch) - value.ndim)), rows.axes)

    def logits(
        self,
        argument: str,
        x: Array,
        options: RowOptions,
        where: Array | None,
        temperature: Array | None = None,
    ) -> tuple[Rows, Logits]:
        where = None if where is None else self.booleans("where", where)
        x, where = self.align(**{argument: self.floats(argument, x), "where": where})
        rows = self.rows(x.ndim, options)
        if temperature is not None:
            temperature = self.floats("temperature", temperature).astype(working_dtype(x.dtype))
            temperature = self.per_row("temperature", temperature, x.shape, rows)
        return rows, Logits(x, where, temperature)


def fits(own: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `own` broadcasts to `shape` without enlarging it."""
    return len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))


def without_axes(shape: tuple[T, ...], axes: tuple[int, ...]) -> tuple[T, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _index(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError
    return operator.index(value)

"""Row formulas in plain `jax.numpy`: the definition, which runs on every platform."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._core.derivatives import refined
from jaxsoftmax._core.op import AxisNames
from jaxsoftmax._rows.call import RowCall, joint_shape

_SHORT_ROW = 16  # Sums this short are accurate in any order.


class ArrayRow:
    """`Row` operations on whole arrays, for all rows at once."""

    def __init__(
        self, shape: tuple[int, ...], axes: tuple[int, ...], axis_name: AxisNames = (), precise: bool = True
    ):
        self.shape, self.axes, self.axis_name, self.precise = shape, axes, axis_name, precise
        self.length = math.prod(shape[axis] for axis in axes)

    def holds_at_most(self, entries: int) -> bool:
        """Whether a row is known to be this short: it is not split over devices, and has a static length."""
        return isinstance(self.length, int) and self.length <= entries and not self.axis_name

    @property
    def index(self) -> Array:
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(self.shape)]
        local = lax.iota(jnp.int32, self.length).reshape(shape)
        return local + self.length * lax.axis_index(self.axis_name) if self.axis_name else local

    def max(self, values: Array) -> Array:
        top = jnp.max(lax.stop_gradient(values), self.axes, keepdims=True, initial=-jnp.inf)
        return lax.pmax(top, self.axis_name) if self.axis_name else top

    def sum(self, values: Array) -> Array:
        local = jnp.sum(broadcast(values, self.shape), self.axes, keepdims=True)
        return lax.psum(local, self.axis_name) if self.axis_name else local

    def total(self, values: Array) -> Array:
        rough = self.sum(values)
        if self.holds_at_most(_SHORT_ROW):
            return rough
        # XLA chooses the order of a sum, and a bad one loses hundreds of ULP. Multiples of the
        # total's own ULP add up exactly in any order, and what is left over is too small to matter.
        grid = lax.stop_gradient(rough)
        coarse = (grid + lax.stop_gradient(values)) - grid
        exact = self.sum(coarse) + self.sum(lax.stop_gradient(values) - coarse)
        return refined(rough, jnp.where(jnp.isfinite(exact), exact, grid))

    def exp(self, exponent: Array, lost: Array | None = None) -> Array:
        return corrected_exp(exponent, lost if self.precise else None)


def corrected_exp(exponent: Array, lost: Array | None) -> Array:
    """`Row.exp` in `jax.numpy`: `lost` is so small that `exp(lost)` is `1 + lost`."""
    rough = jnp.exp(exponent)
    if lost is None:
        return rough
    return rough + rough * lax.stop_gradient(jnp.where(jnp.abs(lost) < 1, lost, 0))


def broadcast(values: Array, shape: tuple[int, ...]) -> Array:
    return values if values.shape == shape else jnp.broadcast_to(values, shape)


def pin(x: Array) -> Array:
    """Keeps the compiler from fusing a product that made `x` into `x - max`, where it would not cancel."""
    return jnp.where(x == -jnp.inf, -jnp.inf, x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def evaluate(call: RowCall, operands: Sequence[Array]) -> list[Array]:
    return call.evaluate(ArrayRow(joint_shape(operands), call.axes, call.axis_name, call.precise), operands)


def on_whole_arrays(
    evaluate: Callable[[RowCall, Sequence[Array]], list[Array]], call: RowCall, operands: Sequence[Array]
) -> list[Array]:
    """What `evaluate` gives, in the results' own shapes and types."""
    shape, pinned = joint_shape(operands), len(operands) - call.linear
    results = evaluate(call, [*map(pin, operands[:pinned]), *operands[pinned:]])
    return [
        broadcast(result, call.result_shape(shape)).astype(dtype)
        for result, dtype in zip(results, call.result_dtypes, strict=True)
    ]

"""The plain JAX form, arranged so that XLA compiles it to fewer passes on a GPU.

It is only used at lowering, so it is never differentiated. `benchmarks/gpu_compile.py` counts the passes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._rows.call import Row, RowCall, joint_shape
from jaxsoftmax._rows.reference import ArrayRow, broadcast
from jaxsoftmax._rows.resumed_row import ResumedRow
from jaxsoftmax._rows.schedule import schedule

# Along an inner axis, XLA's budget of shared memory lets a float64 sum share a pass with nothing wider.
_COUNTER = jnp.int16
_ROOMY_FUSION = 4096  # A fusion of rows this short has registers for a second float64 sum.


def evaluate(call: RowCall, operands: Sequence[Array]) -> list[Array]:
    arrays = _GpuRow(call, operands)
    counts = arrays.counts(operands)
    row: Row = _CountingRow(arrays, counts) if counts else arrays
    if call.precise and not call.reduces and not arrays.is_fused:
        # XLA would store the exponentials for the last pass. Behind a barrier the reductions look
        # like new values, so it computes them again.
        first = ResumedRow(row, jnp.int32(0), {})
        call.evaluate(first, operands)
        row = ResumedRow(row, jnp.int32(0), jax.tree.map(lax.optimization_barrier, first.reductions))
    return call.evaluate(row, operands)


def _longest_fused_row(call: RowCall, operands: Sequence[Array]) -> int:
    """The longest row of this call that XLA holds in one fusion without spilling registers."""
    if call.reduces or len(call.axes) != 1:
        return 0
    if call.axes != (operands[0].ndim - 1,):
        return 1024 if len(operands) == 1 and jax.__version_info__ >= (0, 12) else 0
    if call.linear:
        return 4096
    return 16_384 if len(operands) == 1 else 8192


class _GpuRow(ArrayRow):
    def __init__(self, call: RowCall, operands: Sequence[Array]):
        super().__init__(joint_shape(operands), call.axes, call.axis_name, call.precise)
        self.call = call
        self.is_single = call.compute_dtype == jnp.float32
        self.is_fused = self.is_single and self.holds_at_most(_longest_fused_row(call, operands))
        self.needs_seed = self.is_fused and self.length > 1

    def sum(self, values: Array) -> Array:
        return super().sum(self._seeded(values) if self.precise else values)

    def total(self, values: Array) -> Array:
        if values.dtype != jnp.float32:
            return super().total(values)
        if not self.precise:  # A GPU adds in a tree, whose error half precision hides.
            return self.sum(values)
        values = self._seeded(values)
        with jax.enable_x64(True):  # One pass, where `ArrayRow.total` takes two.
            return super().sum(values.astype(jnp.float64)).astype(values.dtype)

    def exp(self, exponent: Array, lost: Array | None = None) -> Array:
        result = super().exp(exponent, lost)
        if self.precise or not self.needs_seed:
            return result
        # Half precision is so cheap to read again that XLA fuses only if the last pass needs the seed too.
        # Seeding the bits keeps a NaN from spreading along the row.
        return self._seeded(result.view(jnp.int32)).view(result.dtype)

    def count(self, values: Array) -> Array:
        """`total` of zeros and ones."""
        narrow = broadcast(values, self.shape).astype(_COUNTER)
        return jnp.sum(narrow, self.axes, _COUNTER, keepdims=True).astype(values.dtype)

    def counts(self, operands: Sequence[Array]) -> set[int]:
        """The ordinals of the reductions that add booleans, where `count` saves a pass or a spill."""
        call = self.call
        fits = self.is_single and self.holds_at_most(jnp.iinfo(_COUNTER).max)
        is_inner = any(axis < len(self.shape) - len(call.axes) for axis in call.axes)
        helps = is_inner or (self.is_fused and self.length > _ROOMY_FUSION)
        if not (fits and helps and call.precise):
            return set()
        terms = {node.detail: node.inputs[0] for stage in schedule(call, operands).stages for node in stage}
        return {
            ordinal
            for ordinal, term in terms.items()
            if term.operation == "convert_element_type" and term.inputs[0].dtype == jnp.bool_
        }

    def _seeded(self, values: Array) -> Array:
        """`values`, in the one pattern from which XLA grows a fusion that holds whole rows.

        That is an array combined directly with its own reduction, which our guards otherwise hide.
        """
        if not self.needs_seed or values.shape != self.shape or values.dtype not in (jnp.float32, jnp.int32):
            return values
        self.needs_seed = False
        return jnp.minimum(values, values.max(self.axes, keepdims=True))


class _CountingRow(ResumedRow):
    """Numbers a formula's reductions as its schedule does, and hands some of them to `count`."""

    def __init__(self, arrays: _GpuRow, counts: set[int]):
        super().__init__(arrays, jnp.int32(0), {})
        self.arrays, self.counts = arrays, counts

    def total(self, values: Array) -> Array:
        is_count = len(self.reductions) in self.counts
        return self._reduce(self.arrays.count if is_count else self.arrays.total, values)

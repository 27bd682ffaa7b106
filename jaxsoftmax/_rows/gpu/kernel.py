"""Says when the GPU kernel can and should run a row formula, and launches it."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core import expressions
from jaxsoftmax._core.dims import ArrayType
from jaxsoftmax._core.expressions import REDUCTIONS, ancestors
from jaxsoftmax._core.op import Kernel
from jaxsoftmax._gpu import device
from jaxsoftmax._gpu.team_plan import Card
from jaxsoftmax._rows import split_rows
from jaxsoftmax._rows.call import joint_shape
from jaxsoftmax._rows.gpu.layout import RowLayout, are_adjacent, result_types
from jaxsoftmax._rows.gpu.plan import plan
from jaxsoftmax._rows.op import RowOp
from jaxsoftmax._rows.schedule import schedule

_CARD = Card()
_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
_FEWEST_ENTRIES = 2**12
_LONG_ROW = 2**15  # From here on the kernel beat XLA even at a formula with no reduction.
_INDEX_LIMIT = 2**31 - 2**16  # Rows and columns are counted in int32, which a team may overshoot.


class GpuRowKernel(Kernel[RowOp]):
    def unsupported(self, *types: ArrayType) -> str | None:
        return device.unsupported() or self.unsupported_on_any_card(*types)

    def unsupported_on_any_card(self, *types: ArrayType) -> str | None:
        shape, nodes = joint_shape(types), ancestors(schedule(self.op.call, types).results)
        length = math.prod(shape[axis] for axis in self.op.call.axes)
        if max(length, math.prod(shape) // length) > _INDEX_LIMIT:
            return f"GPU kernels take at most {_INDEX_LIMIT} rows, and as many entries in each"
        for node in nodes:
            if not _is_supported(node.dtype) or (node.operation in REDUCTIONS and node.dtype.itemsize < 4):
                return f"GPU kernels have no `{node.operation}` of {node.dtype}"
        for dtype in self.op.call.result_dtypes:
            if not _is_supported(dtype):
                return f"GPU kernels cannot write {dtype}"
        return expressions.unsupported(nodes)

    def is_faster(self, *types: ArrayType) -> bool:
        """A kernel wins wherever its first operand fits in shared memory, and there is enough to do."""
        call, shape = self.op.call, joint_shape(types)
        if call.fuses_on_gpu or call.compute_dtype != jnp.float32:
            return False
        if math.prod(shape) < _FEWEST_ENTRIES or not are_adjacent(call.axes, shape):
            return False
        layout, work = RowLayout.of(types, call.axes), schedule(call, types)
        if not work.stages and layout.length < _LONG_ROW:
            return False
        if any(node.operation.startswith("shift") for node in ancestors(work.results)):
            return False  # Random numbers, whose kernels no card has timed.
        return 0 in plan(_CARD, layout, types, result_types(call, shape)).staged

    def __call__(self, *operands: Array) -> list[Array]:
        if self.op.axis_name:
            return split_rows.over_devices(self.op, operands)
        # Pallas is slow to import, and older JAX has no such Mosaic GPU.
        from jaxsoftmax._gpu import hopper
        from jaxsoftmax._rows.gpu import program

        return program.launch(hopper, _CARD, self.op.call, operands)


def _is_supported(dtype: np.dtype) -> bool:
    return dtype in _FLOATS or dtype.kind in "biu"

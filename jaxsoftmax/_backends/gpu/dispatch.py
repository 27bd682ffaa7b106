"""Which calls a GPU kernel can run, and which it should: the `Kernels` of the cuda platform."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxsoftmax._backends.gpu.arithmetic import SUPPORTED
from jaxsoftmax._backends.gpu.layout import Layout, are_adjacent, result_types
from jaxsoftmax._backends.gpu.plan import Card, plan
from jaxsoftmax._backends.interface import RowCall, joint_shape
from jaxsoftmax._backends.schedule import REDUCTIONS, ancestors, schedule

OLDEST_JAX = (0, 11, 2)

_CARD = Card()
_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
_FEWEST_ENTRIES = 2**12
_LONG_ROW = 2**15  # From here on the kernel beat XLA even at a formula with no reduction.
_INDEX_LIMIT = 2**31 - 2**16  # Rows and columns are counted in int32, which a team may overshoot.


def obstacle(call: RowCall, operands: Sequence[ShapedArray]) -> str | None:
    if jax.__version_info__ < OLDEST_JAX:
        return f"GPU kernels need jax 0.11.2 or newer, not {jax.__version__}"
    if not on_hopper():
        return "GPU kernels need a Hopper card (H100 or H200)"
    return call_obstacle(call, operands)


def call_obstacle(call: RowCall, operands: Sequence[ShapedArray]) -> str | None:
    """What rules a kernel out on any card."""
    shape = joint_shape(operands)
    length = math.prod(shape[axis] for axis in call.axes)
    if max(length, math.prod(shape) // length) > _INDEX_LIMIT:
        return f"GPU kernels take at most {_INDEX_LIMIT} rows, and as many entries in each"
    for node in ancestors(schedule(call, operands).results):
        if node.operation not in SUPPORTED:
            return f"GPU kernels have no `{node.operation}`"
        if not _is_supported(node.dtype) or (node.operation in REDUCTIONS and node.dtype.itemsize < 4):
            return f"GPU kernels have no `{node.operation}` of {node.dtype}"
    for dtype in call.result_dtypes:
        if not _is_supported(dtype):
            return f"GPU kernels cannot write {dtype}"
    return None


def _is_supported(dtype: np.dtype) -> bool:
    return dtype in _FLOATS or dtype.kind in "biu"


def is_faster(call: RowCall, operands: Sequence[ShapedArray]) -> bool:
    """A kernel wins wherever its first operand fits in shared memory, and there is enough to do."""
    shape = joint_shape(operands)
    if math.prod(shape) < _FEWEST_ENTRIES or not are_adjacent(call.axes, shape):
        return False
    if call.compute_dtype != jnp.float32:
        return False
    layout = Layout.of(operands, call.axes)
    if not schedule(call, operands).stages and layout.length < _LONG_ROW:
        return False
    return 0 in plan(_CARD, layout, operands, result_types(call, shape)).staged


def run(call: RowCall, operands: Sequence[Array]) -> list[Array]:
    # Pallas is slow to import, and older JAX has no such Mosaic GPU.
    from jaxsoftmax._backends.gpu import hopper, kernel

    return kernel.run(hopper, _CARD, call, operands)


def on_hopper() -> bool:
    try:
        return all(device.compute_capability == "9.0" for device in jax.local_devices(backend="cuda"))
    except RuntimeError:  # Compiling ahead of time, for a card that is not here.
        return False

"""Says when a CPU kernel can and should run a call, and calls it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxsoftmax._backends.cpu import elementwise, registry, tasks
from jaxsoftmax._backends.cpu.plan import Sizes, dimensions, plan
from jaxsoftmax._backends.interface import RowCall, joint_shape
from jaxsoftmax._backends.schedule import ancestors, schedule

_FEWEST_ENTRIES = 32  # XLA can merge smaller calls into the code around them, which a kernel prevents.
_LONG_FORMULA = 180  # Operations. XLA would hand even a few entries of so much work to another thread.


def is_faster(call: RowCall, operands: Sequence[ShapedArray]) -> bool:
    is_long = len(ancestors(schedule(call, operands).results)) >= _LONG_FORMULA
    return is_long or math.prod(joint_shape(operands)) >= _FEWEST_ENTRIES


def obstacle(call: RowCall, operands: Sequence[Any]) -> str | None:
    if problem := registry.obstacle([*(x.dtype for x in operands), *call.result_dtypes]):
        return problem
    nodes = ancestors(schedule(call, operands).results)
    if problem := registry.obstacle({node.dtype for node in nodes}):
        return problem
    missing = {node.operation for node in nodes} - elementwise.OPERATIONS
    return f"CPU kernels cannot compute {', '.join(sorted(missing))}" if missing else None


def rows_in_step(call: RowCall, operands: Sequence[Any]) -> int:
    """How many rows share each vector of per-row values. Broadcast operands can cut rows into short runs."""
    if _needs_copies(call, operands):
        return 0
    kernel, numbers, _ = plan(call, operands)
    return min(Sizes(*numbers[: len(Sizes._fields)]).tile_rows, kernel.lanes)


def _needs_copies(call: RowCall, operands: Sequence[Any]) -> bool:
    return sum(d.in_row for d in dimensions(call, [x.shape for x in operands])) > 1


def run(call: RowCall, operands: Sequence[Array]) -> list[Array]:
    if _needs_copies(call, operands):
        return _run_on_copies(call, operands)
    kernel, numbers, scratch_bytes = plan(call, operands)
    shape = call.result_shape(joint_shape(operands))
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in call.result_dtypes]
    scratch = [jax.ShapeDtypeStruct((scratch_bytes // 4,), np.int32)] if scratch_bytes else []
    aliases = {} if call.overwritten is None else {call.overwritten: 0}
    function = jax.ffi.ffi_call(tasks.target_name(kernel), results + scratch, input_output_aliases=aliases)
    return list(function(*operands, numbers=numbers))[: len(results)]


def _run_on_copies(call: RowCall, operands: Sequence[Array]) -> list[Array]:
    """For joint axes that are not neighbours, or that an operand is broadcast over only in part."""
    shape = joint_shape(operands)
    together = tuple(range(call.axes[-1] + 1 - len(call.axes), call.axes[-1] + 1))

    def gathered(x: Array) -> Array:
        if any(x.shape[axis] > 1 for axis in call.axes):
            x = jnp.broadcast_to(
                x, [shape[axis] if axis in call.axes else size for axis, size in enumerate(x.shape)]
            )
        return jnp.moveaxis(x, call.axes, together)

    results = run(dataclasses.replace(call, axes=together), [gathered(x) for x in operands])
    return [jnp.moveaxis(result, together, call.axes) for result in results]

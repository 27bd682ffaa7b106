"""Says when a CPU kernel can and should run a call, and calls it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxsoftmax._backends import split_rows
from jaxsoftmax._backends.cpu import elementwise, registry, tasks
from jaxsoftmax._backends.cpu.pages import prepare_memory
from jaxsoftmax._backends.cpu.plan import Plan, dimensions, plan
from jaxsoftmax._backends.interface import RowCall, joint_shape, whole_over
from jaxsoftmax._backends.schedule import ancestors, schedule

_FEWEST_ENTRIES = 12  # Plain JAX is as fast on fewer, and needs no compiler of ours.
_FEWEST_IN_A_LOOP = 32  # XLA compiles a loop over less as a whole, which a kernel prevents.
_LONG_FORMULA = 180  # Operations. XLA would hand even a few entries of so much work to another thread.
_SMALLEST_TILE = 128  # Entries. With fewer, expanding a broadcast operand costs less than starting each tile.


def is_faster(call: RowCall, operands: Sequence[ShapedArray]) -> bool:
    is_long = len(ancestors(schedule(call, operands).results)) >= _LONG_FORMULA
    fewest = _FEWEST_ENTRIES if call.runs_once else _FEWEST_IN_A_LOOP
    return is_long or math.prod(joint_shape(operands)) >= fewest


def storage_obstacle(call: RowCall, operands: Sequence[Any]) -> str | None:
    return registry.obstacle([*(x.dtype for x in operands), *call.result_dtypes])


def obstacle(call: RowCall, operands: Sequence[Any]) -> str | None:
    if problem := storage_obstacle(call, operands):
        return problem
    nodes = ancestors(schedule(call, operands).results)
    if problem := registry.obstacle({node.dtype for node in nodes}):
        return problem
    missing = {node.operation for node in nodes} - elementwise.OPERATIONS
    return f"CPU kernels cannot compute {', '.join(sorted(missing))}" if missing else None


def is_fragmented(call: RowCall, operands: Sequence[Any]) -> bool:
    """Whether broadcast operands or scattered axes would leave a kernel only short runs to work on."""
    return _has_scattered_rows(call, operands) or _has_tiny_tiles(plan(call, operands))


def _has_scattered_rows(call: RowCall, operands: Sequence[Any]) -> bool:
    return sum(d.in_row for d in dimensions(call, [x.shape for x in operands])) > 1


def _has_tiny_tiles(planned: Plan) -> bool:
    kernel, sizes, _ = planned
    entries = sizes.rows * sizes.length
    return kernel.outer_rank > 0 and sizes.rows < kernel.lanes and entries < _SMALLEST_TILE


def run(call: RowCall, operands: Sequence[Array]) -> list[Array]:
    if _has_scattered_rows(call, operands):
        *_, last = (d for d in dimensions(call, [x.shape for x in operands]) if d.in_row)
        return split_rows.over_axes(run, call, operands, last.first_axis)
    shape, planned = joint_shape(operands), plan(call, operands)
    if _has_tiny_tiles(planned):
        batch_axes = [axis for axis in range(len(shape)) if axis not in call.axes]
        operands = [whole_over(batch_axes, shape, x) for x in operands]
        planned = plan(call, operands)
    results = [jax.ShapeDtypeStruct(call.result_shape(shape), dtype) for dtype in call.result_dtypes]
    scratch = [jax.ShapeDtypeStruct((planned.scratch_bytes // 4,), np.int32)] if planned.scratch_bytes else []
    # A loop reuses its memory, and XLA cannot simplify one that has a call to prepare it.
    if call.temporaries and call.runs_once:
        written = results if call.overwritten is None else []
        prepare_memory([*(operands[i] for i in call.temporaries), *written])
    name = tasks.target_name(planned.kernel)
    aliases = {} if call.overwritten is None else {call.overwritten: 0}
    function = jax.ffi.ffi_call(name, results + scratch, input_output_aliases=aliases)
    return list(function(*operands, numbers=planned.numbers))[: len(results)]

"""Says when a CPU kernel can and should run a row formula, and launches it."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.interpreters.mlir import ir

from jaxsoftmax._core import expressions
from jaxsoftmax._core.dims import ArrayType
from jaxsoftmax._core.expressions import ancestors
from jaxsoftmax._core.producers import Source, is_lowering_main
from jaxsoftmax._cpu import compiler
from jaxsoftmax._cpu.launch import CpuKernel, Strided, launch
from jaxsoftmax._rows import split_rows
from jaxsoftmax._rows.call import RowCall, joint_shape, whole_over
from jaxsoftmax._rows.cpu import fusion
from jaxsoftmax._rows.cpu.memory import prepare_memory
from jaxsoftmax._rows.cpu.plan import TilePlan, dimensions, plan_tiles
from jaxsoftmax._rows.cpu.tasks import RowBody
from jaxsoftmax._rows.op import RowOp
from jaxsoftmax._rows.schedule import schedule

_FEWEST_ENTRIES = 12  # Plain JAX is as fast on fewer, and needs no compiler of ours.
_FEWEST_IN_A_LOOP = 32  # XLA compiles a loop over less as a whole, which a kernel prevents.
_LONG_FORMULA = 180  # Operations. XLA would hand even a few entries of so much work to another thread.
_SMALLEST_TILE = 128  # Entries. With fewer, expanding a broadcast operand costs less than starting each tile.


class CpuRowKernel(CpuKernel[RowOp]):
    def is_faster(self, *types: ArrayType) -> bool:
        is_long = len(ancestors(schedule(self.op.call, types).results)) >= _LONG_FORMULA
        fewest = _FEWEST_ENTRIES if self.op.call.runs_once else _FEWEST_IN_A_LOOP
        return is_long or math.prod(joint_shape(types)) >= fewest

    def unsupported(self, *types: ArrayType) -> str | None:
        call = self.op.call
        nodes = ancestors(schedule(call, types).results)
        reason = super().unsupported(*types, *nodes) or compiler.unsupported(call.result_dtypes)
        return reason or expressions.unsupported(nodes)

    def __call__(self, *operands: Array) -> list[Array]:
        if self.op.axis_name:
            return split_rows.over_devices(self.op, operands)
        return _run_formula(self.op.call, operands)

    def fused(self, functions: ir.SymbolTable, *sources: Source) -> tuple[RowOp, list[Source]] | None:
        kernel = CpuRowKernel(self.op.changed(runs_once=is_lowering_main()))
        is_used = 0 not in joint_shape(sources) and kernel.is_faster(*sources)
        if self.op.axis_name or not is_used or kernel.unsupported(*sources):
            return None
        call, arrays = fusion.fuse(kernel.op.call, list(sources), functions, _runs_well)
        return dataclasses.replace(self.op, call=call), arrays


def _runs_well(call: RowCall, operands: Sequence[ArrayType]) -> bool:
    """Broadcast operands or scattered axes may leave a kernel only short runs to work on."""
    if CpuRowKernel(RowOp(call)).unsupported(*operands) or _has_scattered_rows(call, operands):
        return False
    return not _has_tiny_tiles(plan_tiles(call, operands))


def _has_scattered_rows(call: RowCall, operands: Sequence[ArrayType]) -> bool:
    return sum(d.in_row for d in dimensions(call, [x.shape for x in operands])) > 1


def _has_tiny_tiles(plan: TilePlan) -> bool:
    sizes = plan.sizes
    return (
        bool(sizes.outer) and sizes.rows < plan.variant.lanes and sizes.rows * sizes.length < _SMALLEST_TILE
    )


def _run_formula(call: RowCall, operands: Sequence[Array]) -> list[Array]:
    if _has_scattered_rows(call, operands):
        *_, last = (d for d in dimensions(call, [x.shape for x in operands]) if d.in_row)
        return split_rows.over_axes(_run_formula, call, operands, last.first_axis)
    shape, plan = joint_shape(operands), plan_tiles(call, operands)
    if _has_tiny_tiles(plan):
        batch_axes = [axis for axis in range(len(shape)) if axis not in call.axes]
        operands = [whole_over(batch_axes, shape, x) for x in operands]
        plan = plan_tiles(call, operands)
    results = [jax.ShapeDtypeStruct(call.result_shape(shape), dtype) for dtype in call.result_dtypes]
    # A loop reuses its memory, and XLA cannot simplify one that has a call to prepare it.
    if call.temporaries and call.runs_once:
        written = results if call.overwritten is None else []
        prepare_memory([*(operands[i] for i in call.temporaries), *written])
    types: list[ArrayType] = [*operands, *results]
    arrays = list(map(Strided, types, plan.array_dims))
    return launch(
        RowBody(plan.variant),
        tasks=plan.tasks,
        sizes=plan.sizes,
        inputs=arrays[: len(operands)],
        outputs=arrays[len(operands) :],
        scratch=jax.ShapeDtypeStruct((plan.scratch_bytes,), np.int8) if plan.scratch_bytes else None,
        donated=call.overwritten,
    )

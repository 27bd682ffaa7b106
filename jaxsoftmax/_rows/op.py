"""A row formula as an operation."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
from jax import Array

from jaxsoftmax._core.dims import ArrayType, Dims, ResultType, numbered
from jaxsoftmax._core.op import AxisNames, Implementation, Op, Platform
from jaxsoftmax._core.primitive import bind
from jaxsoftmax._core.sharded_types import vary_over, varying_axes
from jaxsoftmax._rows import reference, reference_gpu
from jaxsoftmax._rows.call import Formula, RowCall, joint_shape


class Transpose(NamedTuple):
    """The transpose of a formula that is linear in its last operand."""

    formula: Formula
    reduces: bool


@dataclasses.dataclass(frozen=True)
class RowOp(Op):
    """Its arguments are arrays of one rank, and its results are a list."""

    call: RowCall
    transposed: Transpose | None = None

    kernel_classes: ClassVar = {
        "cpu": "jaxsoftmax._rows.cpu.kernel:CpuRowKernel",
        "cuda": "jaxsoftmax._rows.gpu.kernel:GpuRowKernel",
    }

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def axis_name(self) -> AxisNames:
        return self.call.axis_name

    def dims(self, *types: ArrayType) -> Dims:
        call, shape = self.call, joint_shape(types)
        names, own = numbered("d", len(shape)), call.result_shape(shape)
        results = [ResultType(names, own, dtype, is_merged=call.reduces) for dtype in call.result_dtypes]
        return Dims([names] * len(types), results, collective=[names.split()[axis] for axis in call.axes])

    def reference(self, platform: Platform, *operands: Array) -> list[Array]:
        evaluate = reference_gpu.evaluate if platform == "cuda" else reference.evaluate
        return reference.on_whole_arrays(evaluate, self.call, operands)

    def across(self, axis_name: AxisNames) -> "RowOp":
        return self.changed(axis_name=self.axis_name + axis_name)

    def with_batch_axis(self, axis: int) -> tuple["RowOp", int]:
        """The axis stays where the logits have it, which saves transposing them."""
        return self.changed(axes=tuple(own + (own >= axis) for own in self.call.axes)), axis

    def conform(self, *operands: Array) -> tuple[Array, ...]:
        """The last operand gets the shape, and varies over the axes, of the transpose's result."""
        if self.transposed is None:
            return operands
        reduces, varying = self.transposed.reduces, varying_axes(map(jax.typeof, operands))
        shape = dataclasses.replace(self.call, reduces=reduces).result_shape(joint_shape(operands))
        linear = reference.broadcast(operands[-1], shape)
        return *operands[:-1], vary_over(varying.difference(self.axis_name if reduces else ()), linear)

    def transpose(self, cotangents: list[Array], *operands: Array) -> Array:
        assert self.transposed is not None
        *residuals, linear = operands
        formula, reduces = self.transposed
        backward = self.changed(formula=formula, reduces=reduces, result_dtypes=(linear.dtype,))
        forward = Transpose(self.call.formula, self.call.reduces)
        return bind(dataclasses.replace(backward, transposed=forward), *residuals, *cotangents)[0]

    def changed(self, **changes: object) -> "RowOp":
        return dataclasses.replace(self, call=dataclasses.replace(self.call, **changes))  # type: ignore[arg-type]


def apply(
    call: RowCall,
    operands: Sequence[Array],
    implementation: Implementation,
    transposed: Transpose | None = None,
) -> list[Array]:
    return bind(RowOp(call, transposed, implementation=implementation), *operands)

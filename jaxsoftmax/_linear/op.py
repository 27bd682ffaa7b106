"""The loop over blocks as an operation, so that each device gets its own tokens and classes to work through.

Left to itself, XLA would gather the tokens to cut them into blocks, and would sum the weights'
gradient over the devices once for every block.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.interpreters.mlir import ir

from jaxsoftmax._core.dims import Dims, ResultType, Tree, numbered
from jaxsoftmax._core.op import AxisNames, Kernel, Op, Platform
from jaxsoftmax._core.producers import is_transposed
from jaxsoftmax._linear.reference import Batch, Blocking, Layer, losses_and_gradients
from jaxsoftmax._rows.call import RowCall
from jaxsoftmax._rows.op import RowOp


@dataclasses.dataclass(frozen=True)
class LinearLoss(Op):
    """Takes a `Batch`, and gives this device's terms of the losses and of the wanted gradients."""

    blocking: Blocking

    name = "linear_cross_entropy"
    xla_can_partition = False

    @property
    def axis_name(self) -> AxisNames:
        return self.blocking.axis_name

    def dims(self, *types: Batch) -> Dims:
        (batch,) = types
        tokens, wide = numbered("t", len(batch.cotangent.shape)), batch.cotangent.dtype
        layer = Layer(f"{tokens} features", "features classes", "classes")
        gradients = (
            ResultType(names, x.shape, wide) if wanted else None
            for names, x, wanted in zip(layer, batch.layer, self.blocking.wanted, strict=True)
        )
        return Dims(
            jax.tree.broadcast(Batch(layer, tokens, "", tokens), batch),  # type: ignore[arg-type]
            (ResultType(tokens, batch.cotangent.shape, wide), Layer(*gradients)),
            whole=["features"],
            collective=["classes"],
        )

    def reference(self, platform: Platform, *arguments: Batch) -> tuple[Array, Layer]:
        return losses_and_gradients(self.blocking, self.implementation, *arguments)

    def kernels(self, platform: Platform) -> Sequence[Kernel]:
        return [_WithRowKernel(self, platform, kernel) for kernel in RowOp(_ANY_ROWS).kernels(platform)]

    def across(self, axis_name: AxisNames) -> "LinearLoss":
        return self.changed(axis_name=self.axis_name + axis_name)

    def fused(
        self, functions: ir.SymbolTable, *sources: Batch
    ) -> tuple["LinearLoss", tuple[Batch, ...]] | None:
        return (
            (self.changed(is_tied=True), sources) if is_transposed(sources[0].layer.weights.value) else None
        )

    def changed(self, **blocking: Tree) -> "LinearLoss":
        return dataclasses.replace(self, blocking=self.blocking._replace(**blocking))


_FLOAT32 = np.dtype(np.float32)
_ANY_ROWS = RowCall(lambda row, x: row.sum(x), jax.tree.structure([0]), (0,), True, (_FLOAT32,), _FLOAT32)


@dataclasses.dataclass(frozen=True)
class _WithRowKernel(Kernel):
    """The loop is the reference. Its blocks of logits go to row kernels, if this machine runs any."""

    op: LinearLoss
    platform: Platform
    rows: Kernel

    def unsupported(self, *types: Batch) -> str | None:
        return self.rows.unsupported(jax.ShapeDtypeStruct(types[0].layer.weights.shape[1:], _FLOAT32))

    def __call__(self, *arguments: Batch) -> tuple[Array, Layer]:
        return self.op.reference(self.platform, *arguments)

    def prepare_to_load(self) -> None:
        self.rows.prepare_to_load()

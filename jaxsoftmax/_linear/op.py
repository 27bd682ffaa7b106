"""The loop over blocks as an operation, so that each device gets its own tokens and classes to work through.

Left to itself, XLA would gather the tokens to cut them into blocks, and would sum the weights'
gradient over the devices once for every block.
"""

import dataclasses
from typing import ClassVar

import jax
from jax import Array

from jaxsoftmax._core.dims import Dims, ResultType, Tree, numbered
from jaxsoftmax._core.op import AxisNames, Op, Platform
from jaxsoftmax._linear.reference import Batch, Blocking, Layer, losses_and_gradients


@dataclasses.dataclass(frozen=True)
class LinearLoss(Op):
    """Takes a `Batch`, and gives this device's terms of the losses and of the wanted gradients."""

    blocking: Blocking

    name = "linear_cross_entropy"
    kernel_classes: ClassVar = {
        "cpu": "jaxsoftmax._linear.kernel:OnCpu",
        "cuda": "jaxsoftmax._linear.kernel:OnGpu",
    }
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

    def across(self, axis_name: AxisNames) -> "LinearLoss":
        return self.changed(axis_name=self.axis_name + axis_name)

    def changed(self, **blocking: Tree) -> "LinearLoss":
        return dataclasses.replace(self, blocking=self.blocking._replace(**blocking))

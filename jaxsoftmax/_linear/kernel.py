"""The loop over blocks is the reference. Its logits go to the row kernels, if this machine runs any."""

from typing import ClassVar

import jax
import numpy as np
from jax import Array
from jax.interpreters.mlir import ir

from jaxsoftmax._core.op import Kernel, Platform
from jaxsoftmax._core.producers import is_transposed
from jaxsoftmax._linear.op import LinearLoss
from jaxsoftmax._linear.reference import Batch, Layer
from jaxsoftmax._rows.call import RowCall
from jaxsoftmax._rows.op import RowOp

_FLOAT32 = np.dtype(np.float32)
_SUM = RowOp(RowCall(lambda row, x: row.sum(x), jax.tree.structure([0]), (0,), True, (_FLOAT32,), _FLOAT32))


class _WithRowKernels(Kernel[LinearLoss]):
    platform: ClassVar[Platform]

    def unsupported(self, *types: Batch) -> str | None:
        rows = _SUM.kernel(self.platform)
        assert rows is not None
        return rows.unsupported(jax.ShapeDtypeStruct(types[0].layer.weights.shape[1:], _FLOAT32))

    def __call__(self, *arguments: Batch) -> tuple[Array, Layer]:
        return self.op.reference(self.platform, *arguments)


class OnGpu(_WithRowKernels):
    platform = "cuda"


class OnCpu(_WithRowKernels):
    platform = "cpu"

    def fused(
        self, functions: ir.SymbolTable, *sources: Batch
    ) -> tuple[LinearLoss, tuple[Batch, ...]] | None:
        is_tied = is_transposed(sources[0].layer.weights.value)
        return (self.op.changed(is_tied=True), sources) if is_tied else None

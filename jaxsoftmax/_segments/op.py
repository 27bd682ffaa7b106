"""Normalising segments, and multiplying by that Jacobian, as two operations.

Each takes int32 ids of shape `(entries,)`, then arrays of shape `(entries, width)`.
"""

import dataclasses
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxsoftmax._core.derivatives import with_jvp
from jaxsoftmax._core.dims import ArrayType, Dims, ResultType, Tree
from jaxsoftmax._core.op import AxisNames, Op, Platform
from jaxsoftmax._core.primitive import bind
from jaxsoftmax._segments import reference
from jaxsoftmax._segments.reference import Normalised, Segments


@dataclasses.dataclass(frozen=True)
class _SegmentOp(Op):
    segments: Segments

    @property
    def axis_name(self) -> AxisNames:
        return self.segments.axis_name

    def across(self, axis_name: AxisNames) -> Self:
        return dataclasses.replace(self, segments=self.segments._replace(axis_name=axis_name))


@dataclasses.dataclass(frozen=True)
class Normalise(_SegmentOp):
    wanted: Normalised
    """True for each result that it is to give."""

    kernel_classes: ClassVar = {"cpu": "jaxsoftmax._segments.cpu.kernel:NormaliseKernel"}

    @property
    def name(self) -> str:
        return "segment_logsumexp" if self.wanted.logsumexp else "segment_softmax"

    def dims(self, *types: ArrayType) -> Dims:
        _, x = types
        logsumexp = ResultType("segments width", (self.segments.total, x.shape[1]), x.dtype, is_merged=True)
        results = self.wanted.among(logsumexp, ResultType("entries width", x.shape, x.dtype))
        return Dims(("entries", "entries width"), results, collective=["entries"])

    def reference(self, platform: Platform, *arrays: Array) -> Normalised:
        ids, x = arrays
        # Without x64, float64 is safe only at lowering, where no transformation will see it. A TPU has none.
        in_float64 = platform in ("cpu", "cuda") and x.dtype == jnp.float32
        top, excess, probabilities = reference.summarise(ids, x, self.segments.total, in_float64)
        return self.wanted.among(*reference.finish(self.segments, ids, top, excess, probabilities))


@dataclasses.dataclass(frozen=True)
class Jacobian(_SegmentOp):
    """Takes the ids, the probabilities and a vector."""

    name = "segment_softmax"
    kernel_classes: ClassVar = {"cpu": "jaxsoftmax._segments.cpu.kernel:JacobianKernel"}

    def dims(self, *types: ArrayType) -> Dims:
        result = ResultType("entries width", types[1].shape, types[1].dtype)
        return Dims(("entries", "entries width", "entries width"), result, collective=["entries"])

    def reference(self, platform: Platform, *arrays: Array) -> Array:
        return reference.jacobian(self.segments, *arrays)

    def transpose(self, cotangent: Array, *arguments: Array) -> Array:
        """The Jacobian is symmetric."""
        return bind(self, *arguments[:-1], cotangent)


def _jvp(op: Normalise, result: Normalised, operands: Tree, tangents: Tree) -> tuple[Normalised, Normalised]:
    (ids, x), (_, vector) = operands, tangents
    if result.probabilities is None:
        result = normalise(dataclasses.replace(op, wanted=Normalised(True, True)), ids, x)
    p, slopes = result.probabilities, Normalised(None, None)
    if op.wanted.logsumexp:
        slopes = slopes._replace(logsumexp=reference.mean(op.segments, ids, p, vector))
    if op.wanted.probabilities:
        # The kernel's accuracy comes from a wider type.
        jacobian = Jacobian(
            op.segments, implementation="xla" if x.dtype == jnp.float64 else op.implementation
        )
        slopes = slopes._replace(probabilities=bind(jacobian, ids, p, vector))
    return op.wanted.among(*result), slopes


normalise = with_jvp(bind, _jvp)

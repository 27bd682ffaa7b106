"""Gives the segment kernels their memory, and launches them."""

import jax
import numpy as np
from jax import Array

from jaxsoftmax._core.dims import ArrayType
from jaxsoftmax._cpu.launch import CpuKernel
from jaxsoftmax._segments import reference
from jaxsoftmax._segments.cpu import bodies
from jaxsoftmax._segments.cpu.tables import SegmentBody, SegmentSizes
from jaxsoftmax._segments.op import Jacobian, Normalise
from jaxsoftmax._segments.reference import Normalised

_FLOAT64 = np.dtype(np.float64)


class NormaliseKernel(CpuKernel[Normalise]):
    def __call__(self, *arrays: Array) -> Normalised:
        (ids, x), segments, wanted = arrays, self.op.segments, self.op.wanted
        sizes, width = SegmentSizes.of(x, segments.total), x.shape[1]
        summary = ["top", "excess"] if segments.axis_name else ["logsumexp"] if wanted.logsumexp else []
        outputs: dict[str, ArrayType] = dict.fromkeys(
            summary, jax.ShapeDtypeStruct((segments.total, width), x.dtype)
        )
        scratch = dict.fromkeys(["sums", "errors"], sizes.tables(width, _FLOAT64))
        scratch |= {
            "maxima": sizes.tables(width, x.dtype),
            "is_near_zero": jax.ShapeDtypeStruct((), np.int32),
        }
        if wanted.probabilities:
            outputs["weights"] = x
        else:
            scratch["weights"] = jax.ShapeDtypeStruct((sizes.parts * bodies.chunk(width), width), x.dtype)
        with_summary = bodies.BothSteps if wanted.probabilities else bodies.LogsumexpSteps
        steps = with_summary if summary else bodies.SoftmaxSteps
        found = SegmentBody(steps, width, x.dtype).launch(sizes, {"ids": ids, "x": x}, outputs, scratch)
        if segments.axis_name:
            return wanted.among(
                *reference.finish(segments, ids, found["top"], found["excess"], found.get("weights"))
            )
        return Normalised(found.get("logsumexp"), found.get("weights"))


class JacobianKernel(CpuKernel[Jacobian]):
    """For float32."""

    def __call__(self, *arrays: Array) -> Array:
        (ids, p, vector), segments = arrays, self.op.segments
        sizes, width = SegmentSizes.of(p, segments.total), p.shape[1]
        per_segment = jax.ShapeDtypeStruct((segments.total, width), p.dtype)
        summary = dict.fromkeys(["masses", "means"] if segments.axis_name else [], per_segment)
        scratch = dict.fromkeys(["mass_tables", "mean_tables"], sizes.tables(width, _FLOAT64))
        inputs, outputs = {"ids": ids, "p": p, "vector": vector}, {"result": p, **summary}
        found = SegmentBody(bodies.JacobianSteps, width, p.dtype).launch(sizes, inputs, outputs, scratch)
        return reference.recentre(segments, ids, p, **found) if summary else found["result"]

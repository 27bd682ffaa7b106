"""Gives the segment kernels their memory, and launches them."""

import dataclasses

import jax
import numpy as np
from jax import Array

from jaxsoftmax._cpu.launch import CpuKernel, launch
from jaxsoftmax._segments import reference
from jaxsoftmax._segments.cpu import bodies
from jaxsoftmax._segments.cpu.tables import STEP_NUMBER, SegmentBody, SegmentSizes
from jaxsoftmax._segments.reference import Normalised, Segments


@dataclasses.dataclass(frozen=True)
class NormaliseKernel(CpuKernel):
    segments: Segments
    wanted: Normalised

    def __call__(self, *arrays: Array) -> Normalised:
        ids, x = arrays
        sizes, width, is_split = (
            SegmentSizes.of(x, self.segments.total),
            x.shape[1],
            bool(self.segments.axis_name),
        )
        per_segment = jax.ShapeDtypeStruct((self.segments.total, width), x.dtype)
        summary = ["top", "excess"] if is_split else ["logsumexp"] if self.wanted.logsumexp else []
        outputs = dict.fromkeys(summary, per_segment)
        scratch = {
            "maxima": sizes.tables(width, x.dtype),
            "sums": sizes.tables(width, np.dtype(np.float64)),
            "errors": sizes.tables(width, np.dtype(np.float64)),
            "is_near_zero": jax.ShapeDtypeStruct((), np.int32),
        }
        if self.wanted.probabilities:
            outputs["weights"] = jax.ShapeDtypeStruct(x.shape, x.dtype)
        else:
            scratch["weights"] = jax.ShapeDtypeStruct((sizes.parts * bodies.chunk(width), width), x.dtype)
        steps = (
            bodies.Softmax if not summary else bodies.Both if self.wanted.probabilities else bodies.Logsumexp
        )
        found = launch(
            SegmentBody(steps, width, x.dtype),
            sizes=sizes,
            inputs={"ids": ids, "x": x},
            outputs=outputs,
            scratch=scratch | STEP_NUMBER,
        )
        if is_split:
            merged = reference.finish(self.segments, ids, found["top"], found["excess"], found.get("weights"))
            return self.wanted.among(*merged)
        return Normalised(found.get("logsumexp"), found.get("weights"))


@dataclasses.dataclass(frozen=True)
class JacobianKernel(CpuKernel):
    """For float32."""

    segments: Segments

    def __call__(self, *arrays: Array) -> Array:
        ids, p, vector = arrays
        sizes, width = SegmentSizes.of(p, self.segments.total), p.shape[1]
        per_segment = jax.ShapeDtypeStruct((self.segments.total, width), p.dtype)
        summary = dict.fromkeys(["masses", "means"] if self.segments.axis_name else [], per_segment)
        found = launch(
            SegmentBody(bodies.Jacobian, width, p.dtype),
            sizes=sizes,
            inputs={"ids": ids, "p": p, "vector": vector},
            outputs={"result": jax.ShapeDtypeStruct(p.shape, p.dtype)} | summary,
            scratch=dict.fromkeys(["mass_tables", "mean_tables"], sizes.tables(width, np.dtype(np.float64)))
            | STEP_NUMBER,
        )
        return reference.recentre(self.segments, ids, p, **found) if summary else found["result"]

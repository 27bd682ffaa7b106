"""The public segment functions."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsoftmax._arguments import Arguments, ArrayInput
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._core.sharded_types import spec_of, vary_together, with_automatic_sharding
from jaxsoftmax._rows import working_dtype
from jaxsoftmax._segments.op import Normalise, normalise
from jaxsoftmax._segments.reference import Normalised, Segments

_SOFTMAX, _LOGSUMEXP = Arguments("segment_softmax"), Arguments("segment_logsumexp")


def segment_softmax(
    x: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int,
    where: ArrayInput | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """The softmax within each segment of axis 0, separately for each position on the other axes.

    A segment follows the rules of one of `softmax`'s rows.

    Args:
        x: The logits, of shape `(entries, ...)`.
        segment_ids: Each entry's segment, in any order. An id out of range, negative too, is padding.
        num_segments: How many segments there are. It must be static.
        where: True for the entries to keep. It broadcasts with `x`.
        implementation: "xla" for plain JAX, "kernel" for this platform's kernel, None for the faster.

    Returns:
        Probabilities, with the shape and float type of `x`. Padding gets 0.

    Examples:
        >>> segment_softmax([1.0, 5.0, 1.0, 9.0], [0, 1, 0, -1], 2)
        Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    return _call(_SOFTMAX, x, segment_ids, num_segments, where, implementation)


def segment_logsumexp(
    x: ArrayInput,
    segment_ids: ArrayInput,
    num_segments: int,
    where: ArrayInput | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """`log(sum(exp(x)))` within each segment of axis 0. The arguments are `segment_softmax`'s.

    Returns:
        An array of shape `(num_segments, ...)`, with `-inf` for an empty segment.

    Examples:
        >>> segment_logsumexp([0.0, 5.0, 0.0], [0, 1, 0], 3)
        Array([0.6931472, 5.       ,      -inf], dtype=float32)
    """
    return _call(_LOGSUMEXP, x, segment_ids, num_segments, where, implementation)


def _call(
    check: Arguments,
    x: ArrayInput,
    ids: ArrayInput,
    segments: Any,
    where: ArrayInput | None,
    implementation: Implementation,
) -> Array:
    if not jax.export.is_symbolic_dim(segments):
        segments = check.count("num_segments", segments, least=0)
    return _compiled(
        check,
        segments,
        check.implementation(implementation),
        check.array("x", x),
        check.array("segment_ids", ids),
        check.optional_array("where", where),
    )


@inlined_jit(static_argnums=(0, 1, 2))
def _compiled(
    check: Arguments, segments: int, implementation: Implementation, x: Array, ids: Array, where: Array | None
) -> Array:
    x, where = check.align(
        x=check.floats("x", x), where=None if where is None else check.booleans("where", where)
    )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise check.invalid("segment_ids", f"must be integers, got dtype {ids.dtype}", TypeError)
    if x.ndim == 0 or ids.shape != x.shape[:1]:
        raise check.invalid(
            "segment_ids", f"has shape {ids.shape}, but needs one id for each entry on axis 0 of {x.shape}"
        )
    if ids.dtype.itemsize > 4:  # Narrowing must not bring padding into range.
        ids = jnp.where((ids >= 0) & (ids < segments), ids, segments)
    wanted = Normalised(logsumexp=check is _LOGSUMEXP, probabilities=check is _SOFTMAX)
    op = Normalise(Segments(segments), wanted, implementation=implementation)
    first, *others = spec_of(x)
    spec = jax.P(first if op.wanted.probabilities else None, *others)
    return with_automatic_sharding(functools.partial(_apply, op), spec, x, ids.astype(jnp.int32), where)


def _apply(op: Normalise, x: Array, ids: Array, where: Array | None) -> Array:
    is_softmax = op.wanted.probabilities
    if op.segments.total == 0:  # Padding would have no segment to read from.
        return jnp.zeros_like(x if is_softmax else x[:0])
    kept = x if where is None else jnp.where(where, x, -jnp.inf)
    columns = kept.astype(working_dtype(x.dtype)).reshape(x.shape[0], math.prod(x.shape[1:]))
    (result,) = jax.tree.leaves(normalise(op, *vary_together((ids, columns))))
    result = result.reshape(result.shape[0], *x.shape[1:]).astype(x.dtype)
    return jnp.where(where, result, 0) if is_softmax and where is not None else result

"""The public segment functions."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from jaxsoftmax._arguments import Arguments, ArrayInput
from jaxsoftmax._rows import inlined_jit, working_dtype
from jaxsoftmax._rows.sharded_types import explicit_mesh, vary_together
from jaxsoftmax._segments.plain import Wanted
from jaxsoftmax._segments.primitive import normalise_p

_SOFTMAX, _LOGSUMEXP = Arguments("segment_softmax"), Arguments("segment_logsumexp")


def segment_softmax(
    x: ArrayInput, segment_ids: ArrayInput, num_segments: int, where: ArrayInput | None = None
) -> Array:
    """The softmax within each segment of axis 0, separately for each position on the other axes.

    A segment follows the rules of one of `softmax`'s rows.

    Args:
        x: The logits, of shape `(entries, ...)`.
        segment_ids: Each entry's segment, in any order. An id out of range, negative too, is padding.
        num_segments: How many segments there are. It must be static.
        where: True for the entries to keep. It broadcasts with `x`.

    Returns:
        Probabilities, with the shape and float type of `x`. Padding gets 0.

    Examples:
        >>> segment_softmax([1.0, 5.0, 1.0, 9.0], [0, 1, 0, -1], 2)
        Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    return _call(_SOFTMAX, x, segment_ids, num_segments, where)


def segment_logsumexp(
    x: ArrayInput, segment_ids: ArrayInput, num_segments: int, where: ArrayInput | None = None
) -> Array:
    """`log(sum(exp(x)))` within each segment of axis 0. The arguments are `segment_softmax`'s.

    Returns:
        An array of shape `(num_segments, ...)`, with `-inf` for an empty segment.

    Examples:
        >>> segment_logsumexp([0.0, 5.0, 0.0], [0, 1, 0], 3)
        Array([0.6931472, 5.       ,      -inf], dtype=float32)
    """
    return _call(_LOGSUMEXP, x, segment_ids, num_segments, where)


def _call(check: Arguments, x: Any, ids: Any, segments: Any, where: Any) -> Array:
    if not jax.export.is_symbolic_dim(segments):
        segments = check.count("num_segments", segments, least=0)
    return _compiled(
        check,
        segments,
        check.array("x", x),
        check.array("segment_ids", ids),
        check.optional_array("where", where),
    )


@inlined_jit(static_argnums=(0, 1))
def _compiled(check: Arguments, segments: int, x: Array, ids: Array, where: Array | None) -> Array:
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
    is_softmax = check is _SOFTMAX
    run = functools.partial(_apply, is_softmax, segments)
    if mesh := explicit_mesh(x, ids):  # Scatters and gathers have no explicit sharding rules.
        first, *others = jax.typeof(x).sharding.spec
        sharding = NamedSharding(mesh, jax.P(first if is_softmax else None, *others))
        run = jax.sharding.auto_axes(run, out_sharding=sharding)
    return run(x, ids.astype(jnp.int32), where)


def _apply(is_softmax: bool, segments: int, x: Array, ids: Array, where: Array | None) -> Array:
    if segments == 0:  # Padding would have no segment to read from.
        return jnp.zeros_like(x if is_softmax else x[:0])
    kept = x if where is None else jnp.where(where, x, -jnp.inf)
    operands = vary_together(
        (ids, kept.astype(working_dtype(x.dtype)).reshape(x.shape[0], math.prod(x.shape[1:])))
    )
    wanted = Wanted(logsumexp=not is_softmax, probabilities=is_softmax)
    (result,) = normalise_p.bind(*operands, segments=segments, wanted=wanted)
    result = result.reshape(result.shape[0], *x.shape[1:]).astype(x.dtype)
    return jnp.where(where, result, 0) if is_softmax and where is not None else result

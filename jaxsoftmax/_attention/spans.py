"""Finds the run of keys outside which a query attends to nothing, so that the rest can be skipped."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._attention.operands import Operands
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._rows import Row, Rows

_MOST_KEYS = 2**24  # Float32 counts this far, and a row's maximum is taken in floats.


def restricted(
    operands: Operands,
    left: int | None,
    right: int | None,
    query_lengths: Array | None,
    key_lengths: Array | None,
) -> Operands:
    """Lets each query see `left` keys before its own position and `right` after, within the lengths."""
    if left is None and right is None and query_lengths is None and key_lengths is None:
        return operands
    rank, lengths = operands.query.ndim, operands.lengths
    position = lax.broadcasted_iota(jnp.int32, (1,) * (rank - 2) + (lengths["t"], 1), rank - 2)
    start = jnp.zeros_like(position) if left is None else jnp.maximum(position - left, 0)
    stop = jnp.full_like(position, lengths["s"])
    if right is not None:
        stop = jnp.minimum(stop, position + (right + 1))
    if key_lengths is not None:
        stop = jnp.minimum(stop, jnp.expand_dims(key_lengths, range(1, rank)))
    if query_lengths is not None:
        stop = jnp.where(position < jnp.expand_dims(query_lengths, range(1, rank)), stop, 0)
    return dataclasses.replace(operands, start=start, stop=jnp.maximum(stop, 0))


def narrowed_by_mask(operands: Operands, implementation: Implementation) -> Operands:
    """Trims the keys that the mask drops from either end. It pays when the heads share one mask."""
    mask, keys = operands.mask, operands.lengths["s"]
    if mask is None or mask.shape[-4:-2] != (1, 1) or mask.shape[-1] != keys or keys > _MOST_KEYS:
        return operands
    operands = operands.with_spans()
    start, stop = Rows((mask.ndim - 1,), (), implementation).reduce(_ends, mask, dtypes=[jnp.int32] * 2)
    return dataclasses.replace(
        operands, start=jnp.clip(start, operands.start, keys), stop=jnp.minimum(operands.stop, stop)
    )


def _ends(row: Row, mask: Array) -> tuple[Array, Array]:
    position = row.index.astype(jnp.float32)
    return -row.max(jnp.where(mask, -position, -_MOST_KEYS)), row.max(jnp.where(mask, position + 1, 0))

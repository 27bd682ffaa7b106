"""Softmax and logsumexp by a `lax.scan` over blocks of each row."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._arguments import Arguments, ArrayInput, Axis
from jaxsoftmax._logsumexp import logsumexp_derivative, logsumexp_rows
from jaxsoftmax._online import OnlineState, chunk_share, chunk_state
from jaxsoftmax._rows import Logits, Rows, inlined_jit, with_derivative
from jaxsoftmax._softmax import softmax_derivative, softmax_rows

_ONLINE_SOFTMAX, _ONLINE_LOGSUMEXP = map(Arguments, ("online_softmax", "online_logsumexp"))

# Entries in a default block, over all rows. A CPU's stays in cache. An accelerator reduces without
# scratch memory, and would only lose by copying blocks out.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**30
_SHORTEST_BLOCK = 2**15  # Cutting shorter rows would cost more than it saves.


def online_softmax(
    x: ArrayInput, axis: Axis = -1, where: ArrayInput | None = None, *, block_size: int | None = None
) -> Array:
    """`softmax`, with the normaliser found by a scan that sees one block of each row at a time.

    Args:
        x: The logits.
        axis: The axis, or axes, that form a row. Of several, the longest is cut into blocks.
        where: True for the entries to keep.
        block_size: How many entries along the axis make a block. It need not divide the row.

    Examples:
        >>> online_softmax([1000.0, 0.0, 1000.0], block_size=2)
        Array([0.5, 0. , 0.5], dtype=float32)
    """
    return _call(_ONLINE_SOFTMAX, _softmax, x, axis, where, block_size)


def online_logsumexp(
    x: ArrayInput, axis: Axis = -1, where: ArrayInput | None = None, *, block_size: int | None = None
) -> Array:
    """`logsumexp` by a scan, with scratch memory for one block. The arguments are `online_softmax`'s.

    Examples:
        >>> online_logsumexp([1000.0, 0.0, 0.0], block_size=2)
        Array(1000., dtype=float32)
    """
    return _call(_ONLINE_LOGSUMEXP, _logsumexp, x, axis, where, block_size)


def _call(
    check: Arguments, operation: Callable[..., Array], x: Any, axis: Axis, where: Any, block_size: Any
) -> Array:
    options = (
        check,
        operation,
        check.axis(axis),
        None if block_size is None else check.count("block_size", block_size),
    )
    return _compiled(options, check.array("x", x), check.optional_array("where", where))


@inlined_jit(static_argnums=0)
def _compiled(options: tuple[Any, ...], x: Array, where: Array | None) -> Array:
    check, operation, axis, block_size = options
    rows, logits = check.logits("x", x, axis, where)
    return operation(rows, _blocks(rows, block_size, logits), logits)


class _Blocks(NamedTuple):
    rows: Rows
    axis: int
    size: int


def _blocks(rows: Rows, block_size: int | None, logits: Logits) -> _Blocks | None:
    """How rows are cut, or None if they make one block."""
    x = jax.typeof(logits.x)
    # Blocks cannot be cut from an axis of unknown length, or one that is split over devices.
    divisible = [a for a in rows.axes if isinstance(x.shape[a], int) and x.sharding.spec[a] is None]
    if not divisible:
        return None
    axis = max(divisible, key=lambda a: x.shape[a])
    across = math.prod(size for a, size in enumerate(x.shape) if a != axis and isinstance(size, int))
    elements = _CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK
    size = block_size or max(elements // max(across, 1), _SHORTEST_BLOCK)
    return _Blocks(rows, axis, size) if x.shape[axis] > size else None


def _scan_state(blocks: _Blocks, logits: Logits) -> OnlineState:
    rows, axis, size = blocks
    length = logits.x.shape[axis]

    def block_state(start: Array | int, size: int) -> OnlineState:
        def cut(array: Array) -> Array:
            return array if array.shape[axis] == 1 else lax.dynamic_slice_in_dim(array, start, size, axis)

        return chunk_state(rows, jax.tree.map(cut, logits))

    def step(carry: tuple[Array, OnlineState], _: None) -> tuple[tuple[Array, OnlineState], None]:
        start, state = carry
        return (start + size, state.merge(block_state(start, size))), None

    # The first block takes the odd length, and gives the carry its type.
    first = length % size or size
    (_, state), _ = lax.scan(
        step, (jnp.asarray(first), block_state(0, first)), length=(length - first) // size
    )
    return state


def _softmax(rows: Rows, blocks: _Blocks | None, logits: Logits) -> Array:
    return softmax_rows(rows, logits) if blocks is None else _scanned_softmax(blocks, logits)


def _logsumexp(rows: Rows, blocks: _Blocks | None, logits: Logits) -> Array:
    kept_axes = logsumexp_rows(rows, logits) if blocks is None else _scanned_logsumexp(blocks, logits)
    return kept_axes.squeeze(rows.axes)


def _softmax_value(blocks: _Blocks, logits: Logits) -> Array:
    return chunk_share(blocks.rows, _scan_state(blocks, logits), logits)


def _logsumexp_value(blocks: _Blocks, logits: Logits) -> Array:
    return jnp.expand_dims(_scan_state(blocks, logits).logsumexp(), blocks.rows.axes).astype(logits.x.dtype)


# The derivatives are those of the one-shot functions, so the scan stores nothing for them.
_scanned_softmax = with_derivative(_softmax_value, lambda blocks, *xs: softmax_derivative(blocks.rows, *xs))
_scanned_logsumexp = with_derivative(
    _logsumexp_value, lambda blocks, *xs: logsumexp_derivative(blocks.rows, *xs)
)

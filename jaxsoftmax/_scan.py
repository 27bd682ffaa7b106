"""Softmax and logsumexp by a `lax.scan` over blocks of each row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._arguments import Arguments, ArrayInput, Axis, RowOptions
from jaxsoftmax._core.derivatives import with_derivative
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._logsumexp import logsumexp_derivative, logsumexp_rows
from jaxsoftmax._online import OnlineState, chunk_share, chunk_state
from jaxsoftmax._rows import Logits, Rows
from jaxsoftmax._softmax import softmax_derivative, softmax_rows

_ONLINE_SOFTMAX, _ONLINE_LOGSUMEXP = map(Arguments, ("online_softmax", "online_logsumexp"))

# Entries in a default block, over all rows. A CPU's stays in cache. An accelerator reduces without
# scratch memory, and would only lose by copying blocks out.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**30
_SHORTEST_BLOCK = 2**15  # Cutting shorter rows would cost more than it saves.


def online_softmax(
    x: ArrayInput,
    axis: Axis = -1,
    where: ArrayInput | None = None,
    *,
    block_size: int | None = None,
    implementation: Implementation = None,
) -> Array:
    """`softmax`, with the normaliser found by a scan that sees one block of each row at a time.

    Args:
        x: The logits.
        axis: The axis, or axes, that form a row. Of several, the longest is cut into blocks.
        where: True for the entries to keep.
        block_size: How many entries along the axis make a block. It need not divide the row.
        implementation: "xla" for plain JAX, "kernel" for this platform's kernel, None for the faster.

    Examples:
        >>> online_softmax([1000.0, 0.0, 1000.0], block_size=2)
        Array([0.5, 0. , 0.5], dtype=float32)
    """
    return _call(_ONLINE_SOFTMAX, _softmax, x, axis, where, block_size, implementation)


def online_logsumexp(
    x: ArrayInput,
    axis: Axis = -1,
    where: ArrayInput | None = None,
    *,
    block_size: int | None = None,
    implementation: Implementation = None,
) -> Array:
    """`logsumexp` by a scan, with scratch memory for one block. The arguments are `online_softmax`'s.

    Examples:
        >>> online_logsumexp([1000.0, 0.0, 0.0], block_size=2)
        Array(1000., dtype=float32)
    """
    return _call(_ONLINE_LOGSUMEXP, _logsumexp, x, axis, where, block_size, implementation)


def _call(
    check: Arguments,
    operation: Callable[["_Blocking", Logits], Array],
    x: ArrayInput,
    axis: Axis,
    where: ArrayInput | None,
    block_size: int | None,
    implementation: Implementation,
) -> Array:
    size = None if block_size is None else check.count("block_size", block_size)
    arrays = check.array("x", x), check.optional_array("where", where)
    return _compiled(check, operation, check.row_options(axis, None, implementation), size, *arrays)


@inlined_jit(static_argnums=(0, 1, 2, 3))
def _compiled(
    check: Arguments,
    operation: Callable[["_Blocking", Logits], Array],
    options: RowOptions,
    block_size: int | None,
    x: Array,
    where: Array | None,
) -> Array:
    rows, logits = check.logits("x", x, options, where)
    return operation(_Blocking(rows, block_size), logits)


class _Blocks(NamedTuple):
    rows: Rows
    axis: int
    size: int


class _Blocking(NamedTuple):
    rows: Rows
    block_size: int | None

    def apply(
        self,
        whole: Callable[[Rows, Logits], Array],
        scanned: Callable[[_Blocks, Logits], Array],
        logits: Logits,
    ) -> Array:
        """`scanned`, or `whole` where the rows make one block."""

        def with_blocks(blocks: _Blocks | None) -> Callable[[], Array]:
            return lambda: whole(self.rows, logits) if blocks is None else scanned(blocks, logits)

        on_cpu, elsewhere = (self._blocks(entries, logits) for entries in (_CPU_BLOCK, _ACCELERATOR_BLOCK))
        if on_cpu == elsewhere:
            return with_blocks(on_cpu)()
        return lax.platform_dependent(cpu=with_blocks(on_cpu), default=with_blocks(elsewhere))

    def _blocks(self, entries: int, logits: Logits) -> _Blocks | None:
        x = jax.typeof(logits.x)
        # Blocks cannot be cut from an axis of unknown length, or one that is split over devices.
        divisible = [a for a in self.rows.axes if isinstance(x.shape[a], int) and x.sharding.spec[a] is None]
        if not divisible:
            return None
        axis = max(divisible, key=lambda a: x.shape[a])
        across = math.prod(size for a, size in enumerate(x.shape) if a != axis and isinstance(size, int))
        size = self.block_size or max(entries // max(across, 1), _SHORTEST_BLOCK)
        return _Blocks(self.rows, axis, size) if x.shape[axis] > size else None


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


def _scanned_softmax(blocks: _Blocks, logits: Logits) -> Array:
    return chunk_share(blocks.rows, _scan_state(blocks, logits), logits)


def _scanned_logsumexp(blocks: _Blocks, logits: Logits) -> Array:
    return jnp.expand_dims(_scan_state(blocks, logits).logsumexp(), blocks.rows.axes).astype(logits.x.dtype)


# The derivatives are those of the one-shot functions, so the scan stores nothing for them.
_softmax = with_derivative(
    lambda blocking, logits: blocking.apply(softmax_rows, _scanned_softmax, logits),
    lambda blocking, *others: softmax_derivative(blocking.rows, *others),
)
_logsumexp_with_axes = with_derivative(
    lambda blocking, logits: blocking.apply(logsumexp_rows, _scanned_logsumexp, logits),
    lambda blocking, *others: logsumexp_derivative(blocking.rows, *others),
)


def _logsumexp(blocking: _Blocking, logits: Logits) -> Array:
    return _logsumexp_with_axes(blocking, logits).squeeze(blocking.rows.axes)

"""Scaled dot-product attention, with the arguments of `jax.nn.dot_product_attention`."""

import dataclasses
import functools
import math
import operator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._arguments import Arguments, ArrayInput
from jaxsoftmax._attention import dense, op, spans
from jaxsoftmax._attention.checks import grouped_operands
from jaxsoftmax._attention.operands import Operands, Result, like_output
from jaxsoftmax._core.derivatives import refined
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._core.sharded_types import spec_of, with_automatic_sharding
from jaxsoftmax._rows import finite

_CHECK = Arguments("dot_product_attention")

_FARTHEST = 2**30  # A longer window or length changes nothing, and would overflow int32.


class _Options(NamedTuple):
    is_causal: bool
    window: tuple[int, int] | None
    scale: float | None
    implementation: Implementation
    return_residual: bool


def dot_product_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    bias: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    *,
    scale: ArrayInput | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayInput | None = None,
    key_value_seq_lengths: ArrayInput | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "kernel", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value` for each head, in memory linear in the lengths.

    A query with no key gives 0. A key or value affects only the queries that attend to it, even if NaN.

    Args:
        query: Shape (batch, queries, heads, features). The batch axis is optional.
        key: Shape (batch, keys, key heads, features). Consecutive query heads share a key head.
        value: The shape of `key`.
        bias: Added to the scores. It broadcasts to (batch, heads, queries, keys), and `-inf` masks.
        mask: True where a query attends to a key. It broadcasts as `bias` does.
        scale: A scalar, by default `1 / sqrt(features)`.
        is_causal: Whether query `i` sees only keys 0 to `i`.
        query_seq_lengths: For each batch entry, how many queries are not padding.
        key_value_seq_lengths: For each batch entry, how many keys are not padding.
        local_window_size: How many keys a query sees to the (left, right) of its own, or one number for both.
        implementation: As in `softmax`, or "cudnn" to call JAX's cuDNN attention.
        return_residual: Whether to return each query's logsumexp too, for `merge_attention`.

    Returns:
        An array like `query`. With `return_residual`, also a differentiable logsumexp of shape
        (batch, queries, heads), in float32 or wider.

    Examples:
        >>> x = jnp.zeros((2, 1, 1))  # Two tokens, one head, one feature.
        >>> dot_product_attention(x, x, jnp.array([[[1.0]], [[3.0]]]), is_causal=True).ravel()
        Array([1., 2.], dtype=float32)
    """
    check = _CHECK
    if implementation not in (None, "xla", "kernel", "cudnn"):
        raise check.invalid(
            "implementation", f"must be None, 'xla', 'kernel' or 'cudnn', got {implementation!r}"
        )
    arrays = (
        check.array("query", query),
        check.array("key", key),
        check.array("value", value),
        check.optional_array("bias", bias),
        check.optional_array("mask", mask),
    )
    lengths = {
        "query_seq_lengths": check.optional_array("query_seq_lengths", query_seq_lengths),
        "key_value_seq_lengths": check.optional_array("key_value_seq_lengths", key_value_seq_lengths),
    }
    window = _window(local_window_size)
    if implementation == "cudnn":
        return jax.nn.dot_product_attention(  # type: ignore[call-overload]
            *arrays,
            **lengths,
            scale=scale,
            is_causal=is_causal,
            local_window_size=window,
            implementation="cudnn",
            return_residual=return_residual,
        )
    is_number = isinstance(scale, int | float | np.integer | np.floating)
    number = float(scale) if is_number else None  # type: ignore[arg-type]
    options = _Options(bool(is_causal), window, number, implementation, bool(return_residual))
    return _compiled(
        options, *arrays, None if is_number else check.optional_array("scale", scale), *lengths.values()
    )


def _window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    try:
        left, right = size if np.ndim(size) else (size, size)
        left, right = (max(-_FARTHEST, min(operator.index(side), _FARTHEST)) for side in (left, right))
        return left, right
    except (TypeError, ValueError):
        raise _CHECK.invalid(
            "local_window_size", f"must be an int or a pair of ints, got {size!r}", TypeError
        ) from None


@inlined_jit(static_argnums=0)
def _compiled(options: _Options, *arrays: Tree) -> Tree:
    spec = spec_of(arrays[0])  # The results are sharded like the query.
    output, logsumexp = with_automatic_sharding(
        functools.partial(_attention, options), (jax.P(*spec), jax.P(*spec[:-1])), *arrays
    )
    return (output, logsumexp) if options.return_residual else output


def _attention(
    options: _Options,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    scale: Array | None,
    query_lengths: Array | None,
    key_lengths: Array | None,
) -> tuple[Array, Array]:
    batched = _with_batch("query", query), _with_batch("key", key), _with_batch("value", value)
    operands = grouped_operands(_CHECK, *batched, bias, mask)
    dtype, batch = operands.query.dtype, operands.query.shape[0]
    left, right = options.window or (None, None)
    operands = spans.restricted(
        _scaled(operands, options.scale, scale),
        left,
        min(right or 0, 0) if options.is_causal else right,
        _lengths("query_seq_lengths", query_lengths, batch),
        _lengths("key_value_seq_lengths", key_lengths, batch),
    )
    if key.ndim < 4:  # Kernels are handed keys in the caller's shape.
        operands = jax.tree.map(lambda x: x[0], operands)
    output, top, total = _attend(operands, options.implementation)
    logsumexp = top + jnp.log(total)
    # An overflow stays visible as +inf, though its total may be NaN.
    logsumexp = refined(logsumexp, jnp.where(top == jnp.inf, top, logsumexp))
    return output.astype(dtype).reshape(query.shape), like_output(logsumexp).reshape(query.shape[:-1])


def _attend(operands: Operands, implementation: Implementation) -> Result:
    lengths = operands.lengths
    sizes = [*operands.batch, *(lengths[axis] for axis in "kgts")]
    # Blocks cannot be cut from an axis of unknown length.
    divisible = all(isinstance(n, int) for n in lengths.values()) and 0 not in (*sizes, lengths["h"])
    scores = math.prod(n for n in sizes if isinstance(n, int))
    prefers_dense = lengths["s"] == 1 or scores <= _dense_scores()
    if not divisible or (prefers_dense and implementation != "kernel"):
        return dense.attend(implementation, operands)
    return op.attend(implementation, spans.narrowed_by_mask(operands, implementation))


def _dense_scores() -> int:
    """Up to this many scores, an accelerator keeps them for the backward pass rather than recompute them.

    The choice decides what differentiation stores, so it cannot wait for lowering. Either is right anywhere.
    """
    return 0 if jax.default_backend() == "cpu" else 2**28


def _with_batch(name: str, x: Array) -> Array:
    if x.ndim > 4:
        raise _CHECK.invalid(name, f"must have shape (batch, length, heads, features), got {x.shape}")
    return jnp.expand_dims(x, range(4 - x.ndim))


def _scaled(operands: Operands, number: float | None, array: Array | None) -> Operands:
    """A number is applied to the scores. An array is applied to the query, which makes it differentiable."""
    features = operands.lengths["h"]
    if number is None and array is None:
        if isinstance(features, int):
            number = 1 / math.sqrt(max(features, 1))
        else:
            array = jax.lax.rsqrt(jnp.asarray(features).astype(operands.dtype))
    if number is not None:
        return dataclasses.replace(operands, scale=number)
    assert array is not None
    array = _CHECK.floats("scale", array)
    if array.size != 1:
        raise _CHECK.invalid("scale", f"must be a scalar, got shape {array.shape}")
    query, factor = operands.query.astype(operands.dtype), array.reshape(()).astype(operands.dtype)
    # Padding may hold NaN, which must not reach the scale's gradient.
    scaled = jnp.where(jnp.isfinite(query), finite(query) * factor, query)
    return dataclasses.replace(operands, query=scaled)


def _lengths(name: str, lengths: Array | None, batch: int) -> Array | None:
    if lengths is None:
        return None
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise _CHECK.invalid(name, f"must hold integers, got dtype {lengths.dtype}", TypeError)
    if lengths.ndim > 1 or lengths.size != batch:
        raise _CHECK.invalid(
            name, f"has shape {lengths.shape}, but needs one per batch entry: shape ({batch},)"
        )
    longest = min(jnp.iinfo(lengths.dtype).max, _FARTHEST)
    return jnp.clip(lengths, 0, longest).astype(jnp.int32).reshape(batch)

"""Attention for Flax's `MultiHeadAttention`, in linen and in nnx."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsoftmax._arguments import Arguments
from jaxsoftmax._attention import dot_product_attention
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._core.sharded_types import explicit_mesh
from jaxsoftmax._rows import working_dtype
from jaxsoftmax._softmax import softmax

__all__ = ["attention_fn"]

_CHECK = Arguments("jaxsoftmax.flax.attention_fn")


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    *,
    is_causal: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Pass this as the `attention_fn` of a `MultiHeadAttention`. The arguments are those of Flax's default.

    It is `jaxsoftmax.dot_product_attention` unless something needs all the weights at once: dropout,
    `sow_weights`, a `precision` above the default, or products of your own. Dropout drops the weights that
    Flax's would. With a mask, `is_causal` does not apply to a single query, which is a step of decoding.
    `implementation` is as in `jaxsoftmax.softmax`.

    Examples:
        >>> layer = flax.linen.MultiHeadAttention(num_heads=2, attention_fn=attention_fn)
        >>> layer.init_with_output(jax.random.key(0), jnp.ones((1, 5, 8)))[0].shape
        (1, 5, 8)
    """
    drops = dropout_rate != 0 and not deterministic
    if not 0 <= dropout_rate < 1:
        raise _CHECK.invalid("dropout_rate", f"must be at least 0 and below 1, got {dropout_rate}")
    if drops and dropout_rng is None:
        raise _CHECK.invalid("dropout_rng", f"is needed for a dropout rate of {dropout_rate}, got None")
    einsums = qk_attn_weights_einsum, attn_weights_value_einsum
    if any(einsums) and not all(einsums):
        raise _CHECK.invalid(
            "qk_attn_weights_einsum", "and `attn_weights_value_einsum` must be given together"
        )
    if any(einsums) and (precision or einsum_dot_general):
        raise _CHECK.invalid("precision", "and `einsum_dot_general` do not apply to einsums of your own")
    dtype = dtype or jnp.result_type(query, key, value, float)
    query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    mask = None if mask is None else jnp.asarray(mask, bool)
    bias = _CHECK.optional_array("bias", bias)
    # nnx decodes with a mask of the cache so far. Counting the query as position 0 would leave only one key.
    is_causal = is_causal and not (query.shape[-3] == 1 and mask is not None)
    weights_dtype = working_dtype(dtype) if force_fp32_for_softmax else dtype  # Flax's result has it too.

    own_products = any(einsums) or einsum_dot_general or not _is_default(precision)
    if not (drops or own_products) and module is None and value.shape == key.shape:
        attend = functools.partial(dot_product_attention, is_causal=is_causal, implementation=implementation)
        return _over_batches(attend, query, key, value, bias, mask).astype(weights_dtype)

    einsum = functools.partial(
        jnp.einsum,
        precision=precision,
        preferred_element_type=working_dtype(dtype),
        _dot_general=einsum_dot_general or lax.dot_general,
    )
    rank, (queries, heads, features), keys = query.ndim, query.shape[-3:], key.shape[-3]
    key, value = (_for_each_head(x, query) for x in (key, value))
    shape = (*query.shape[:-3], heads, queries, keys)
    if mask is not None:
        mask = _CHECK.broadcasts_to("mask", mask, shape, "the weights' shape")
    if is_causal:
        causal = jnp.expand_dims(jnp.tri(queries, keys, dtype=bool), range(rank - 2))
        mask = causal if mask is None else mask & causal
    if mask is not None:  # A weight of 0 would not keep a NaN in an unused key or value out of the sums.
        used = mask.any(-2).swapaxes(-1, -2)[..., None]
        key, value = jnp.where(used, key, 0), jnp.where(used, value, 0)

    scores = (qk_attn_weights_einsum or einsum)("...qhd,...khd->...hqk", query / math.sqrt(features), key)
    if bias is not None:
        scores += _CHECK.broadcasts_to("bias", bias, shape, "the weights' shape").astype(scores.dtype)
    scores = scores.astype(working_dtype(scores.dtype))
    weights = softmax(scores, where=mask, implementation=implementation).astype(weights_dtype)
    if module is not None:
        module.sow(_intermediates(module), "attention_weights", weights)
    if drops:
        shape = (1,) * (rank - 2) + (queries, keys) if broadcast_dropout else shape
        survives = jax.random.bernoulli(dropout_rng, 1 - dropout_rate, shape)  # type: ignore[arg-type]
        weights *= survives.astype(weights_dtype) / (1 - dropout_rate)
    average = attn_weights_value_einsum or einsum
    return average("...hqk,...khd->...qhd", weights, value.astype(weights_dtype)).astype(weights_dtype)


def _is_default(precision: lax.PrecisionLike) -> bool:
    sides = precision if isinstance(precision, tuple) else (precision,)
    return all(side in (None, lax.Precision.DEFAULT, "default", "fastest", "bfloat16") for side in sides)


def _for_each_head(x: Array, query: Array) -> Array:
    """Repeats keys or values for the query heads that share them, and shards them as those are."""
    *outer, heads, features = x.shape
    if (group := query.shape[-2] // heads) > 1:  # `jnp.repeat` refuses sharded heads.
        x = jnp.broadcast_to(x[..., None, :], (*outer, heads, group, features))
        x = x.reshape(*outer, heads * group, features)
    if not explicit_mesh(query):
        return x
    sharding = jax.typeof(query).sharding
    *batch, _, heads, features = sharding.spec
    return jax.reshard(x, sharding.update(spec=jax.P(*batch, None, heads, features)))


def _over_batches(attend: Callable[..., Array], query: Array, *others: Any) -> Array:
    """`attend`, mapped over all batch axes but the last."""
    if query.ndim <= 4:
        return attend(query, *others)
    others = tuple(
        x[0] if x is not None and x.ndim == query.ndim and len(x) == 1 < len(query) else x for x in others
    )
    axes = [0 if x is not None and x.ndim == query.ndim else None for x in (query, *others)]
    return jax.vmap(functools.partial(_over_batches, attend), axes)(query, *others)


def _intermediates(module: Any) -> Any:
    if isinstance(module, flax.linen.Module):
        return "intermediates"
    from flax import nnx  # Only here, because some releases of nnx fail to import where linen works.

    return nnx.Intermediate

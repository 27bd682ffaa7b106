"""Combines attention over parts of the keys into attention over all of them."""

import jax.numpy as jnp
from jax import Array

from jaxsoftmax._arguments import Arguments, ArrayInput
from jaxsoftmax._core.derivatives import with_derivative
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._logsumexp import logsumexp_rows
from jaxsoftmax._rows import Gradient, Logits, Row, Rows, reduction_tangent, working_dtype
from jaxsoftmax._softmax import softmax_rows

_CHECK = Arguments("merge_attention")


def merge_attention(
    outputs: ArrayInput, logsumexps: ArrayInput, *, implementation: Implementation = None
) -> tuple[Array, Array]:
    """Attention over all keys, from what `return_residual=True` gave for disjoint parts of them.

    A part with no keys (a logsumexp of `-inf`) adds nothing, whatever its output holds.

    Args:
        outputs: The parts' outputs, stacked on axis 0 or in a list.
        logsumexps: The parts' residuals: the shape of `outputs` without its last axis.
        implementation: "xla" for plain JAX, "kernel" for this platform's kernel, None for the faster.

    Returns:
        The output and its logsumexp, which can be merged again. Both are differentiable.

    Examples:
        >>> merge_attention([[1.0], [3.0]], [0.0, 0.0])
        (Array([2.], dtype=float32), Array(0.6931472, dtype=float32))
    """
    arrays = _CHECK.array("outputs", outputs), _CHECK.array("logsumexps", logsumexps)
    return _merge(_CHECK.implementation(implementation), *arrays)


@inlined_jit(static_argnums=0)
def _merge(implementation: Implementation, outputs: Array, logsumexps: Array) -> tuple[Array, Array]:
    outputs, logsumexps = _CHECK.floats("outputs", outputs), _CHECK.floats("logsumexps", logsumexps)
    if outputs.ndim < 2:
        raise _CHECK.invalid("outputs", f"must have shape (parts, ..., features), got {outputs.shape}")
    if logsumexps.shape != outputs.shape[:-1]:
        problem = (
            f"has shape {logsumexps.shape}, but `outputs` of shape {outputs.shape} need {outputs.shape[:-1]}"
        )
        raise _CHECK.invalid("logsumexps", problem)
    dtype = working_dtype(outputs.dtype, logsumexps.dtype)
    parts, logits = Rows((0,), (), implementation), Logits(logsumexps.astype(dtype))
    weights, has_keys = softmax_rows(parts, logits)[..., None], (logits.x != -jnp.inf)[..., None]
    output = _weighted_sum(Rows((0,), (), implementation, fuses_on_gpu=True), outputs, weights, has_keys)
    return output.squeeze(0), logsumexp_rows(parts, logits).squeeze(0)


def _sum(row: Row, outputs: Array, weights: Array, has_keys: Array) -> Array:
    return row.sum(weights * jnp.where(has_keys, outputs, 0))


def _output_gradient(row: Row, outputs: Array, weights: Array, has_keys: Array) -> Gradient:
    return Gradient(weights, has_keys)


def _weight_gradient(row: Row, outputs: Array, weights: Array, has_keys: Array) -> Gradient:
    return Gradient(outputs, has_keys)


def _derivative(rows: Rows, result: Array, operands: Tree, tangents: Tree) -> Array:
    gradients = _output_gradient, _weight_gradient
    return reduction_tangent(gradients, rows, operands, tangents, operands[1].dtype).astype(result.dtype)


_weighted_sum = with_derivative(
    lambda rows, *operands: rows.reduce(_sum, *operands, dtypes=[operands[0].dtype])[0], _derivative
)

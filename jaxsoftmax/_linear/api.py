"""The cross-entropy of a model's last layer, without all of its logits in memory."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxsoftmax._arguments import ArrayInput, AxisName, RowOptions
from jaxsoftmax._core.derivatives import attach_jvp, with_jvp, with_zeros
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._core.primitive import bind
from jaxsoftmax._core.settings import Settings
from jaxsoftmax._core.sharded_types import explicit_mesh, sharded_like, spec_of, vary_together
from jaxsoftmax._linear.op import LinearLoss
from jaxsoftmax._linear.reference import Batch, Blocking, Layer
from jaxsoftmax._losses.arguments import LossArguments
from jaxsoftmax._losses.cross_entropy_formulas import Options
from jaxsoftmax._rows import working_dtype

_CHECK = LossArguments("linear_cross_entropy")


def linear_cross_entropy(
    hidden: ArrayInput,
    weights: ArrayInput,
    labels: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int | Array | None = None,
    label_smoothing: ArrayInput = 0.0,
    z_loss: ArrayInput = 0.0,
    soft_cap: ArrayInput | None = None,
    block_size: int | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`cross_entropy(hidden @ weights + bias, labels)`, holding the logits of only a block of tokens.

    For a mean or a sum, gradients are computed along with the loss. `reduction="none"` computes the
    logits again in the backward pass, and has no forward mode.

    Args:
        hidden: Hidden states, of shape `(..., features)`.
        weights: Of shape `(features, classes)`.
        labels: Integer class indices, of shape `(...)`.
        bias: Of shape `(classes,)`. An entry of `-inf` removes its class.
        reduction: "mean" over the labels that are not ignored (0 if there are none), "sum", or "none".
        ignore_index: A label whose tokens have loss 0 and gradient 0, whatever they hold.
        label_smoothing: As in `cross_entropy`, but one number for all tokens.
        z_loss: Likewise.
        soft_cap: Likewise.
        block_size: The most tokens whose logits a device holds at once. None suits the platform.
        axis_name: The mapped axis, if any, over which classes are split. Labels count all the classes.
        implementation: As in `cross_entropy`, for each block's logits. The matrix products are always XLA's.

    Returns:
        The loss, or one per token, in float32 or wider.

    Examples:
        >>> linear_cross_entropy([[1.0], [2.0]], [[3.0, 3.0]], [0, 1])
        Array(0.6931472, dtype=float32)
    """
    check = _CHECK
    if reduction not in ("mean", "sum", "none"):
        raise check.invalid("reduction", f"must be 'mean', 'sum' or 'none', got {reduction!r}")
    blocking = Blocking(
        None if block_size is None else check.count("block_size", block_size), check.axis_name(axis_name)
    )
    return _compiled(
        LinearLoss(blocking, implementation=check.implementation(implementation)),
        reduction,
        Layer(
            check.array("hidden", hidden), check.array("weights", weights), check.optional_array("bias", bias)
        ),
        check.array("labels", labels),
        check.ignore_index(ignore_index),
        check.options(label_smoothing, z_loss, soft_cap),
    )


@inlined_jit(static_argnums=(0, 1))
def _compiled(
    op: LinearLoss, reduction: str, layer: Layer, labels: Array, ignore_index: Array | None, options: Options
) -> Array:
    layer = _checked_layer(layer)
    dtype = working_dtype(*(x.dtype for x in jax.tree.leaves(layer)))
    _CHECK.rows(1, RowOptions(-1, op.axis_name))
    indices = _CHECK.indices(
        labels, layer.hidden.shape[:-1], layer.weights.shape[1], op.axis_name, ignore_index
    )
    indices = jax.tree.map(functools.partial(_sharded_like_tokens, layer.hidden), indices)
    given = _CHECK.option_arrays(options, dtype)
    for name, value in given.items():
        if value.shape:
            raise _CHECK.invalid(name, f"must be one number, got shape {value.shape}")
    cotangent = jnp.ones_like(indices.label, dtype)
    if reduction == "mean":
        cotangent /= jnp.maximum(jnp.sum(cotangent, where=indices.counted), 1)
    batch = Batch(layer, indices, Options(**given), cotangent)
    # A `custom_vjp`'s backward pass cannot use the name of a vmapped axis, so JAX differentiates that case.
    vmapped = not set(op.axis_name) <= set(jax.sharding.get_abstract_mesh().manual_axes)
    loss = _total if reduction != "none" else _losses if vmapped else _each
    # `loss` gives this device's terms. Their sum is taken out here, where JAX can transpose it.
    return lax.psum(loss(op, vary_together(batch)), op.axis_name)


def _sharded_like_tokens(hidden: Array, x: Array) -> Array:
    if (mesh := explicit_mesh(hidden, x)) is None:
        return x
    return jax.reshard(x, jax.NamedSharding(mesh, jax.P(*spec_of(hidden)[:-1])))


def _checked_layer(layer: Layer) -> Layer:
    hidden, weights = _CHECK.floats("hidden", layer.hidden), _CHECK.floats("weights", layer.weights)
    bias = None if layer.bias is None else _CHECK.floats("bias", layer.bias)
    if weights.ndim != 2 or hidden.shape[-1:] != weights.shape[:1]:
        problem = (
            f"has shape {weights.shape}, but must be (features, classes) for `hidden` of shape {hidden.shape}"
        )
        raise _CHECK.invalid("weights", problem)
    if bias is not None and bias.shape != weights.shape[1:]:
        raise _CHECK.invalid(
            "bias", f"has shape {bias.shape}, but needs one value per class: {weights.shape[1:]}"
        )
    if hidden.dtype != weights.dtype:
        dtype = working_dtype(hidden.dtype, weights.dtype)
        hidden, weights = hidden.astype(dtype), weights.astype(dtype)
    return Layer(hidden, weights, bias)


def _losses(op: LinearLoss, batch: Batch) -> Array:
    return bind(op, batch)[0]


def _derivatives(op: LinearLoss, batch: Batch, moving: Batch) -> tuple[Array, tuple[Layer, Options]]:
    """The losses, and the gradient of their weighted sum for each array that `moving` marks True."""
    losses, gradients = bind(op.changed(wanted=moving.layer), batch)
    gradients = jax.tree.map(
        lambda x, g: g if g is None else sharded_like(jax.typeof(x), g), batch.layer, gradients
    )

    def slope(name: str) -> Array:
        def total(value: Array) -> Array:
            return _weighted_sum(op, batch._replace(options=batch.options._replace(**{name: value})))

        value = getattr(batch.options, name)
        return jax.jvp(total, (value,), (jnp.ones_like(value),))[1]

    slopes = {name: slope(name) for name, moves in moving.options._asdict().items() if moves}
    return losses, (gradients, Options(**slopes))


def _weighted_sum(op: LinearLoss, batch: Batch) -> Array:
    return jnp.sum(_losses(op, batch) * batch.cotangent)


def _total_jvp(
    op: LinearLoss, _: Array, primals: tuple[Batch], tangents: tuple[Batch]
) -> tuple[Array, Array]:
    (batch,), (tangent,) = primals, tangents
    moving = jax.tree.map(lambda _, t: t is not None, batch, tangent)
    losses, gradients = _derivatives(op, batch, moving)
    layer = tangent.layer
    if moving.layer.hidden and batch.labels.counted is not None:
        layer = layer._replace(hidden=jnp.where(batch.labels.counted[..., None], layer.hidden, 0))
    total = jnp.sum(losses * batch.cotangent)
    pairs: Any = zip((*gradients[0], *gradients[1]), (*layer, *tangent.options), strict=True)
    return total, sum(
        (jnp.sum(g * t.astype(g.dtype)) for g, t in pairs if g is not None), jnp.zeros_like(total)
    )


_total = with_jvp(_weighted_sum, _total_jvp)


def _each(op: LinearLoss, batch: Batch) -> Array:
    """As in `with_jvp`, the losses are computed where lowering can see what makes their operands."""
    return _attach_backward(op, Settings.current(), _losses(op, lax.stop_gradient(batch)), batch)


def _each_forward(op: LinearLoss, settings: Settings, _: Any, primals: Tree) -> tuple[Array, Tree]:
    batch = custom_vjp_primal_tree_values(primals)
    # Static knowledge reaches the backward pass only as a pytree's structure.
    marked = jax.tree.map(lambda x: () if x.perturbed else None, primals)
    with settings.restored():
        return _losses(op, batch), (batch, marked)  # Again, so that second derivatives see them.


def _each_backward(
    op: LinearLoss, settings: Settings, residuals: Tree, cotangent: Any
) -> tuple[None, Batch | None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None
    batch, marked = residuals
    moving = jax.tree.map(lambda _, mark: mark is not None, batch, marked)
    with settings.restored():
        _, (layer, options) = _derivatives(op, batch._replace(cotangent=cotangent), moving)
        layer = jax.tree.map(lambda x, g: g if g is None else g.astype(x.dtype), batch.layer, layer)
    return None, Batch(layer, None, options, None)  # type: ignore[arg-type]


def _each_jvp(op: LinearLoss, _: Array, batch: Batch, tangent: Batch) -> tuple[Array, Array]:
    """Serves wherever JAX drops the `custom_vjp`, and differentiates its body."""
    return jax.jvp(functools.partial(_losses, op), (batch,), (with_zeros(batch, tangent),))


_attach_backward = jax.custom_vjp(
    lambda op, settings, losses, batch: attach_jvp(_each_jvp, op, losses, batch), nondiff_argnums=(0, 1)
)
_attach_backward.defvjp(_each_forward, _each_backward, symbolic_zeros=True)

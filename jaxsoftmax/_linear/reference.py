"""The cross-entropy of a linear layer and its gradients, one block of tokens at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.op import AxisNames, Implementation
from jaxsoftmax._losses.cross_entropy_formulas import Indices, Options, cross_entropy_rows
from jaxsoftmax._rows import Logits, Rows

# Every block reads and writes all of the weights' gradient. With this many tokens that takes little
# time beside the block's matrix products.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 512, 2048
if jax.__version_info__ < (0, 11):  # Its XLA takes more scratch for each token.
    _CPU_BLOCK = 410
_CPU_ENTRIES = 2**22  # Narrow layers take more tokens, up to this many logits or hidden features.


class Layer(NamedTuple):
    """The arrays that make the logits, or something for each of them."""

    hidden: Tree
    weights: Tree
    bias: Tree


class Batch(NamedTuple):
    layer: Layer
    labels: Indices
    options: Options
    cotangent: Array
    """What each token's loss is multiplied by, in the sum whose gradients are wanted."""


class Blocking(NamedTuple):
    block_size: int | None
    axis_name: AxisNames = ()
    wanted: Layer = Layer(False, False, False)
    """Which gradients to compute."""
    is_tied: bool = False
    """Whether the weights are the transpose of a stored array, as a tied embedding is. Set at lowering."""


def losses_and_gradients(
    blocking: Blocking, implementation: Implementation, batch: Batch
) -> tuple[Array, Layer]:
    """This device's terms of the losses and the gradients, in float32 or wider.

    Where classes are split, every device knows the losses, and the first one speaks for all.
    """
    tokens, features = blocking.block_size or _ACCELERATOR_BLOCK, batch.layer.weights.shape[0]
    losses, gradients = lax.platform_dependent(
        batch,
        cpu=functools.partial(_sweep_on_cpu, blocking, implementation),
        default=functools.partial(_sweep, blocking, implementation, tokens, features),
    )
    if blocking.axis_name:
        losses = jnp.where(lax.axis_index(blocking.axis_name) == 0, losses, 0)
    return losses, gradients


def _sweep_on_cpu(blocking: Blocking, implementation: Implementation, batch: Batch) -> tuple[Array, Layer]:
    if jax.__version_info__ < (0, 12, 2):  # Inside a loop, a product of bfloat16 into float32 fails to run.
        batch = batch._replace(layer=jax.tree.map(lambda x: x.astype(batch.cotangent.dtype), batch.layer))
    # XLA holds a product in full before it adds it to anything. Taking some features at a time keeps
    # the product for the weights' gradient smaller than the logits.
    widest = max(size if isinstance(size, int) else _CPU_ENTRIES for size in (1, *batch.layer.weights.shape))
    tokens = blocking.block_size or max(_CPU_BLOCK, _CPU_ENTRIES // widest)
    return _sweep(blocking, implementation, tokens, tokens - tokens // 4, batch)


class _Block(NamedTuple):
    """Blocks have one size, so the last may overlap the one before. `fresh` is False where it does."""

    start: Array
    fresh: Array

    def of(self, x: Array, axis: int = 0) -> Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.fresh.size, axis)

    def add(self, total: Array, part: Array, axis: int = 0) -> Array:
        return lax.dynamic_update_slice_in_dim(total, self.of(total, axis) + part, self.start, axis)


def _scan_blocks(length: int, largest: int, step: Callable[[_Block, Tree], Tree], state: Tree) -> Tree:
    if length == 0:
        return state
    count = (length + largest - 1) // largest
    size = jax.core.min_dim((length + count - 1) // count, length)

    def visit(state: Tree, done: Array) -> tuple[Tree, None]:
        start = jnp.minimum(done, length - size)
        return step(_Block(start, start + jnp.arange(size) >= done), state), None

    # Where JAX differentiates the loop itself, the checkpoint keeps it from saving every block's logits.
    return lax.scan(jax.checkpoint(visit, prevent_cse=False), state, size * jnp.arange(count))[0]


def _sweep(
    blocking: Blocking, implementation: Implementation, most_tokens: int, most_features: int, batch: Batch
) -> tuple[Array, Layer]:
    (hidden, weights, bias), labels, options, cotangent = batch
    shape, tokens, (features, classes) = cotangent.shape, cotangent.size, weights.shape
    hidden = hidden.reshape(tokens, features)
    labels, cotangent = jax.tree.map(lambda x: x.reshape(tokens, 1), (labels, cotangent))
    options = jax.tree.map(lambda x: x.reshape(1, 1), options)
    first_class = classes * lax.axis_index(blocking.axis_name) if blocking.axis_name else 0
    if jax.core.min_dim(tokens, most_tokens) == tokens:  # One block has nothing to add to.
        most_features = features
    wide = cotangent.dtype
    product = functools.partial(jnp.matmul, preferred_element_type=wide)
    # The logits' gradient enters products in their own type, where a mean's factor would underflow float16.
    unit = _largest_magnitude(cotangent) if hidden.dtype == jnp.float16 else 1
    # A CPU multiplies bfloat16 at twice the speed if neither operand is transposed, which is worth a copy.
    keeps_both = weights.dtype == jnp.bfloat16
    # Tied weights enter the loop as they are stored. XLA folds a transpose into a product only inside it.
    flipped, as_stored = weights.T, jnp.transpose if blocking.is_tied else jnp.asarray

    def visit(block: _Block, state: tuple[Array, Layer]) -> tuple[Array, Layer]:
        losses, (d_hidden, d_weights, d_bias) = state
        label, counted, _ = jax.tree.map(block.of, labels)
        counted = block.fresh[:, None] if counted is None else block.fresh[:, None] & counted
        own = jnp.where(counted, block.of(hidden), 0)
        x = product(own, flipped.T if blocking.is_tied and not keeps_both else weights)
        # Without the barrier, XLA would keep the logits both with and without the bias.
        logits = Logits(x if bias is None else lax.optimization_barrier(x + bias.astype(wide)[None]))
        loss, summary = cross_entropy_rows.value_and_summary(
            Rows((1,), blocking.axis_name, implementation),
            logits,
            Indices(jnp.where(counted, label, 0), counted),
            options,
        )
        operands = logits, Indices(label - first_class, counted), options, summary
        in_place = Rows((1,), implementation="xla")  # Unlike a kernel, XLA writes over the logits.
        d_logits = cross_entropy_rows.pull_back(in_place, operands, block.of(cotangent) / unit, own.dtype)

        def add_features(part: _Block, total: Array) -> Array:
            inputs = jnp.where(part.fresh[:, None], part.of(own.T), 0)
            if blocking.is_tied:
                return part.add(total, unit * product(d_logits.T, inputs.T), axis=1)
            return part.add(total, unit * product(inputs, d_logits))

        if d_hidden is not None:
            has_flipped = keeps_both or blocking.is_tied
            part = product(d_logits, flipped) if has_flipped else product(weights, d_logits.T).T
            d_hidden = block.add(d_hidden, unit * part)
        if d_weights is not None:
            d_weights = _scan_blocks(features, most_features, add_features, d_weights)
        if d_bias is not None:
            d_bias += unit * d_logits.sum(0, wide)
        return block.add(losses, loss), Layer(d_hidden, d_weights, d_bias)

    zeros = (
        jnp.zeros_like(x, wide) if wanted else None
        for x, wanted in zip((hidden, as_stored(weights), bias), blocking.wanted, strict=True)
    )
    losses, gradients = _scan_blocks(tokens, most_tokens, visit, (jnp.zeros_like(cotangent), Layer(*zeros)))
    if blocking.wanted.hidden:
        gradients = gradients._replace(hidden=gradients.hidden.reshape(*shape, features))
    if blocking.wanted.weights:
        gradients = gradients._replace(weights=as_stored(gradients.weights))
    return losses.reshape(shape), gradients


def _largest_magnitude(x: Array) -> Array:
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), where=jnp.isfinite(x), initial=0)
    return jnp.where(largest == 0, 1, largest)

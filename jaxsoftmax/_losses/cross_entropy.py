"""The cross-entropy between labels and the softmax of logits."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._arguments import ArrayInput, Axis, AxisName, RowOptions, fits, without_axes
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._losses.arguments import LossArguments
from jaxsoftmax._losses.cross_entropy_formulas import Indices, Labels, Options, cross_entropy_rows
from jaxsoftmax._rows import Rows, working_dtype

_CHECK = LossArguments("cross_entropy")


def cross_entropy(
    logits: ArrayInput,
    labels: ArrayInput,
    axis: Axis = -1,
    where: ArrayInput | None = None,
    *,
    ignore_index: int | Array | None = None,
    label_smoothing: ArrayInput = 0.0,
    z_loss: ArrayInput = 0.0,
    soft_cap: ArrayInput | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`-log_softmax(logits)[label]` for each row, or with soft targets `-sum(labels * log_softmax(logits))`.

    A row in which `where` keeps nothing has loss 0 and gradient 0, whatever it holds. In any other, a
    label on a masked or `-inf` class gives `+inf`, with gradient 0, and an index outside the classes,
    negative too, gives NaN. `label_smoothing`, `z_loss` and `soft_cap` may be traced, and one per row.

    Args:
        logits: Unnormalised log-probabilities.
        labels: Integer class indices, shaped like `logits` without `axis`, or targets of any type shaped
            like `logits`. Several axes are indexed as if flattened in the order that `axis` lists them.
        axis: The axis, or axes, of the classes.
        where: True for the classes to keep or, if it is shaped like the result, for the rows. A shape
            that could mean either is an error.
        ignore_index: An integer label whose rows have loss 0 and gradient 0, whatever they hold.
        label_smoothing: The fraction of each target that is spread evenly over the kept classes.
        z_loss: Adds `z_loss * logsumexp(logits)**2`.
        soft_cap: First replaces each finite logit `x` with `soft_cap * tanh(x / soft_cap)`.
        axis_name: The mapped axis, if any, over which classes are split. Indices count all the classes.
        implementation: "xla" for plain JAX, "kernel" for this platform's kernel, None for the faster.

    Returns:
        One loss per row, in float32 or wider.

    Examples:
        >>> cross_entropy([[0.0, 0.0], [1.0, 2.0]], [1, -100], ignore_index=-100)
        Array([0.6931472, 0.       ], dtype=float32)
    """
    check = _CHECK
    return _compiled(
        check.row_options(axis, axis_name, implementation),
        check.array("logits", logits),
        check.array("labels", labels),
        check.optional_array("where", where),
        check.ignore_index(ignore_index),
        check.options(label_smoothing, z_loss, soft_cap),
    )


@inlined_jit(static_argnums=0)
def _compiled(
    row_options: RowOptions,
    x: Array,
    labels: Array,
    where: Array | None,
    ignore_index: Array | None,
    options: Options,
) -> Array:
    if where is not None:
        where = _placed_mask(_CHECK.booleans("where", where), x.shape, _CHECK.rows(x.ndim, row_options).axes)
    rows, logits = _CHECK.logits("logits", x, row_options, where)
    shape = logits.x.shape
    targets: Labels
    is_one_hot = labels.shape == x.shape and labels.shape != without_axes(shape, rows.axes)
    if is_one_hot or jnp.issubdtype(labels.dtype, jnp.floating):
        targets = _soft_targets(labels, x.shape, len(shape), ignore_index)
    else:
        targets = _indices(labels, shape, rows, row_options.axis, ignore_index)
    given = _CHECK.option_arrays(options, working_dtype(logits.x.dtype))
    options = Options(**{name: _CHECK.per_row(name, value, shape, rows) for name, value in given.items()})
    return cross_entropy_rows(rows, logits, targets, options)


def _placed_mask(where: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """A mask of rows gets the classes' axes, as in optax. Any other is left to broadcast."""
    batch = without_axes(shape, axes)
    if not fits(where.shape, batch):
        return where
    of_rows = jnp.expand_dims(jnp.expand_dims(where, range(len(batch) - where.ndim)), axes)
    of_classes = (1,) * (len(shape) - where.ndim) + where.shape
    if fits(where.shape, shape) and of_classes != of_rows.shape:
        leading = len(batch) - where.ndim
        given = [axis for axis in range(len(shape)) if axis not in axes][leading:]
        for_rows = ", ".join(":" if axis in given else "None" for axis in range(len(shape)))
        for_classes = ", ".join(["None"] * (len(shape) - where.ndim) + [":"] * where.ndim)
        raise _CHECK.invalid(
            "where",
            f"has shape {where.shape}, which could mask rows or classes of `logits` of shape {shape}; "
            f"write `where[{for_rows}]` for rows or `where[{for_classes}]` for classes",
        )
    return of_rows


def _soft_targets(labels: Array, shape: tuple[int, ...], rank: int, ignore_index: Array | None) -> Array:
    if labels.shape != shape:
        problem = (
            f"has shape {labels.shape}, but float labels are soft targets, shaped like `logits`: {shape}"
        )
        raise _CHECK.invalid("labels", problem)
    if ignore_index is not None:
        raise _CHECK.invalid(
            "ignore_index", f"needs class indices, but `labels` holds targets of shape {shape}"
        )
    return jnp.expand_dims(_CHECK.floats("labels", labels), range(rank - len(shape)))


def _indices(
    labels: Array, shape: tuple[int, ...], rows: Rows, axis: Axis, ignore_index: Array | None
) -> Indices:
    classes = math.prod(shape[a] for a in rows.axes)
    indices = _CHECK.indices(labels, without_axes(shape, rows.axes), classes, rows.axis_name, ignore_index)
    indices = jax.tree.map(lambda x: jnp.expand_dims(x, rows.axes), indices)
    if len(rows.axes) < 2:
        return indices
    # Neither the order in which the axes are listed nor how they are sharded shows in `Row.index`.
    row_shape = [size if a in rows.axes else 1 for a, size in enumerate(shape)]
    numbering = lax.axis_index(rows.axis_name) if rows.axis_name else jnp.int32(0)
    for a in axis if isinstance(axis, tuple) else rows.axes:
        numbering = numbering * shape[a] + lax.broadcasted_iota(jnp.int32, row_shape, a % len(shape))
    return indices._replace(numbering=numbering)

"""Softmax, log-softmax and their derivatives."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxsoftmax._arguments import Arguments, ArrayInput, Axis, AxisName, RowOptions
from jaxsoftmax._core.derivatives import with_derivative
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._rows import Distribution, Logits, Row, Rows, working_dtype
from jaxsoftmax._rows.distribution import finite, inverse_temperature, nan_where

_SOFTMAX, _LOG_SOFTMAX, _MASKED_SOFTMAX = map(Arguments, ("softmax", "log_softmax", "masked_softmax"))


def softmax(
    x: ArrayInput,
    axis: Axis = -1,
    where: ArrayInput | None = None,
    *,
    temperature: ArrayInput = 1.0,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """Turns logits into probabilities: `exp(x / temperature)`, scaled so that each row sums to 1.

    A row with nothing kept, or only `-inf`, gives zeros. A kept NaN or `+inf` makes its row NaN.

    Args:
        x: The logits. Integers and booleans become the default float.
        axis: The axis, or axes, that form a row. None means all of them.
        where: True for the entries to keep. The others get probability 0 and affect nothing.
        temperature: A number, or one per row. At 0 the maxima share the probability equally.
        axis_name: The mapped axis, if any, over which rows are split.
        implementation: "xla" for plain JAX, "kernel" for this platform's kernel, None for the faster.

    Returns:
        Probabilities, with the shape and float type of `x`.

    Examples:
        >>> softmax([1000.0, 1000.0, 0.0])
        Array([0.5, 0.5, 0. ], dtype=float32)
    """
    return _call(_SOFTMAX, softmax_rows, x, axis, where, temperature, axis_name, implementation)


def log_softmax(
    x: ArrayInput,
    axis: Axis = -1,
    where: ArrayInput | None = None,
    *,
    temperature: ArrayInput = 1.0,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The logarithm of `softmax`, accurate both far below zero and very near it.

    Masked entries, and all of a row with nothing kept, are `-inf`. The arguments are `softmax`'s.

    Examples:
        >>> log_softmax([0.0, -20.0])
        Array([-2.0611537e-09, -2.0000000e+01], dtype=float32)
    """
    return _call(_LOG_SOFTMAX, log_softmax_rows, x, axis, where, temperature, axis_name, implementation)


def masked_softmax(
    x: ArrayInput,
    mask: ArrayInput,
    axis: Axis = -1,
    *,
    temperature: ArrayInput = 1.0,
    implementation: Implementation = None,
) -> Array:
    """`softmax` over the entries that `mask` keeps.

    Args:
        x: The logits.
        mask: Booleans, or numbers as in Keras: integers above 0 and floats above 0.5 are kept. A
            negative or NaN entry means an additive mask was passed by mistake, and makes its row NaN.
        axis: The axis, or axes, that form a row.
        temperature: A number, or one per row.
        implementation: "xla" for plain JAX, "kernel" for this platform's kernel, None for the faster.

    Examples:
        >>> masked_softmax([1.0, 1.0, float("nan")], [1, 1, 0])
        Array([0.5, 0.5, 0. ], dtype=float32)
    """
    check = _MASKED_SOFTMAX
    x, mask = check.array("x", x), check.array("mask", mask)
    return _masked_softmax(
        x, mask, check.temperature(temperature), check.row_options(axis, None, implementation)
    )


def _call(
    check: Arguments,
    operation: Callable[[Rows, Logits], Array],
    x: ArrayInput,
    axis: Axis,
    where: ArrayInput | None,
    temperature: ArrayInput,
    axis_name: AxisName,
    implementation: Implementation,
) -> Array:
    arrays = check.array("x", x), check.optional_array("where", where), check.temperature(temperature)
    return _compiled(check, operation, check.row_options(axis, axis_name, implementation), *arrays)


@inlined_jit(static_argnums=(0, 1, 2))
def _compiled(
    check: Arguments,
    operation: Callable[[Rows, Logits], Array],
    options: RowOptions,
    x: Array,
    where: Array | None,
    temperature: Array | None,
) -> Array:
    return operation(*check.logits("x", x, options, where, temperature))


@inlined_jit(static_argnums=3)
def _masked_softmax(x: Array, mask: Array, temperature: Array | None, options: RowOptions) -> Array:
    check = _MASKED_SOFTMAX
    x, mask = check.align(x=check.floats("x", x), mask=jnp.asarray(mask))
    if mask.dtype == jnp.bool_:
        return softmax_rows(*check.logits("x", x, options, mask, temperature))
    mask = check.floats("mask", mask)
    rows, logits = check.logits("x", x, options, None, temperature)
    # A row whose mask is invalid keeps everything, at a temperature of NaN.
    invalid = ~jnp.all(mask >= 0, rows.axes, keepdims=True)
    given = jnp.ones((), working_dtype(x.dtype)) if logits.temperature is None else logits.temperature
    return softmax_rows(rows, Logits(x, (mask > 0.5) | invalid, nan_where(invalid, given)))


def _softmax(row: Row, logits: Logits) -> Array:
    return Distribution(row, logits).probabilities


def _log_softmax(row: Row, logits: Logits) -> Array:
    return Distribution(row, logits).log_probabilities


def _centred(row: Row, probabilities: Array, values: Array) -> Array:
    """`values` minus their mean. The second round recovers what the first lost to cancellation."""
    values = values - row.sum(probabilities * values)
    return values - row.sum(probabilities * values)


def _cooled(values: Array, temperature: Array | None) -> Array:
    """The chain rule's factor of `1 / temperature`, which is 0 in the limit of no temperature."""
    if temperature is None:
        return values
    scale, frozen = inverse_temperature(temperature)
    return values * jnp.where(frozen, 0, scale)


def _softmax_jacobian(row: Row, probabilities: Array, temperature: Array | None, vector: Array) -> Array:
    """Multiplies by the Jacobian, which is symmetric and so serves both modes."""
    live = probabilities != 0
    centred = _centred(row, probabilities, jnp.where(live, vector, 0))
    return jnp.where(live, _cooled(probabilities * centred, temperature), 0)


def _softmax_jacobian_from_logits(row: Row, logits: Logits, vector: Array) -> Array:
    return _softmax_jacobian(row, _softmax(row, logits), logits.temperature, vector)


def _log_softmax_tangent(row: Row, logits: Logits, tangent: Array) -> Array:
    p = Distribution(row, logits)
    centred = _centred(row, p.probabilities, jnp.where(p.present, tangent, 0))
    return jnp.where(p.live(p.total), _cooled(centred, logits.temperature), 0)


def _log_softmax_cotangent(row: Row, logits: Logits, cotangent: Array) -> Array:
    """`g - p * sum(g)`, arranged so that a maximum's `1 - p` comes from `excess`, uncancelled."""
    p = Distribution(row, logits)
    g = jnp.where(p.present, cotangent, 0)
    at_peaks, elsewhere = row.sum(jnp.where(p.is_peak, g, 0)), row.sum(jnp.where(p.is_peak, 0, g))
    scale = 1 / (1 + p.excess)
    result = (g - p.weights * at_peaks) * scale + (g * (p.excess * scale) - p.weights * (elsewhere * scale))
    return jnp.where(p.live(p.excess), _cooled(result, logits.temperature), 0)


def _finite_shifted(row: Row, logits: Logits) -> Array:
    return finite(Distribution(row, logits).shifted)


def _tangent_of_x(rows: Rows, logits: Logits, tangent: Logits) -> Array:
    """The change in `x` alone that has the same effect as the changes in `x` and the temperature."""
    if tangent.temperature is None:
        return tangent.x
    dtype = working_dtype(logits.x.dtype)
    heat = rows.map(_finite_shifted, logits, dtype=dtype) * -tangent.temperature
    return heat if tangent.x is None else heat + tangent.x.astype(dtype)


def _serves_derivative(dtype: DTypeLike) -> bool:
    """Whether probabilities of this type are fine enough to differentiate from, without their logits."""
    return dtype == working_dtype(dtype)


def softmax_derivative(rows: Rows, y: Array, operands: tuple[Logits], tangents: tuple[Logits]) -> Array:
    (logits,), vector = operands, _tangent_of_x(rows, *operands, *tangents)
    if not _serves_derivative(y.dtype):
        jacobian = _softmax_jacobian_from_logits
        return rows.linear(jacobian, jacobian, logits, vector, dtype=y.dtype)
    return rows.linear(_softmax_jacobian, _softmax_jacobian, y, logits.temperature, vector, dtype=y.dtype)


def _log_softmax_derivative(rows: Rows, y: Array, operands: tuple[Logits], tangents: tuple[Logits]) -> Array:
    vector = _tangent_of_x(rows, *operands, *tangents)
    return rows.linear(_log_softmax_tangent, _log_softmax_cotangent, *operands, vector, dtype=y.dtype)


def _softmax_value(rows: Rows, logits: Logits) -> Array:
    dtype = logits.x.dtype
    return rows.map(_softmax, logits, dtype=dtype, donates_first=_serves_derivative(dtype))


softmax_rows = with_derivative(_softmax_value, softmax_derivative)
log_softmax_rows = with_derivative(
    lambda rows, logits: rows.map(_log_softmax, logits, dtype=logits.x.dtype), _log_softmax_derivative
)

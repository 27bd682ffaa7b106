"""A replacement for `keras.layers.Softmax`, for Keras 3 on its JAX back end."""

from typing import Any

import keras
from jax import Array

from jaxsoftmax._arguments import Arguments, Axis, RowOptions
from jaxsoftmax._softmax import masked_softmax, softmax

__all__ = ["Softmax"]

_CHECK = Arguments("jaxsoftmax.keras.Softmax")


# Saved models hold this name and the `axis` setting, so neither may ever change.
@keras.saving.register_keras_serializable(package="jaxsoftmax", name="Softmax")
class Softmax(keras.layers.Softmax):
    """Turns logits into probabilities, at any magnitude and with no finite stand-in for masked entries.

    Args:
        axis: The axis, or a list of axes, that form a row.
        **kwargs: The options of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        inputs: The logits.
        mask: Booleans or 0/1 numbers that broadcast to `inputs`, as in `jaxsoftmax.masked_softmax`.

    Examples:
        >>> Softmax()(keras.ops.array([-2e9, 0.0]), mask=keras.ops.array([True, False]))
        Array([1., 0.], dtype=float32)
    """

    def __init__(self, axis: Axis = -1, **kwargs: Any):
        if (backend := keras.backend.backend()) != "jax":
            raise RuntimeError(
                f"{_CHECK.function} needs Keras's JAX back end, but this is {backend!r}. Set the environment "
                "variable KERAS_BACKEND=jax before importing keras, or use keras.layers.Softmax."
            )
        axes = _CHECK.axis(axis)
        super().__init__(list(axes) if isinstance(axes, tuple) else axes, **kwargs)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        _CHECK.rows(len(input_shape), RowOptions(self.axis))
        return input_shape

    def call(self, inputs: Array, mask: Array | None = None) -> Array:
        inputs = _CHECK.array("inputs", inputs)
        self.compute_output_shape(inputs.shape)
        if mask is None:
            return softmax(inputs, self.axis)
        mask = _CHECK.array("mask", mask)
        _CHECK.broadcasts_to("mask", mask, inputs.shape, "the shape of `inputs`")
        return masked_softmax(inputs, mask, self.axis)

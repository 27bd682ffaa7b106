"""`tf.nn`, and the Keras layer for what `tf.nn` lacks: masks and lists of axes."""

import os
import sys
from typing import Any

from ..._case import Axis
from ..._formats import DTYPES
from ..arrays import require_module
from ..target import Target
from .keras_target import softmax_layer


def build() -> Target:
    # TensorFlow imports JAX, where it can, for a converter that we never use. This is a worker, so
    # hiding JAX affects nobody else.
    sys.modules.setdefault("jax", None)  # type: ignore[arg-type]
    os.environ["KERAS_BACKEND"] = "tensorflow"
    tf = require_module("tensorflow")

    def softmax(x: Any, axis: Axis) -> Any:
        return softmax_layer(x, axis=axis) if isinstance(axis, tuple) else tf.nn.softmax(x, axis)

    def cross_entropy(x: Any, labels: Any, axis: int) -> Any:
        classes_last = tf.experimental.numpy.moveaxis(x, axis, -1)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, classes_last)

    return Target(
        softmax=softmax,
        masked_softmax=softmax_layer,
        log_softmax=tf.nn.log_softmax,
        logsumexp=tf.reduce_logsumexp,
        cross_entropy=cross_entropy,
        sample=lambda logits, seed: tf.random.stateless_categorical(logits, 1, [seed, 0])[:, 0],
        gradients="autodiff",
        dtypes=tuple(DTYPES),
        array="tensorflow",
        axis=True,
        joint_axes=("softmax", "logsumexp", "masked_softmax"),
    )

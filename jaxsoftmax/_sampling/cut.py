"""The kept classes of a row, as three numbers."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._rows import Distribution, Logits, Row

MOST_CLASSES = np.iinfo(np.int32).max


class Cut(NamedTuple):
    """Each filter keeps a prefix of the classes in order of falling logit, then of rising index."""

    top: Array
    """The row's maximum, or 0 if it has no distribution."""
    threshold: Array
    """Classes above it are kept. It is +inf if the row has no distribution."""
    last_tie: Array
    """Classes at the threshold are kept up to this index."""

    def keeps(self, x: Array, index: Array) -> Array:
        return (x > self.threshold) | ((x == self.threshold) & (x < jnp.inf) & (index <= self.last_tie))

    def weights(self, row: Row, logits: Logits, index: Array) -> Array:
        p = Distribution(row, logits, self.top)
        return jnp.where(self.keeps(p.x, index), p.weights, 0)


def uncut(row: Row, logits: Logits) -> tuple[Array, Array]:
    """The `top` and `threshold` that keep every class."""
    x = Distribution(row, logits).x
    top = row.max(jnp.where(jnp.isnan(x), jnp.inf, x))
    usable, infinity = jnp.isfinite(top), jnp.asarray(jnp.inf, top.dtype)
    return jnp.where(usable, top, 0), jnp.where(usable, -infinity, infinity)

"""Groups classes into the blocks that a draw chooses among."""

import jax.numpy as jnp
from jax import Array

BLOCK = 64


def in_blocks(values: Array) -> Array:
    """Pads the last axis with zeros, and cuts it in two: the block, and the place in it."""
    *batch, length = values.shape
    count = -(-length // BLOCK)
    padded = jnp.pad(values, [(0, 0)] * len(batch) + [(0, count * BLOCK - length)])
    return padded.reshape(*batch, count, BLOCK)

"""Random numbers for formulas: element-wise functions of a seed and two counters.

`jax.random` cannot run inside a kernel, discards half of each Threefry block, and on a CPU loops over
the rounds with whole arrays. This is the same generator without those costs.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA

Words = tuple[Array, Array]


def seed_of(key: Array) -> Array:
    """Two int32 words. Those of JAX's default key serve as they are, and longer keys are hashed down to two.

    Not by `jax.random.bits`, which under `vmap` draws for all `rbg` keys from the first.
    """
    words = jax.random.key_data(key).view(jnp.int32)
    if words.ndim != 1:
        raise ValueError("a batch of keys")
    if jax.debug_key_reuse.value:
        jax.random.bits(key)  # Marks the key as used. Nothing reads the bits, so they are never made.
    while len(words) != 2:
        words = jnp.pad(words, (0, max(4 - len(words), 0)))
        words = jnp.append(jnp.stack(threefry((words[0], words[1]), (words[2], words[3]))), words[4:])
    return words


def threefry(seed: Words, counter: Words) -> Words:
    """Threefry-2x32 with 20 rounds, on int32."""
    keys = [*seed, seed[0] ^ seed[1] ^ _KEY_PARITY]
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            a = a + b
            b = a ^ (b << bits | _shift_right(b, 32 - bits))
        a, b = a + keys[(group + 1) % 3], b + (keys[(group + 2) % 3] + (group + 1))
    return a, b


def exponential(seed: Words, counter: Words, dtype: DTypeLike) -> Array:
    """A standard exponential variate, from 62 random bits (124 in float64). `counter[1]` is not negative.

    Its negated logarithm is a Gumbel variate. Values near 0, which let a rare class win, keep all the bits.
    """
    words = list(threefry(seed, counter))
    if dtype == jnp.float64:
        words += threefry(seed, (counter[0], ~counter[1]))
    uniform = jnp.asarray(0.5, dtype)
    for word in words:
        uniform = (uniform + _shift_right(word, 1).astype(dtype)) * 2.0**-31
    return -jnp.log1p(-jnp.minimum(uniform, 1 - jnp.finfo(dtype).epsneg))  # Rounding can reach 1.


def _shift_right(word: Array, bits: int) -> Array:
    return lax.shift_right_logical(word, np.int32(bits))

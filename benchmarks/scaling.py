"""What ten times the input costs, once it is out of cache."""

import functools
from typing import Any

import jax
import numpy as np

import jaxsoftmax
from benchmarks.timing import scratch_bytes, seconds

GROWTH = {
    "more short rows": ((100_000, 100), (1_000_000, 100)),
    "more long rows": ((200, 50_257), (2000, 50_257)),
    "one longer row": ((1, 10**7), (1, 10**8)),
}
FUNCTIONS: dict[str, Any] = {
    "softmax": jaxsoftmax.softmax,
    "logsumexp": functools.partial(jaxsoftmax.logsumexp, axis=-1),
    "cross_entropy gradient": jax.grad(lambda x: jaxsoftmax.cross_entropy(x, 0).sum()),
}


def normal(*shape: int) -> jax.Array:
    return jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))


def growth() -> None:
    print("| 10^7 to 10^8 entries | function | time | scratch at 10^8, of the input |\n|---|---|---|---|")
    for name, shapes in GROWTH.items():
        arrays = [normal(*shape) for shape in shapes]
        for label, function in FUNCTIONS.items():
            # Without a larger array in between, the smaller one would be found in the last-level cache.
            small, large = seconds([functools.partial(jax.jit(function), x) for x in arrays], budget=1e-3)
            share = scratch_bytes(function, arrays[1]) / arrays[1].nbytes
            print(f"| {name} | {label} | {large / small:.1f}x | {share:.2%} |", flush=True)


if __name__ == "__main__":
    growth()

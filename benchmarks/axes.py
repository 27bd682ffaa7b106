"""The core functions along other axes than the last, against jitted `jax.nn`."""

import functools

import jax

import jaxsoftmax
from benchmarks.scaling import normal
from benchmarks.timing import seconds, summary

CASES = [
    ("two classes for each pixel", (8, 2, 224, 224), 1),
    ("19 classes for each pixel", (2, 19, 256, 512), 1),
    ("a few experts", (6, 4000, 32), 0),
    ("small blocks", (20_000, 3, 20), 1),
    ("points with three channels", (4, 100_000, 3), 1),
    ("pooling over a sequence", (64, 512, 12), 1),
    ("pixels of each channel", (16, 56, 56, 24), (1, 2)),
    ("axes that are apart", (32, 64, 196), (0, 2)),
]


def main() -> None:
    names, ratios = ("softmax", "log_softmax", "logsumexp"), []
    print(f"| case | shape | axis | {' | '.join(names)} |\n|{'---|' * 6}")
    for title, shape, axis in CASES:
        x, row = normal(*shape), []
        for name in names:
            pair = (jax.jit(functools.partial(getattr(nn, name), axis=axis)) for nn in (jax.nn, jaxsoftmax))
            stock, ours = seconds([functools.partial(function, x) for function in pair])
            row.append(stock / ours)
        ratios += row
        cells = [title, " x ".join(map(str, shape)), str(axis), *(f"{ratio:.1f}" for ratio in row)]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{summary(ratios)}")


if __name__ == "__main__":
    main()

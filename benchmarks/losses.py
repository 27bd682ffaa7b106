"""The losses against optax and the usual `jax.nn` formulas. Run as `python -m benchmarks.losses`.

Every figure is for the value and the gradient together.
"""

import argparse
import functools
import importlib.util
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxsoftmax
from benchmarks import stock
from benchmarks.core import SHAPES, Shape, drawn_shapes
from benchmarks.timing import scratch_bytes, seconds, summary

LINEAR_SHAPES = [
    (2048, 768, 50_257),
    (4096, 256, 8000),
    (300, 1024, 32_000),
    (256, 64, 1000),
    (4000, 512, 20),
]
SEGMENT_SHAPES = [
    ((10_000,), 1000),
    ((1_000_000,), 10_000),
    ((1_000_000,), 10),
    ((100_000, 8), 20_000),
    ((30_000, 128), 500),
]

_rng = np.random.default_rng(0)


def normal(*shape: int, scale: float = 3, dtype: Any = jnp.float32) -> Array:
    return jnp.asarray(scale * _rng.standard_normal(shape, np.float32), dtype)


def indices(count: int, limit: int) -> Array:
    return jnp.asarray(_rng.integers(0, limit, count, np.int32))


def step(loss: Callable[..., Array], argnums: Any = 0) -> Callable[..., Any]:
    return jax.jit(jax.value_and_grad(lambda *arguments: loss(*arguments).mean(), argnums))


def race(
    steps: Iterable[Callable[..., Any]], arguments: Sequence[Array], *others: Callable[[], Any]
) -> list[float]:
    return seconds([*(functools.partial(s, *arguments) for s in steps), *others])


def report(name: str, rows: Iterable[tuple[Any, list[float]]], rivals: Sequence[str]) -> None:
    """Each row has a label and times, ours first."""
    print(f"\n{name}: our time, and our speed relative to {' and '.join(rivals)}")
    ratios = []
    for label, (ours, *others) in rows:
        ratios.append([other / ours for other in others])
        print(f"  {label!s:28}{ours * 1e3:10.3f} ms", *(f"{ratio:7.2f}x" for ratio in ratios[-1]), flush=True)
    for rival, column in zip(rivals, zip(*ratios, strict=True), strict=True):
        print(f"  {rival}: {summary(column)}")


def torch_step(logits: Array, labels: Array) -> Callable[[], Any]:
    import torch

    x, y = torch.tensor(np.asarray(logits), requires_grad=True), torch.tensor(np.asarray(labels)).long()
    return lambda: torch.autograd.grad(torch.nn.functional.cross_entropy(x, y), x)


def cross_entropy(shapes: Sequence[Shape]) -> None:
    with_torch = jax.default_backend() == "cpu" and importlib.util.find_spec("torch") is not None
    steps = [step(jaxsoftmax.cross_entropy), step(optax.softmax_cross_entropy_with_integer_labels)]

    def times(shape: Shape) -> list[float]:
        arguments = normal(*shape), indices(*shape)
        return race(steps, arguments, *([torch_step(*arguments)] if with_torch else []))

    report("cross_entropy", ((s, times(s)) for s in shapes), ["optax", "PyTorch"][: 1 + with_torch])


def soft_targets(shapes: Sequence[Shape]) -> None:
    steps = [step(jaxsoftmax.cross_entropy), step(optax.softmax_cross_entropy)]
    rows = ((s, race(steps, [normal(*s), jax.nn.softmax(normal(*s))])) for s in shapes)
    report("cross_entropy with soft targets", rows, ["optax"])


def entropy(shapes: Sequence[Shape]) -> None:
    steps = [step(jaxsoftmax.entropy), step(stock.entropy)]
    report("entropy", ((s, race(steps, [normal(*s)])) for s in shapes), ["jax.nn"])


def kl_divergence(shapes: Sequence[Shape]) -> None:
    steps = [step(jaxsoftmax.kl_divergence, (0, 1)), step(stock.kl_divergence, (0, 1))]
    report("kl_divergence", ((s, race(steps, [normal(*s), normal(*s)])) for s in shapes), ["jax.nn"])


def linear(_: Sequence[Shape]) -> None:
    def unfused(hidden: Array, weights: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ weights, labels)

    def arguments(tokens: int, features: int, classes: int) -> list[Array]:
        return [
            normal(tokens, features, scale=1),
            normal(features, classes, scale=0.05),
            indices(tokens, classes),
        ]

    steps = [step(jaxsoftmax.linear_cross_entropy, (0, 1)), step(unfused, (0, 1))]

    def times(shape: tuple[int, int, int]) -> list[float]:
        # XLA frees a call's scratch while the next call runs. With several calls in a turn, each side pays
        # for its own.
        given = arguments(*shape)
        return seconds([functools.partial(s, *given) for s in steps], budget=0.2 + math.prod(shape) / 5e9)

    report("linear_cross_entropy", ((s, times(s)) for s in LINEAR_SHAPES), ["optax"])
    for tokens in (2048, 8192, 32_768):
        types = [((tokens, 768), jnp.float32), ((768, 50_257), jnp.float32), ((tokens,), jnp.int32)]
        ours, theirs = (scratch_bytes(s, *(jax.ShapeDtypeStruct(*t) for t in types)) for s in steps)
        print(f"  scratch at {tokens} x 768 x 50257: {ours / 1e6:.0f} MB against {theirs / 1e6:.0f} MB")


def segments(_: Sequence[Shape]) -> None:
    def times(function: Callable[..., Array], shape: tuple[int, ...], count: int) -> list[float]:
        x, ids = normal(*shape), indices(shape[0], count)

        def with_gradient(f: Callable[..., Array]) -> Callable[..., Any]:
            def both(x: Array, ids: Array, cotangent: Array) -> Any:
                y, pull_back = jax.vjp(lambda x: f(x, ids, count), x)
                return y, pull_back(cotangent)

            return jax.jit(both)

        steps = map(with_gradient, [function, getattr(stock, function.__name__)])
        return race(steps, [x, ids, jnp.cos(function(x, ids, count))])

    for function in (jaxsoftmax.segment_softmax, jaxsoftmax.segment_logsumexp):
        report(function.__name__, ((s, times(function, *s)) for s in SEGMENT_SHAPES), ["the recipe"])


SECTIONS = {f.__name__: f for f in (cross_entropy, soft_targets, entropy, kl_divergence, linear, segments)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS, nargs="+", default=list(SECTIONS))
    parser.add_argument("--seed", type=int, help="draw 14 shapes at random instead of using the fixed ones")
    options = parser.parse_args()
    shapes = SHAPES if options.seed is None else drawn_shapes(len(SHAPES), options.seed)
    for name in options.only:
        SECTIONS[name](shapes)


if __name__ == "__main__":
    main()

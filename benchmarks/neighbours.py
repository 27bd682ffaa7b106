"""Softmax among the operations that surround it in models, with nothing changed but the import."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxsoftmax
from benchmarks.scaling import normal
from benchmarks.timing import seconds

Pattern = Callable[..., Any]
"""Takes `jax.nn` or `jaxsoftmax`, then arrays."""


def causal(q: Array) -> Array:
    return jnp.tri(q.shape[-2], dtype=bool)


def classifier_loss(nn: Any, hidden: Array, weights: Array, bias: Array) -> Array:
    return -nn.log_softmax(hidden @ weights + bias)[:, 0].mean()


def attention_loss(nn: Any, q: Array) -> Array:
    return jnp.square(nn.softmax(q @ q.mT / 8) @ q).sum()


ON_LOGITS: dict[str, Pattern] = {
    "softmax(x / 0.7)": lambda nn, x, h, w, b: nn.softmax(x / 0.7),
    "log_softmax(where(b > 0, x + b, -1e9))": lambda nn, x, h, w, b: nn.log_softmax(
        jnp.where(b > 0, x + b, -1e9)
    ),
    "logsumexp(x[:, :1] + b)": lambda nn, x, h, w, b: nn.logsumexp(x[:, :1] + b, -1),
    "softmax(h @ w + b)": lambda nn, x, h, w, b: nn.softmax(h @ w + b),
    "softmax(tanh(x))": lambda nn, x, h, w, b: nn.softmax(jnp.tanh(x)),
    "gradient of log_softmax(h @ w + b)": lambda nn, x, *layer: jax.grad(classifier_loss, (1, 2, 3))(
        nn, *layer
    ),
}
IN_ATTENTION: dict[str, Pattern] = {
    "softmax(s) @ v": lambda nn, q: nn.softmax(q @ q.mT / 8) @ q,
    "its gradient": jax.grad(attention_loss, 1),
    "softmax(where(causal, s, -1e9)) @ v": lambda nn, q: (
        nn.softmax(jnp.where(causal(q), q @ q.mT / 8, -1e9)) @ q
    ),
    "softmax(s, where=causal) @ v": lambda nn, q: nn.softmax(q @ q.mT / 8, where=causal(q)) @ q,
}


def table(title: str, patterns: dict[str, Pattern], inputs: dict[str, Sequence[Array]]) -> None:
    print(f"\n| {title} | {' | '.join(inputs)} |\n|{'---|' * (len(inputs) + 1)}")
    for name, pattern in patterns.items():
        compiled = [jax.jit(functools.partial(pattern, module)) for module in (jax.nn, jaxsoftmax)]
        times = [seconds([functools.partial(f, *arrays) for f in compiled]) for arrays in inputs.values()]
        print(f"| {name} | {' | '.join(f'{stock / ours:.1f}' for stock, ours in times)} |", flush=True)


def main() -> None:
    logits = {
        f"{rows} x {length}": [normal(rows, length), normal(rows, 64), normal(64, length), normal(length)]
        for rows, length in [(256, 10), (20_000, 30), (500, 1000), (3000, 1000), (200, 50_257)]
    }
    table("rows x length", ON_LOGITS, logits)
    heads = {f"{tokens} tokens": [normal(12, tokens, 64)] for tokens in (128, 512, 1024, 2048)}
    table("s = q @ k.T / 8, 12 heads of 64", IN_ATTENTION, heads)


if __name__ == "__main__":
    main()

"""What the GPU benchmark times: each public function, and what it replaces."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxsoftmax as js
from benchmarks import stock as usual

Shape = tuple[int, ...]
Function = Callable[..., Any]

_LARGE = 2**30  # Bytes of logits: twenty times an H100's L2 cache.


class Input(NamedTuple):
    shape: Shape
    dtype: str
    classes: int = 0
    """Integers are drawn from below this."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def draw(self, key: Array) -> Array:
        if self.dtype == "bool":
            return jax.random.bernoulli(key, 0.8, self.shape)
        if self.classes:
            return jax.random.randint(key, self.shape, 0, self.classes, self.dtype)
        return jax.random.normal(key, self.shape, self.dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    ours: Function
    stock: Function
    inputs: tuple[Input, ...]
    torch: Function | None = None
    """Takes the `torch` module and the inputs."""
    sweeps: int = 0
    """How often the first input's bytes must cross the memory bus, where that sets the speed."""
    is_random: bool = False


def _logits(length: int, dtype: str) -> Input:
    return Input((_LARGE // jnp.dtype(dtype).itemsize // length, length), dtype)


def _labels(logits: Input) -> Input:
    return Input(logits.shape[:-1], "int32", logits.shape[-1])


def with_cotangent(function: Function) -> Function:
    def both_ways(x: Array, cotangent: Array) -> tuple[Array, Array]:
        y, backward = jax.vjp(function, x)
        return backward(cotangent)[0], y

    return both_ways


def _with_gradient(loss: Function, argnums: Any = 0) -> Function:
    return lambda *inputs: jax.value_and_grad(lambda *xs: loss(*xs).mean(), argnums)(*inputs)[::-1]


def _optax(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


def _core(name: str, logits: Input, axis: int = -1, with_torch: bool = False, **options: Any) -> Case:
    return Case(
        name if axis == -1 else f"{name}, axis {axis}",
        functools.partial(getattr(js, name), axis=axis, **options),
        functools.partial(getattr(jax.nn, name), axis=axis),
        (logits,),
        (lambda torch, x: getattr(torch, name)(x, axis)) if with_torch else None,
        sweeps=1 if name == "logsumexp" else 2,
    )


def _torch_loss(torch: Any, logits: Any, labels: Any) -> Any:
    return torch.nn.functional.cross_entropy(logits.float(), labels.long())


def _long_rows() -> list[Case]:
    cases = []
    for name in ("softmax", "log_softmax", "logsumexp"):
        for dtype, lengths in [
            ("float32", (32_768, 50_257, 128_256, 262_144)),
            ("bfloat16", (50_257, 151_936, 262_144)),
        ]:
            cases += [_core(name, _logits(length, dtype), with_torch=True) for length in lengths]
    for dtype in ("float32", "bfloat16"):
        for x in (_logits(50_257, dtype), _logits(128_256, dtype)):
            steps = _with_gradient(js.cross_entropy), _with_gradient(_optax)
            cases.append(Case("cross_entropy and gradient", *steps, (x, _labels(x)), _torch_loss, sweeps=3))
    return cases


def _other_shapes() -> list[Case]:
    cases = [
        _core("softmax", _logits(length, dtype))
        for dtype in ("float32", "bfloat16")
        for length in (10, 64, 197, 2048, 12_000, 2**21)
    ]
    cases += [
        _core(name, _logits(n, "float32")) for name in ("log_softmax", "logsumexp") for n in (100, 4096)
    ]
    cases += [_core("softmax", Input(shape, "float32")) for shape in [(8, 1000), (1, 128_256), (64, 128_256)]]
    cases += [
        _core("softmax", _logits(100_277, "float16")),
        _core("softmax", Input((128, 19, 512 * 256), "float32"), 1),
        _core("softmax", Input((512, 700, 768), "bfloat16"), 1),
        _core("softmax", Input((8192, 32_768), "float32"), 0),
        _core("logsumexp", Input((2**28,), "float32")),
    ]
    return cases


def _options_and_derivatives() -> list[Case]:
    cases = []
    for x in (_logits(1000, "float32"), _logits(128_256, "float32"), _logits(50_257, "bfloat16")):
        for name in ("softmax", "log_softmax"):
            pair = (with_cotangent(getattr(module, name)) for module in (js, jax.nn))
            cases.append(Case(f"{name} and vjp", *pair, (x, x)))
        pair = (_with_gradient(functools.partial(module.logsumexp, axis=-1)) for module in (js, jax.nn))
        cases += [
            Case("logsumexp and gradient", *pair, (x,)),
            Case("cross_entropy", js.cross_entropy, _optax, (x, _labels(x))),
            Case(
                "masked_softmax",
                js.masked_softmax,
                lambda x, m: jax.nn.softmax(x, where=m),
                (x, Input(x.shape, "bool")),
            ),
            Case(
                "softmax, temperature",
                lambda x: js.softmax(x, temperature=0.7),
                lambda x: jax.nn.softmax(x / 0.7),
                (x,),
            ),
            Case(
                "softmax of x / 8 + bias",
                lambda x, b: js.softmax(x / 8 + b),
                lambda x, b: jax.nn.softmax(x / 8 + b),
                (x, Input(x.shape[1:], x.dtype)),
            ),
        ]
    return cases


def _top_k(x: Array) -> Array:
    return x >= jax.lax.top_k(x, 50)[0][:, -1:]


def _sampling(name: str, x: Input, keep: Function | None = None, **options: Any) -> Case:
    def ours(x: Array, seed: Array) -> Array:
        return js.sample(jax.random.key(seed), x, **options)

    def stock(x: Array, seed: Array) -> Array:
        return jax.random.categorical(jax.random.key(seed), jnp.where(keep(x), x, -jnp.inf) if keep else x)

    return Case(name, ours, stock, (x, Input((), "int32", 100)), is_random=True)


def _attention(name: str, shape: Shape, dtype: str, keys: int = 0, **options: Any) -> Case:
    pair = [functools.partial(module.dot_product_attention, **options) for module in (js, jax.nn)]
    ours, stock = [_with_gradient(f, (0, 1, 2)) for f in pair] if "gradient" in name else pair
    key = Input((shape[0], keys or shape[1], *shape[2:]), dtype)
    return Case(name, ours, stock, (Input(shape, dtype), key, key))


def _other_functions() -> list[Case]:
    x, hidden = _logits(128_256, "float32"), Input((8192, 2048), "bfloat16")
    cases = [
        Case("online_softmax", js.online_softmax, jax.nn.softmax, (x,)),
        Case("online_logsumexp", js.online_logsumexp, functools.partial(jax.nn.logsumexp, axis=-1), (x,)),
        Case(
            "OnlineState.of",
            lambda x: js.OnlineState.of(x).logsumexp(),
            functools.partial(jax.nn.logsumexp, axis=-1),
            (x,),
        ),
        Case("entropy", js.entropy, usual.entropy, (x,)),
        Case("kl_divergence", js.kl_divergence, usual.kl_divergence, (x, x)),
        Case(
            "linear_cross_entropy and gradient",
            _with_gradient(lambda h, w, labels: js.linear_cross_entropy(h / 32, w, labels), (0, 1)),
            _with_gradient(lambda h, w, labels: _optax(h / 32 @ w, labels), (0, 1)),
            (hidden, Input((2048, 50_304), "bfloat16"), Input((8192,), "int32", 50_304)),
        ),
    ]
    segments = 100_000
    edges = (Input((4_000_000, 8), "float32"), Input((4_000_000,), "int32", segments))
    for ours, stock in [
        (js.segment_softmax, usual.segment_softmax),
        (js.segment_logsumexp, usual.segment_logsumexp),
    ]:
        pair = functools.partial(ours, num_segments=segments), functools.partial(stock, segments=segments)
        cases.append(Case(ours.__name__, *pair, edges))
    for x in (Input((1, 128_256), "float32"), Input((256, 128_256), "float32")):
        cases += [
            _sampling("sample", x),
            _sampling("sample, top_k", x, _top_k, top_k=50),
            _sampling("sample, top_p", x, functools.partial(usual.top_p_mask, top_p=0.9), top_p=0.9),
        ]
    parts = (8, 16, 1024, 16)
    return [
        *cases,
        Case("truncation_mask, top_k", functools.partial(js.truncation_mask, top_k=50), _top_k, (x,)),
        _attention("attention", (8, 2048, 16, 64), "bfloat16"),
        _attention("causal attention", (8, 2048, 16, 64), "bfloat16", is_causal=True),
        _attention("causal attention and gradient", (8, 2048, 16, 64), "bfloat16", is_causal=True),
        _attention("attention and gradient", (64, 197, 12, 64), "float32"),
        _attention("attention, 4096 keys", (32, 1, 16, 128), "bfloat16", keys=4096),
        Case(
            "merge_attention",
            js.merge_attention,
            usual.merge_attention,
            (Input((*parts, 64), "float32"), Input(parts, "float32")),
        ),
    ]


def _plain_jax() -> list[Case]:
    rows = [(_logits(length, "float32"), -1) for length in (1024, 4096, 8192, 16_384, 65_536)]
    rows += [(_logits(16_384, "bfloat16"), -1), (Input((8192, 32_768), "float32"), 0)]
    return [
        _core(name, x, axis, implementation="xla") for name in ("softmax", "log_softmax") for x, axis in rows
    ]


GROUPS = {
    "Long rows": _long_rows(),
    "Other shapes": _other_shapes(),
    "Options and derivatives": _options_and_derivatives(),
    "Other functions": _other_functions(),
    "Plain JAX": _plain_jax(),
}

"""CPU kernels take over the element-wise work before them, and the memory of donated operands."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsoftmax as js
from benchmarks.timing import scratch_bytes
from tests.operations import compiled_text, each_name, needs_cpu, needs_devices, ours, scalar_loss

pytestmark = needs_cpu

PRODUCERS = {
    "scale and bias": lambda x, bias, lengths: x * 0.7 / (x * x) + bias,
    "mask by position": lambda x, bias, lengths: jnp.where(jnp.arange(333)[None] < lengths, -x, -jnp.inf),
    "mask by value": lambda x, bias, lengths: jnp.where(~(x <= bias) & (x != 1) | (x >= 2), x - bias, -1e4),
    "clip": lambda x, bias, lengths: jnp.clip(jnp.where(x > 12, jnp.nan, x), -1, abs(bias)),
    "narrowed": lambda x, bias, lengths: x.astype(jnp.bfloat16) * 3 if x.dtype != "float64" else x * 3,
    "booleans as numbers": lambda x, bias, lengths: x - 100 * (x > bias).astype(x.dtype),
}
LAYOUTS = [((3001, 5), 1), ((701, 45), 1), ((37, 9001), 1), ((2, 150_001), 1), ((301, 203), 0)]


def arguments(shape, dtype, rng):
    x, bias = (jnp.asarray(4 * rng.standard_normal(s), dtype) for s in (shape, (1, shape[1])))
    return x, bias, jnp.asarray(rng.integers(0, shape[1], (shape[0], 1)))


def check_fused(function, *arrays):
    np.testing.assert_array_equal(jax.jit(function)(*arrays), function(*arrays))
    assert scratch_bytes(function, *arrays) < arrays[0].nbytes // 2


@pytest.mark.parametrize("producer", PRODUCERS)
def test_logits_are_never_stored_and_have_their_eager_bits(producer, dtype, rng):
    x, bias, lengths = arguments((61, 333), dtype, rng)
    with jax.numpy_dtype_promotion("standard"):
        check_fused(lambda *arrays: js.logsumexp(PRODUCERS[producer](*arrays), 1), x, bias, lengths)


@each_name
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_every_layout(name, shape, axis, rng):
    x, bias, _ = arguments(shape, "float32", rng)
    check_fused(lambda x, bias: ours(name)(x * 3 + bias, axis, where=x > -5), x, bias)


def test_losses_vmap_and_scan(rng):
    x, bias, labels = arguments((64, 333), "float32", rng)
    check_fused(lambda x: js.cross_entropy(x - bias, labels[:, 0]), x)
    check_fused(jax.vmap(lambda x: js.entropy(x * 3 + bias[0])), x)
    check_fused(lambda x: lax.scan(lambda t, _: (t + 1, js.entropy(x * t)), 1.0, length=3)[1], x)


@needs_devices
def test_inside_shard_map(rng):
    x, bias, _ = arguments((64, 333), "float32", rng)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        function = jax.shard_map(lambda x, bias: js.softmax(x * 3 + bias), out_specs=jax.P("rows"))
        actual = jax.jit(function)(jax.device_put(x, jax.P("rows")), jax.device_put(bias, jax.P()))
    np.testing.assert_array_equal(actual, js.softmax(x * 3 + bias))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for huge pages")
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_asking_for_huge_pages_ahead_takes_no_memory(name, rng):
    left, right = (jnp.asarray(rng.integers(-2, 3, (n, 8)), jnp.float32) for n in (4400, 1000))

    def head(left):
        return ours(name)(left @ right.T)

    program = jax.jit(head).lower(left).compile()
    assert "jaxsoftmax_prepare_memory" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 4400 * 1000 * 4 * (
        0.1 if name == "softmax" else 1.1
    )
    np.testing.assert_array_equal(program(left), head(left))
    assert "prepare_memory" not in compiled_text(lambda left: lax.map(head, jnp.stack([left, left])), left)


def test_half_precision_overflow_stays_visible():
    x = jnp.full((4, 64), 300, jnp.float16)
    assert np.isnan(jax.jit(lambda x: js.softmax(x * x))(x)).all()


@pytest.mark.parametrize(
    "producer",
    [
        lambda x: jnp.broadcast_to(x[0] * 2, x.shape),
        lambda x: x + lax.broadcast_in_dim(x.T, x.shape, (1, 0)),
        lambda x: jnp.where((x > 0) > (x > 1), x, 0),
        lambda x: (x.astype(jnp.int32) // 2 * 3).astype(x.dtype),
        lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype),
        lambda x: sum([x] * 40),
    ],
)
def test_work_that_is_left_to_xla(producer, rng):
    x = jnp.asarray(rng.integers(-9, 9, (61, 333)) / 4, jnp.float32)
    np.testing.assert_array_equal(jax.jit(lambda x: js.softmax(producer(x)))(x), js.softmax(producer(x)))


def _threshold(z):
    return lax.top_k(z, 3)[0][:, -1:]


ROUNDED = {
    "x / 0.7": lambda x, bias: x / 0.7,
    "x * t + b": lambda x, bias: x * bias[0, 0] + bias,
    "(x + 0.1) + 0.2": lambda x, bias: (x + 0.1) + 0.2,
    "widened sum": lambda x, bias: (x.astype(jnp.bfloat16) + bias.astype(jnp.bfloat16)).astype(x.dtype),
    "widened product": lambda x, bias: (x.astype(jnp.bfloat16) @ x[:64].astype(jnp.bfloat16) / 8).astype(
        x.dtype
    ),
    "round trip": lambda x, bias: (x.astype(jnp.bfloat16) * 3).astype(x.dtype),
    "quotient of sums": lambda x, bias: (x * 0.7 + bias) / (x * x + 1),
}
# Each gives the arguments of a softmax in which the third largest entry keeps a visible share.
SELECTIONS = {
    "-inf": lambda z: {"x": jnp.where(z < _threshold(z), -jnp.inf, z), "temperature": 100.0},
    "where": lambda z: {"x": z / 100, "where": z >= _threshold(z)},
    "steep penalty": lambda z: {"x": jnp.minimum(z - _threshold(z), 0) * 1e9},
    "ties at no temperature": lambda z: {"x": jnp.minimum(z, _threshold(z)), "temperature": 0.0},
}


@pytest.mark.oldest
@pytest.mark.quick(7)
@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("producer", ROUNDED)
def test_a_fused_call_keeps_the_entries_that_an_unfused_one_keeps(producer, selection, rng):
    x, bias, _ = arguments((1000, 64), "float32", rng)

    def kept(x, bias, store):
        return js.softmax(**store(SELECTIONS[selection](ROUNDED[producer](x, bias)))) > 1e-3

    fused, unfused = (jax.jit(kept, static_argnums=2)(x, bias, f) for f in (dict, lax.optimization_barrier))
    np.testing.assert_array_equal(fused, unfused)


@pytest.mark.oldest
@pytest.mark.parametrize("producer", ROUNDED)
def test_logits_that_are_used_again_meet_their_own_logsumexp(producer, rng):
    def total(x, bias):
        z = ROUNDED[producer](x, bias)
        return jnp.exp(z - js.logsumexp(z, 1, keepdims=True)).sum(1)

    np.testing.assert_allclose(jax.jit(total)(*arguments((1000, 64), "float32", rng)[:2]), 1, rtol=2e-5)


def test_what_is_certain_stays_fused(rng):
    x, bias, _ = arguments((64, 333), "float32", rng)
    check_fused(lambda x, bias: js.softmax(x + bias, temperature=0.7), x, bias)
    check_fused(lambda x, bias: js.logsumexp((x[:, :1] + bias - x) * 7, 1), x, bias)
    check_fused(lambda x: js.logsumexp(x.astype(jnp.float32) * 0.7 + bias, 1), x.astype(jnp.bfloat16))
    assert scratch_bytes(lambda x: js.logsumexp(x / 0.7, 1, where=x / 0.7 > 1), x) < x.nbytes // 2


def test_logits_from_an_exported_function_of_any_batch_size(rng):
    x, *_ = arguments((61, 333), "float32", rng)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 333"), x.dtype)
    model = jax.export.export(jax.jit(lambda x: jnp.where(x > 0, x * 2, x)))(any_batch).call
    np.testing.assert_array_equal(jax.jit(lambda x: js.softmax(model(x)))(x), js.softmax(model(x)))


@each_name
def test_gradients(name, rng):
    x, bias, _ = arguments((61, 333), "float32", rng)
    gradient = jax.grad(scalar_loss(lambda x, bias: ours(name)(x / 2 + bias)), (0, 1))
    for actual, expected in zip(jax.jit(gradient)(x, bias), gradient(x, bias), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def test_a_maximum_that_crosses_calls_meets_the_same_logits(rng):
    """At this size, logits that were rounded in two ways would differ by several units."""
    x, bias = (jnp.asarray(1e8 * rng.standard_normal((64, 333)), jnp.float32) for _ in range(2))
    labels = jnp.argmax(x * 0.3 + bias, 1)
    _, pull_back = jax.jit(lambda x: jax.vjp(lambda x: js.cross_entropy(x * 0.3 + bias, labels), x))(x)
    np.testing.assert_array_equal(pull_back(jnp.ones(64))[0], 0)


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
@pytest.mark.parametrize("masked", [False, True])
def test_softmax_writes_over_a_product(shape, axis, masked, rng):
    left, right = (jnp.asarray(rng.integers(-2, 3, (n, 8)), jnp.float32) for n in shape)

    def both(left, right):
        z = left @ right.T
        return js.softmax(z / 2, axis, z > -3 if masked else None), z

    expected = both(left, right)
    np.testing.assert_array_equal(jax.jit(lambda *a: both(*a)[0])(left, right), expected[0])
    np.testing.assert_array_equal(jax.jit(both)(left, right), expected)
    assert scratch_bytes(lambda *a: both(*a)[0], left, right) < expected[0].nbytes // 2

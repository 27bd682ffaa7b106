"""Keys and options that are traced, mapped or given for each row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsoftmax as js

pytestmark = pytest.mark.structural
KEY = jax.random.key(0)
ROWS, LENGTH = 8, 200


def both(key, x, keep, temperature, top_k, top_p, min_p):
    options = {"where": keep, "temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return js.sample(key, x, **options), js.truncation_mask(x, **options), js.sample(key, x, where=keep)


def make_inputs(seed=0, length=LENGTH):
    """The first four rows have nothing kept, +inf, no temperature and a bad option."""
    rng = np.random.default_rng(seed)
    x, keep = np.round(rng.standard_normal((ROWS, length), np.float32), 1), rng.random((ROWS, length)) < 0.8
    temperature, top_p, min_p = rng.random((3, ROWS), np.float32) * np.float32([[2], [1], [0.1]])
    keep[0], keep[1, 0], x[1, 0], temperature[2], min_p[3] = False, True, np.inf, 0, -1
    return jax.random.key(seed), x, keep, temperature, rng.integers(0, 100, ROWS, np.int32), top_p, min_p


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *trees)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("mapped", "axis"), [(range(7), 0), ([0], 0), ([1], -1), ([2], 1), ([3, 4], -1), ([5], 0)]
)
def test_vmap_over_any_argument_and_axis(mapped, axis):
    calls = [[make_inputs(seed * (i in mapped))[i] for i in range(7)] for seed in range(3)]
    arguments = [stack([c[i] for c in calls], axis) if i in mapped else calls[0][i] for i in range(7)]
    vmapped = jax.vmap(both, [axis if i in mapped else None for i in range(7)])
    assert_same(jax.jit(vmapped)(*arguments), stack([both(*call) for call in calls]))


@pytest.mark.slow
def test_nested_vmap_and_scan_over_rows():
    keys, inputs = jax.random.split(KEY, (2, ROWS)), make_inputs()[1:]
    nested = jax.vmap(lambda keys: jax.vmap(both)(keys, *inputs))
    scanned = jax.jit(lambda keys: lax.map(lambda row: both(*row), (keys, *inputs)))
    assert_same(jax.jit(nested)(keys), stack([scanned(own) for own in keys]))


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_a_request_s_draw_is_its_own(generator):
    keys, x = jnp.stack([jax.random.key(seed, impl=generator) for seed in range(6)]), jnp.zeros(5000)
    together = jax.vmap(lambda key: js.sample(key, x))(keys)
    assert_same(together, np.array([js.sample(key, x) for key in keys]))
    assert len(set(together.tolist())) == len(keys)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "length"), [("b, n", 10), ("b, n", 5000), (f"b, {LENGTH}", LENGTH)])
def test_export_for_every_platform_with_symbolic_shapes(shape, length):
    key, *arrays = inputs = make_inputs(length=length)
    sizes = jax.export.symbolic_shape(shape)
    specs = [jax.ShapeDtypeStruct(sizes[: a.ndim], a.dtype) for a in arrays]
    exported = jax.export.export(jax.jit(both), platforms=["cpu", "cuda", "tpu"])(key, *specs)
    with jax.default_device(
        jax.devices("cpu")[0]
    ):  # An accelerator picks its method by size, if it knows it.
        assert_same(exported.call(*inputs), jax.jit(both)(*inputs))


def test_new_options_are_not_a_new_program(caplog):
    x = jnp.ones(7)
    js.sample(KEY, x, temperature=0.5, top_k=2, top_p=0.5, min_p=0.1)
    with jax.log_compiles():
        js.sample(KEY, x, temperature=0, top_k=3, top_p=0.25, min_p=0.2)
    assert not caplog.records


def test_a_draw_has_the_default_integer_type():
    with jax.enable_x64():
        assert js.sample(KEY, jnp.ones(7)).dtype == jax.random.categorical(KEY, jnp.ones(7)).dtype


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_key_that_is_used_twice_is_reported(transform):
    def twice(key, other):
        return js.sample(key, jnp.ones(7)), js.sample(key if other is None else other, jnp.ones(7))

    with jax.debug_key_reuse(True):
        transform(twice)(jax.random.key(1), jax.random.key(2))
        with pytest.raises(jax.errors.KeyReuseError):
            transform(twice)(jax.random.key(1), None)

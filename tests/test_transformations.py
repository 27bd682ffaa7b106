"""Every function under every JAX transformation. Strict dtype and rank promotion are on throughout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsoftmax as js
from tests import reference
from tests.operations import each_name, ours, scalar_loss, stock

pytestmark = pytest.mark.structural
FUNCTIONS = {
    "softmax": lambda x, keep: js.softmax(x, where=keep, temperature=0.5),
    "log_softmax": lambda x, keep: js.log_softmax(x, where=keep),
    "masked_softmax": lambda x, keep: js.masked_softmax(x, keep.astype(jnp.int32)),
    "logsumexp": lambda x, keep: js.logsumexp(x, -1, where=keep),
    "weighted_logsumexp": lambda x, keep: js.logsumexp(x, -1, b=1 + keep.astype(x.dtype), where=keep),
    "online_softmax": lambda x, keep: js.online_softmax(x, where=keep, block_size=48),
    "online_logsumexp": lambda x, keep: js.online_logsumexp(x, where=keep, block_size=48),
    "OnlineState": lambda x, keep: js.OnlineState.empty().update(x, where=keep).normalize(x, where=keep),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-4)


def value_and_gradient(function):
    return lambda x, keep: (function(x, keep), jax.grad(scalar_loss(function))(x, keep))


@pytest.fixture
def inputs(rng):
    """The first row has nothing kept, and the second has a -inf."""
    x, keep = rng.standard_normal((4, 160), np.float32), rng.random((4, 160)) < 0.8
    keep[0], x[1, 0] = False, -np.inf
    return jnp.asarray(x), jnp.asarray(keep)


def assert_same(actual, expected):
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.quick(1)
@each_function
def test_checkpoint_scan_and_vmap(function, inputs):
    expected = jax.jit(value_and_gradient(function))(*inputs)

    def scanned(x, keep):
        return lax.map(lambda row: function(*row), (x, keep))

    for transformed in (jax.checkpoint(function), scanned, jax.vmap(function)):
        assert_same(jax.jit(value_and_gradient(transformed))(*inputs), expected)
    assert_same(jax.jit(jax.vmap(value_and_gradient(function)))(*inputs), expected)


@each_function
def test_eager_without_jit_and_with_debug_nans(function, inputs):
    expected = jax.jit(value_and_gradient(function))(*inputs)
    with jax.debug_nans(True):
        assert_same(value_and_gradient(function)(*inputs), expected)
        with jax.disable_jit():
            assert_same(value_and_gradient(function)(*inputs), expected)


@each_function
def test_vmap_of_size_0(function, inputs):
    y, gradient = jax.jit(value_and_gradient(jax.vmap(function)))(*(x[None][:0] for x in inputs))
    assert (len(y), gradient.shape) == (0, (0, *inputs[0].shape))


@each_function
def test_x64_leaves_float32_alone(function, inputs):
    with jax.enable_x64():
        results = jax.jit(value_and_gradient(function))(*inputs)
    assert [result.dtype for result in results] == [jnp.float32] * 2
    assert_same(results, jax.jit(value_and_gradient(function))(*inputs))


@each_function
@pytest.mark.parametrize("shape", ["b, n", "b, 160"])
def test_export_for_every_platform_with_symbolic_shapes(function, shape, inputs):
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)]
    specs.append(jax.ShapeDtypeStruct(specs[0].shape, bool))
    exported = jax.export.export(jax.jit(value_and_gradient(function)), platforms=["cpu", "cuda", "tpu"])(
        *specs
    )
    assert_same(exported.call(*inputs), jax.jit(value_and_gradient(function))(*inputs))


@each_function
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_lowers_for_tpu_without_custom_calls_or_float64(function, dtype):
    specs = jax.ShapeDtypeStruct((8, 50_257), dtype), jax.ShapeDtypeStruct((8, 50_257), bool)
    text = jax.jit(value_and_gradient(function)).trace(*specs).lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call" not in text
    assert "f64" not in text


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    "in_axes", [(0, 0, 0), (1, None, None), (2, 1, None), (None, 0, None), (None, None, 1)]
)
def test_vmap_over_any_argument_and_axis(name, in_axes, implementation, rng):
    batches = (
        rng.standard_normal((3, 4, 50), np.float32),
        rng.random((3, 50)) < 0.8,
        1 + rng.random((3, 4), np.float32),
    )
    arguments = [
        a[0] if axis is None else np.moveaxis(a, 0, axis) for a, axis in zip(batches, in_axes, strict=True)
    ]
    looped = [
        [a[0 if axis is None else i] for a, axis in zip(batches, in_axes, strict=True)] for i in range(3)
    ]

    def function(x, keep, temperature):
        return ours(name, implementation)(x, where=keep, temperature=temperature)

    expected = [getattr(reference, name)(x, -1, keep, t[:, None]).astype(float) for x, keep, t in looped]
    assert_close(jax.vmap(function, in_axes)(*arguments), expected)
    gradient = jax.jit(jax.grad(scalar_loss(function)))
    each = np.stack([gradient(*row) for row in looped])
    assert_close(jax.vmap(gradient, in_axes)(*arguments), each)
    together = jax.grad(scalar_loss(jax.vmap(function, in_axes)))(*arguments)
    assert_close(together, each.sum(0) if in_axes[0] is None else np.moveaxis(each, 0, in_axes[0]))


@each_name
def test_nested_vmap(name, implementation, rng):
    x = rng.standard_normal((5, 40, 3), np.float32)
    nested = jax.vmap(jax.vmap(ours(name, implementation), in_axes=1, out_axes=-1))
    reference.assert_accurate(name, nested(x), x, axis=1)


@pytest.mark.quick(1)
@each_name
def test_rows_split_over_a_vmapped_axis(name, rng):
    x = 5 * rng.standard_normal((3, 4, 20), np.float32)
    axis = None if name == "logsumexp" else 1
    split = jax.vmap(ours(name, axis_name="part"), in_axes=1, out_axes=axis, axis_name="part")
    reference.assert_accurate(name, split(x), x, axis=(1, 2))
    assert_close(jax.grad(scalar_loss(split))(x), jax.grad(scalar_loss(stock(name)))(x, (1, 2)))


def test_a_new_temperature_is_not_a_new_program(caplog):
    js.softmax(jnp.ones(7), temperature=0.5)
    with jax.log_compiles():
        js.softmax(jnp.ones(7), temperature=0.25)
    assert not caplog.records


def test_integers_become_the_default_float():
    assert js.softmax([True, False]).dtype == jnp.float32
    with jax.enable_x64():
        assert js.softmax(np.array([1, 2], np.int8)).dtype == jnp.float64

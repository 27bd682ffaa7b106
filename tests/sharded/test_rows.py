"""The core functions on rows that are split over devices."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jaxsoftmax as js
from tests.operations import compiled_text, each_name, needs_devices, ours, scalar_loss, uses_cpu_kernel
from tests.sharding import largest_message, mesh

pytestmark = [needs_devices, pytest.mark.structural]
ROWS, LENGTH = 8, 512


def assert_same(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-4), actual, expected)


def value_and_gradient(function):
    return lambda x, keep: (function(x, keep), jax.grad(scalar_loss(function))(x, keep))


@pytest.fixture
def inputs(rng):
    keep = rng.random((ROWS, LENGTH)) < 0.8
    keep[0], keep[1, : LENGTH // 2] = False, False
    return 3 * rng.standard_normal((ROWS, LENGTH), np.float32), keep


def check(function, expected, arguments, largest, kernels=True):
    compiled = jax.jit(function).lower(*arguments).compile()
    assert_same(compiled(*arguments), expected)
    assert largest_message(compiled.as_text()) <= largest
    assert uses_cpu_kernel(compiled.as_text()) == kernels


@pytest.mark.quick(1)
@each_name
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_joint_axes_that_are_apart_and_sharded(name, mode, inputs):
    x, keep = (a.reshape(ROWS, 2, -1) for a in inputs)

    def function(x, keep, **options):
        return getattr(js, name)(x, (0, 2), where=keep, **options)

    expected = value_and_gradient(functools.partial(function, implementation="xla"))(x, keep)
    with jax.set_mesh(mesh("explicit" if mode == "shard_map" else mode)):
        if mode == "shard_map":
            out_specs = P() if name == "logsumexp" else P("d")
            function = jax.shard_map(functools.partial(function, axis_name="d"), out_specs=out_specs)
        check(value_and_gradient(function), expected, jax.device_put((x, keep), P("d")), largest=ROWS)


@each_name
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_sharded_rows_send_only_their_statistics(name, mode, implementation, inputs):
    def function(x, keep, **kwargs):
        return ours(name, implementation)(x, where=keep, **kwargs)

    expected = value_and_gradient(function)(*inputs)
    spec = P("batch", "classes")
    with jax.set_mesh(mesh("explicit" if mode == "shard_map" else mode, (2, 2), spec)):
        mapped = function
        if mode == "shard_map":
            out_specs = P("batch") if name == "logsumexp" else spec
            mapped = jax.shard_map(lambda *a: function(*a, axis_name="classes"), out_specs=out_specs)
        check(
            value_and_gradient(mapped),
            expected,
            jax.device_put(inputs, spec),
            ROWS,
            implementation == "kernel",
        )


@pytest.mark.quick(1)
@each_name
@pytest.mark.parametrize("check_vma", [True, False])
def test_first_and_second_derivatives_with_axis_name(name, check_vma, inputs):
    x, out_specs = inputs[0], P() if name == "logsumexp" else P(None, "d")
    split = jax.shard_map(
        ours(name, axis_name="d"),
        mesh=mesh(),
        in_specs=P(None, "d"),
        out_specs=out_specs,
        check_vma=check_vma,
    )

    def derivatives(function):
        return jax.jit(lambda x: jax.jvp(jax.grad(scalar_loss(function)), (x,), (x / 10,)))(x)

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), derivatives(split), derivatives(ours(name))
    )


@each_name
def test_a_sharded_array_without_a_mesh_context(name, inputs):
    x, keep = inputs
    sharded = jax.device_put(x, NamedSharding(mesh(), P("d")))
    function = ours(name, where=keep[2])
    check(function, function(x), [sharded], largest=0)
    assert function(sharded).sharding.is_equivalent_to(
        NamedSharding(mesh(), P("d")), 1 + (name != "logsumexp")
    )


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_only_the_mask_is_sharded(mode, inputs):
    def function(x, keep):
        return ours("softmax")(x, where=keep)

    expected = value_and_gradient(function)(inputs[0][0], inputs[1])
    with jax.set_mesh(mesh("explicit")):
        mapped = jax.shard_map(function, out_specs=P("d")) if mode == "shard_map" else function
        arguments = jax.device_put(inputs[0][0], P()), jax.device_put(inputs[1], P("d"))
        assert_same(jax.jit(value_and_gradient(mapped))(*arguments), expected)


def test_rows_that_the_devices_do_not_divide(inputs):
    def function(x):
        return ours("softmax")(jax.lax.with_sharding_constraint(x, P(None, "d"))[:, :509])

    with jax.set_mesh(mesh()):
        actual = jax.jit(function)(inputs[0])
        assert largest_message(compiled_text(function, inputs[0])) <= actual.size + 3 * ROWS
    assert_same(actual, ours("softmax")(inputs[0][:, :509]))


def test_pmap(inputs):
    x = inputs[0].reshape(4, 2, LENGTH)
    assert_same(jax.pmap(ours("softmax"))(x), ours("softmax")(x))
    assert_same(jax.pmap(ours("softmax", axis_name="d"), "d")(x), ours("softmax")(x, (0, 2)))

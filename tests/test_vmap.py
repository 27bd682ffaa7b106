"""`vmap` of the core functions over their options, their rows and their own classes."""

import functools

import jax
import numpy as np
import pytest

from tests import reference
from tests.operations import each_name, ours, scalar_loss, stock

pytestmark = pytest.mark.structural
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-4)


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

"""The checks that every back end shares, on the GPU kernel in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from jaxsoftmax._attention import spans
from jaxsoftmax._core.primitive import op_p
from jaxsoftmax._rows import Rows
from jaxsoftmax._rows.gpu.kernel import GpuRowKernel
from tests import reference, test_accuracy, test_derivatives
from tests.gpu import checks
from tests.operations import each_name, needs_cpu, ours

pytestmark = [checks.needs_mosaic, needs_cpu]


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """Sends each call with `implementation="kernel"` to the interpreter, and lists their plans."""
    from tests.gpu import interpreter

    used, compiled = [], op_p.impl

    def run(*operands, call):
        if call.op.implementation != "kernel":
            return compiled(*operands, call=call)
        assert GpuRowKernel(call.op).unsupported_on_any_card(*operands) is None
        results, plan = interpreter.run(call.op.call, operands)
        used.append(plan)
        return results

    monkeypatch.setattr(op_p, "impl", run)
    with jax.disable_jit():
        yield used
    assert used


@pytest.mark.parametrize(
    ("name", "length", "inner", "dtype"),
    [
        ("softmax", 37, False, "float32"),
        ("softmax", 21, True, "bfloat16"),
        ("log_softmax", 3, False, "float32"),
        ("log_softmax", 45, False, "float16"),
        ("logsumexp", 16, False, "bfloat16"),
        ("logsumexp", 9, True, "float64"),
    ],
)
def test_hard_rows(name, length, inner, dtype, rng):
    with jax.enable_x64(dtype == "float64"):
        test_accuracy.test_hard_rows(name, length, inner, jnp.dtype(dtype), "kernel", rng)


@pytest.mark.parametrize(
    ("shape", "axes", "mask_shape", "expected"),
    [
        pytest.param((3, 1), (1,), (3, 1), {"members": 1, "staged": ()}, id="one class"),
        pytest.param((5, 4), (1,), (4,), {"members": 2, "cluster": 1}, id="lanes, and spare teams"),
        pytest.param((2, 10), (1,), (2, 1), {"members": 4, "cluster": 1}, id="warps"),
        pytest.param(
            (4, 35), (1,), (35,), {"cluster": 2, "alignment": 4, "staged": (0,)}, id="a mask out of step"
        ),
        pytest.param((2, 75), (1,), (2, 75), {"staged": (0,)}, id="no room for the mask"),
        pytest.param((2, 101), (1,), (2, 101), {"staged": (1,)}, id="no room for the logits"),
        pytest.param((2, 6, 3), (1,), (6, 1), {"spacing": 2}, id="a middle axis"),
        pytest.param((2, 3, 1, 5), (1, 3), (2, 1, 1, 5), {"spacing": 1}, id="a mask over one of two axes"),
        pytest.param((3, 2, 4), (0, 2), (2, 4), {"spacing": 1}, id="axes apart"),
    ],
)
def test_each_kind_of_plan(shape, axes, mask_shape, expected, plans, rng):
    x, keep = 5 * rng.standard_normal(shape, np.float32), rng.random(mask_shape) < 0.8
    reference.assert_accurate("softmax", ours("softmax", "kernel")(x, axes, where=keep), x, axes, keep)
    assert {field: getattr(plans[0], field) for field in expected} == expected


@each_name
def test_the_extremes(name):
    test_accuracy.test_the_extremes_of_each_dtype(name, jnp.dtype("float32"), "kernel")


def test_a_temperature_for_each_row(rng):
    test_accuracy.test_a_temperature_for_each_row("softmax", 13, 1, "kernel", rng)


@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", "bfloat16"), ("log_softmax", "float32"), ("logsumexp", "float32")]
)
def test_both_derivatives(name, dtype, rng):
    check = test_derivatives.test_accurate_relative_to_the_largest_in_the_row
    check(name, 19, False, jnp.dtype(dtype), "kernel", rng)


def test_cross_entropy_finds_the_label_in_the_head_the_packets_and_the_tail(rng):
    x, labels = rng.standard_normal((4, 23), np.float32), np.array([22, 0, 11, 21])
    hits = np.arange(23) == labels[:, None]
    loss, backward = jax.vjp(lambda x: js.cross_entropy(x, labels, implementation="kernel"), x)
    assert reference.ulps(loss, -reference.log_softmax(x)[hits]) <= 8
    assert reference.ulps(backward(jnp.ones_like(loss))[0], reference.softmax(x) - hits) <= 8


def test_every_operation(rng):
    checks.check_every_operation((3, 27), rng)


def test_a_mask_as_the_only_operand():
    mask = (np.arange(27) >= np.array([[0], [5], [27]])) & (np.arange(27) < 20)
    ends = Rows((1,), (), "kernel").reduce(spans._ends, jnp.asarray(mask), dtypes=[jnp.int32] * 2)
    assert np.hstack(ends).tolist() == [[0, 20], [5, 20], [2**24, 0]]

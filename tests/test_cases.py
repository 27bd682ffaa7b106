"""Small inputs whose right values are known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from tests.reference import allowed_ulps, cases, decode, ulps


def arguments(case):
    x = jnp.asarray(decode(case["inputs"]["x"]).astype(jnp.dtype(case["dtype"])))
    kwargs = {k: jnp.asarray(v) if k in ("where", "b") else v for k, v in case["kwargs"].items()}
    return x, kwargs


def check(actual, case, online=False):
    actual = jnp.stack(actual) if isinstance(actual, tuple) else actual
    assert actual.dtype == (case["dtype"] if "float" in case["dtype"] else "float32")
    assert ulps(actual, decode(case["expected"]), floor=0) <= allowed_ulps(actual.dtype, online)


@pytest.mark.quick(100)
@pytest.mark.parametrize("case", cases("softmax", "log_softmax", "logsumexp", "softmax_temperature"))
def test_values(case, implementation):
    x, kwargs = arguments(case)
    check(
        getattr(js, case["op"].removesuffix("_temperature"))(x, implementation=implementation, **kwargs), case
    )


@pytest.mark.parametrize(
    "case", [c for c in cases("softmax", "logsumexp") if "b" not in c.values[0]["kwargs"]]
)
def test_online_values(case):
    x, kwargs = arguments(case)
    check(
        getattr(js, "online_" + case["op"])(x, block_size=max(1, x.size // 50), **kwargs), case, online=True
    )


@pytest.mark.parametrize(
    "case", cases("grad_logsumexp", "grad_b_logsumexp", "grad_softmax0", "hess_logsumexp")
)
def test_derivatives(case, implementation):
    x, kwargs = arguments(case)
    kwargs["implementation"] = implementation
    b = kwargs.pop("b", None)
    derivative = {
        "grad_logsumexp": lambda: jax.grad(js.logsumexp)(x, **kwargs),
        "grad_b_logsumexp": lambda: jax.grad(lambda b: js.logsumexp(x, b=b, **kwargs))(b),
        "grad_softmax0": lambda: jax.grad(lambda x: js.softmax(x, **kwargs)[0])(x),
        "hess_logsumexp": lambda: jax.hessian(lambda x: js.logsumexp(x, **kwargs))(x),
    }
    check(derivative[case["op"]](), case)


def test_large_logits(implementation):
    for x in ([1000, 1000], [-1000, -1000]):
        assert js.softmax(x, implementation=implementation).tolist() == [0.5, 0.5]
    assert js.softmax([1000, 0], implementation=implementation).tolist() == [1, 0]
    assert js.log_softmax([1000, 0], implementation=implementation).tolist() == [0, -1000]


@pytest.mark.parametrize("function", [js.softmax, js.log_softmax])
def test_a_shift_changes_no_bits(function, implementation):
    np.testing.assert_array_equal(
        function([2, 1, 0], implementation=implementation), function([3, 2, 1], implementation=implementation)
    )


def test_a_product_fused_into_the_subtraction_does_not_overflow(implementation):
    scaled = jax.jit(lambda x, scale: js.softmax(x * scale, implementation=implementation))
    assert scaled(jnp.array([2e9, 0.0]), 1 / 0.7).tolist() == [1, 0]


def test_a_new_temperature_is_not_a_new_program(caplog):
    js.softmax(jnp.ones(7), temperature=0.5)
    with jax.log_compiles():
        js.softmax(jnp.ones(7), temperature=0.25)
    assert not caplog.records


def test_integers_become_the_default_float():
    assert js.softmax([True, False]).dtype == jnp.float32
    with jax.enable_x64():
        assert js.softmax(np.array([1, 2], np.int8)).dtype == jnp.float64

"""Small stacks, odd Pythons and broken compilers cost speed at most."""

import mmap
import os

import jax.numpy as jnp
import numpy as np
import pytest

from jaxsoftmax._core import fallback
from jaxsoftmax._core.jax_internals import LOSSES
from jaxsoftmax._cpu import compiler
from jaxsoftmax._rows import Rows
from tests.operations import needs_cpu
from tests.processes import run_python

pytestmark = needs_cpu
x86_only = pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")

# A call for each family of kernels. Prints how many kernels the program has, and the warnings.
EVERY_FAMILY = """
import warnings, jax, jax.numpy as jnp, numpy as np, jaxsoftmax as js

def program(x):
    heads = x.reshape(64, 2, 32)
    return (
        js.softmax(x * 0.3 + 1e8),
        js.segment_softmax(x, jnp.zeros(64, int), 1),
        js.truncation_mask(x, top_k=64) / 64,
        js.dot_product_attention(heads, heads, heads) / 64,
    )

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    compiled = jax.jit(program).lower(jnp.ones((64, 64))).compile()
for result in compiled(jnp.ones((64, 64))):
    np.testing.assert_allclose(result, 1 / 64, rtol=1e-6)
print(compiled.as_text().count('custom_call_target="jaxsoftmax_'))
for warning in caught:
    print(str(warning.message).replace("\\n", " "))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "environment", "cause"),
    [
        pytest.param("import sys; sys.modules['llvmlite.binding'] = None", {}, "llvmlite", id="no LLVM"),
        pytest.param(
            "from jaxsoftmax._cpu import xla_ffi; xla_ffi.VERSION = (99, 0)",
            {},
            "99",
            id="newer XLA",
        ),
        pytest.param("import platform; platform.machine = lambda: 'riscv64'", {}, "riscv64", id="RISC-V"),
        pytest.param("", {"NUMBA_CPU_NAME": "no-such-cpu"}, "no-such-cpu", id="unknown processor"),
    ],
)
def test_a_kernel_that_cannot_be_built_gives_plain_jax_and_one_warning(sabotage, environment, cause):
    kernels, warning = run_python(sabotage, EVERY_FAMILY, **environment).splitlines()
    assert kernels == "0"
    assert "using plain JAX" in warning
    assert cause in warning


@pytest.mark.slow
@pytest.mark.parametrize("name", ["native", pytest.param("sapphirerapids", marks=x86_only)])
def test_a_processor_name_never_asks_for_more_than_the_host_has(name):
    (kernels,) = run_python(EVERY_FAMILY, NUMBA_CPU_NAME=name).splitlines()
    assert int(kernels) >= 4


def test_one_kernel_that_fails_to_build(monkeypatch):
    def fail(*_):
        raise AttributeError("a new LLVM")

    def double(implementation):
        rows = Rows((0,), implementation=implementation)
        return rows.map(lambda _, x: x + x, jnp.ones(99), dtype=jnp.float32)

    monkeypatch.setattr(fallback, "_warned", {})
    monkeypatch.setattr(compiler, "compile_handler", fail)
    with pytest.warns(RuntimeWarning, match="a new LLVM.*using plain JAX") as caught:
        np.testing.assert_array_equal([double(None), double(None)], 2)
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"'kernel' is not available.*a new LLVM"):
        double("kernel")


def test_a_python_whose_mmap_knows_no_huge_pages(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    new_kernel = Rows((0,), implementation="kernel").map(lambda _, x: -x, jnp.ones(2**21), dtype=jnp.float32)
    assert (new_kernel == -1).all()


@pytest.mark.slow
def test_every_kernel_runs_on_a_thread_with_64_kb_of_stack():
    """XLA and Python take their share of that too."""
    run_python(
        """
    import threading, jax, jax.numpy as jnp, numpy as np, jaxsoftmax as js
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_enable_x64", True)

    def with_gradient(function):
        return lambda x: jax.vjp(function, x)[1](function(x))

    attention = with_gradient(lambda x: js.dot_product_attention(x, x, x, is_causal=True))
    calls = [
        (attention, (400, 2, 128), "float32"),
        (attention, (100, 1, 512), "float32"),
        (with_gradient(js.log_softmax), (9, 900), "float64"),
        (with_gradient(lambda x: js.kl_divergence(x, x[::-1], 0)), (50, 2000), "float32"),
        (lambda x: js.sample(jax.random.key(0), x, top_p=0.9), (2, 30_000), "float32"),
        (with_gradient(lambda x: js.segment_softmax(x, jnp.arange(99) % 7, 7)), (99, 300), "float32"),
    ]
    for function, shape, dtype in calls:
        x = jnp.asarray(np.random.default_rng(0).standard_normal(shape), dtype)
        compiled, results = jax.jit(function).lower(x).compile(), []
        assert "jaxsoftmax_" in compiled.as_text()
        expected = compiled(x)
        threading.stack_size(2**16)
        thread = threading.Thread(target=lambda: results.append(jax.block_until_ready(compiled(x))))
        thread.start(), thread.join()
        jax.tree.map(np.testing.assert_array_equal, results, [expected])
    """,
        XLA_FLAGS="--xla_cpu_experimental_ynn_fusion_type=",
    )  # XLA's own library for sums needs more.


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("name", LOSSES)
def test_a_jax_that_lacks_a_private_name(name):
    module, attribute = name.split(":")
    (warning,) = run_python(
        f"""
        import warnings, jax, numpy as np, {module}
        del {module}.{attribute}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import jaxsoftmax as js
            mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
            ones = np.ones((8, 64), "f")
            for x in (ones, jax.device_put(ones, jax.NamedSharding(mesh, jax.P("d")))):
                np.testing.assert_allclose(js.softmax(x), 1 / 64)
                np.testing.assert_allclose(jax.grad(js.logsumexp)(x), 1 / 512)
        for warning in caught:
            print(warning.message)
        """,
        JAX_NUM_CPU_DEVICES="2",
    ).splitlines()
    assert name in warning

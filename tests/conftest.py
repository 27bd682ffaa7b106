import os

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(params=["xla", "kernel"])
def implementation(request):
    return request.param


@pytest.fixture(params=["float32", "bfloat16", "float16", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """CPU kernels must take every case. An accelerator's may decline some, which plain JAX then runs."""
    try:
        return (yield)
    except ValueError as error:
        if jax.default_backend() != "cpu" and "implementation='kernel' is not available" in str(error):
            pytest.skip(str(error))
        raise

import os

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest

from jaxsoftmax._gpu import device
from tests.tiers import pytest_collection_modifyitems  # noqa: F401

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(params=["kernel", "xla"])
def implementation(request):
    """Wherever there are kernels they must take every case, so a call that one declines fails its test."""
    has_gpu_kernels = jax.__version_info__ >= device.OLDEST_JAX and device.on_hopper()
    if request.param == "kernel" and jax.default_backend() != "cpu" and not has_gpu_kernels:
        pytest.skip("this device has no kernels")
    return request.param


@pytest.fixture(params=["float32", "bfloat16", "float16", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)


@pytest.fixture
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """XLA's own passes and our kernels stay as they are. The quick tier always compiles as users do."""
    markers = {marker.name for marker in request.node.iter_markers()}
    jax.config.update("jax_disable_most_optimizations", markers >= {"slow", "structural"})


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()

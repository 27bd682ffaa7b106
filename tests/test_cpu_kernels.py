"""The CPU kernels never crash, hang or stray out of bounds, wherever they run."""

import concurrent.futures
import ctypes
import itertools
import mmap
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from jaxsoftmax._cpu import xla_ffi
from jaxsoftmax._cpu.compiler import processor
from jaxsoftmax._rows import Rows
from jaxsoftmax._rows.cpu import layouts
from tests.operations import compiled_text, each_name, needs_cpu, ours, uses_cpu_kernel
from tests.processes import ROOT, run_python
from tests.reference import assert_accurate, ulps, wide

pytestmark = needs_cpu
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux system calls")

# Every layout, threaded and chunked. Prints a digest of all the results' bits.
WORKLOAD = """
import hashlib, jax, numpy as np, jaxsoftmax as js
from tests.reference import assert_accurate
digest, rng = hashlib.sha256(), np.random.default_rng(0)
for shape, axis in [((30_001, 3), 1), ((9_001, 21), 1), ((301, 999), 1), ((1, 300_007), 1), ((9_001, 37), 0),
                    ((999, 21, 5), 1), ((99, 3, 20), 1), ((2, 3, 30_001), 1)]:
    for name, dtype in [("softmax", "float32"), ("log_softmax", "bfloat16")]:
        x, keep = (5 * rng.standard_normal(shape)).astype(dtype), rng.random(shape) < 0.9
        y = getattr(js, name)(x, axis, keep, implementation="kernel")
        assert_accurate(name, y, x, axis, keep)
        digest.update(np.asarray(y).tobytes())
print(digest.hexdigest())
"""


@pytest.fixture(scope="module")
def usual_bits():
    return run_python(WORKLOAD)


@pytest.mark.slow
@linux_only
def test_one_core_gives_the_same_bits(usual_bits):
    assert (
        run_python("import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})", WORKLOAD)
        == usual_bits
    )


@pytest.mark.slow
def test_more_threads_than_cores_give_the_same_bits(usual_bits):
    assert run_python(WORKLOAD, JAX_NUM_CPU_DEVICES="7") == usual_bits


@pytest.mark.slow
def test_a_second_process_on_a_warm_compilation_cache(usual_bits, tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert run_python(WORKLOAD, **cache) == usual_bits
    entries = set(tmp_path.iterdir())
    assert run_python(WORKLOAD, **cache) == usual_bits
    assert entries == set(tmp_path.iterdir()) != set()


@pytest.mark.slow
def test_a_read_only_install_writes_nothing(tmp_path):
    shutil.copytree(
        ROOT / "jaxsoftmax", tmp_path / "jaxsoftmax", ignore=shutil.ignore_patterns("__pycache__")
    )
    before = sorted(tmp_path.rglob("*"))
    for folder in filter(Path.is_dir, [tmp_path, *before]):
        folder.chmod(0o555)
    code = "import jaxsoftmax as js; print(js.__file__, js.softmax([0.0] * 64, implementation='kernel')[0])"
    output = run_python(code, path=tmp_path, HOME=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    assert output.split() == [str(tmp_path / "jaxsoftmax" / "__init__.py"), "0.015625"]
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("name", ["haswell", "generic"])
def test_a_cpu_without_avx512(name):
    if name == "haswell" and processor().vector_bytes == 32:
        pytest.skip("the other tests run these very kernels")
    narrow = """
    from jaxsoftmax._cpu.compiler import processor
    assert processor().vector_bytes == 32
    x = rng.standard_normal((40, 77)).astype("float16")
    assert_accurate("softmax", js.softmax(x), x)
    with jax.enable_x64():
        for length in (3, 4, 7, 8, 77):
            x = rng.standard_normal((2001, length))
            assert_accurate("log_softmax", js.log_softmax(x, implementation="kernel"), x)
    """
    run_python(WORKLOAD, narrow, NUMBA_CPU_NAME=name)


@pytest.mark.slow
def test_the_plans_for_avx512_on_any_cpu():
    """LLVM splits vectors that are too wide. Only these plans put blocks wider than a vector in one tile."""
    wide = "from jaxsoftmax._cpu import compiler; compiler.processor = lambda: compiler.Processor(64, False)"
    small_blocks = """
    names = set()
    for length, width in [(4, width) for width in range(2, 128, 3)] + [(14, 17), (14, 36)]:
        x = rng.standard_normal((37, length, width), np.float32)
        for name in ("softmax", "logsumexp"):
            compiled = jax.jit(lambda x: getattr(js, name)(x, 1)).lower(x).compile()
            assert_accurate(name, compiled(x), x, 1)
            names |= {word for word in compiled.as_text().split('"') if word.startswith("jaxsoftmax_softmax")}
    assert 0 < len(names) <= 6, names
    """
    run_python(wide, WORKLOAD, small_blocks)


@pytest.mark.parametrize("vector_bytes", [32, 64])
@pytest.mark.parametrize("itemsize", [4, 8])
def test_every_tile_fits_the_workspace_for_its_rows(vector_bytes, itemsize):
    lanes, sizes = vector_bytes // itemsize, [*range(1, 140), 255, 511, 513, 1025, 4097, 10**6]
    for length, rows in itertools.product(sizes, sizes):
        tilings = [layouts.contiguous(length, rows, lanes, itemsize)] + [
            layouts.side_by_side(length, rows, blocks, lanes, itemsize, may_fold)
            for blocks, may_fold in itertools.product((1, 10**6), (False, True))
        ]
        assert all(0 < x.tile_rows * itemsize <= layouts.MAX_TILE_BYTES for x in tilings), (length, rows)


def test_calls_from_several_python_threads(rng):
    inputs = [
        rng.standard_normal(shape, np.float32)
        for shape in [(1, 200_003), (3, 70_001), (999, 203), (40_000, 6)]
    ]

    def repeat(x):
        results = [np.asarray(js.log_softmax(x, temperature=0.9)) for _ in range(25)]
        return all(np.array_equal(result, results[0]) for result in results), results[0]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, (steady, result) in zip(inputs * 2, pool.map(repeat, inputs * 2), strict=True):
            assert steady
            np.testing.assert_array_equal(result, js.log_softmax(x, temperature=0.9))


def before_a_forbidden_page(values):
    """A JAX array, not a copy, that ends where readable memory does."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    placed = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    placed[...] = values
    array = jax.device_put(placed, may_alias=True)
    assert array.unsafe_buffer_pointer() == placed.ctypes.data
    return array


@linux_only
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *(((64, n), 1) for n in (3, 21, 203, 70_001)),
        *((shape, 0) for shape in [(64, 37), (4096, 37), (4, 1040), (1088, 3)]),
        *((shape, 1) for shape in [(64, 7, 3), (64, 21, 3), (64, 3, 21)]),
    ],
)
def test_nothing_is_read_past_the_end(shape, axis, rng):
    x, keep = rng.standard_normal(shape, np.float32), rng.random(shape) < 0.9
    assert_accurate(
        "softmax", js.softmax(before_a_forbidden_page(x), axis, before_a_forbidden_page(keep)), x, axis, keep
    )


@each_name
@pytest.mark.parametrize("axis", [-1, 1, (2, 3)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_forward_call_is_one_kernel_with_no_large_temporary(name, axis, dtype):
    x = jax.ShapeDtypeStruct((4, 300, 512, 512), dtype)
    keep = jax.ShapeDtypeStruct((4, 1, 512, 512), bool)
    compiled = jax.jit(lambda x, keep: ours(name)(x, axis, where=keep)).lower(x, keep).compile()
    assert uses_cpu_kernel(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < x.size // 16


def test_plain_jax_uses_no_kernel():
    assert not uses_cpu_kernel(compiled_text(ours("softmax", "xla"), np.zeros((64, 64), np.float32)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", ["exp", "log", "log1p", "tanh"])
def test_elementary_functions(function, dtype):
    with jax.enable_x64(dtype == "float64"), np.errstate(all="ignore"):
        info = np.finfo(dtype)
        sweep = np.geomspace(2.0**-100, info.max / 2, 20_000)
        x = np.concatenate(
            [sweep, -sweep, np.linspace(-60, 90, 20_001), [0, -1, 1, np.inf, -np.inf, np.nan]]
        ).astype(dtype)
        actual = Rows((0,), implementation="kernel").map(
            lambda _, x: getattr(jnp, function)(x), x, dtype=dtype
        )
        expected = getattr(np, function)(wide(x))
        may_flush = (expected != 0) & (np.abs(expected) < 2 * info.tiny)
        assert np.all(np.abs(wide(actual))[may_flush] <= 2 * info.tiny)
        assert ulps(np.asarray(actual)[~may_flush], expected[~may_flush], floor=0) <= 3


@pytest.mark.slow
def test_importing_starts_no_back_end_and_no_compiler():
    run_python("""
    import sys, jaxsoftmax, jax._src.xla_bridge as bridge
    assert not bridge.backends_are_initialized()
    assert not {"llvmlite", "hypothesis", "keras", "flax", "jax.experimental.pallas"} & set(sys.modules)
    """)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_struct_layouts_match_the_installed_header(tmp_path):
    def fields(struct):
        for name, kind in struct._fields_:
            offset = getattr(struct, name).offset
            if not name.startswith("_"):
                yield name, offset
            if issubclass(kind, ctypes.Structure):
                yield from ((f"{name}.{inner}", offset + within) for inner, within in fields(kind))

    structs = [
        s for s in vars(xla_ffi).values() if hasattr(s, "_fields_") and s is not xla_ffi._ExtensionBase
    ]
    checks = [
        f"static_assert(offsetof(XLA_FFI_{struct.__name__}, {name}) == {offset});"
        for struct in structs
        for name, offset in fields(struct)
    ]
    assert len(checks) > 50
    (tmp_path / "check.cc").write_text("\n".join(['#include "xla/ffi/api/c_api.h"', *checks]))
    command = ["g++", "-std=c++17", "-fsyntax-only", "-I", jax.ffi.include_dir(), tmp_path / "check.cc"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("step", [1, 3])
def test_new_lengths_reuse_kernels(step):
    """A kernel depends on how many blocks share a vector, of which there are at most seven cases."""
    names = set()
    for length in range(2, 2 + 40 * step, step):
        text = jax.jit(ours("softmax"), static_argnums=1).lower(np.ones((8, 4, length), "f"), 1).as_text()
        names |= set(re.findall(r"@(jaxsoftmax_\w+)", text))
    assert 0 < len(names) <= 8

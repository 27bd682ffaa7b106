"""Makes a kernel's Python into a function that XLA can call."""

import functools
import hashlib
import platform
import sys
import threading
from collections.abc import Callable, Iterable

import jax
import numpy as np
from llvmlite import ir

from jaxsoftmax._backends.cpu import simd, storage, target, threads
from jaxsoftmax._backends.cpu.simd import POINTER, Value
from jaxsoftmax._backends.cpu.xla_ffi import NULL, Frame

_SYSTEMS, _MACHINES = ("linux", "darwin"), ("x86_64", "aarch64", "arm64")
_compiling = threading.RLock()


def obstacle(dtypes: Iterable[np.dtype]) -> str | None:
    """What rules out every kernel on arrays of these types. On a machine without kernels, it raises."""
    if sys.platform not in _SYSTEMS or platform.machine() not in _MACHINES:
        raise RuntimeError(f"there are none for {sys.platform} on {platform.machine()}")
    for dtype in dtypes:
        lacks_instructions = dtype == storage.FLOAT16 and not target.processor().converts_float16
        if dtype not in storage.STORED_AS or lacks_instructions:
            return f"this CPU has no kernels for {dtype}"
    return None


def register(label: str, main: Callable[[Frame], None], task: Callable[[Frame, Value], None]) -> str:
    """Compiles a kernel, and returns its name for `jax.ffi.ffi_call`.

    `main` runs on the calling thread, and hands out numbered calls of `task` with `threads.run_tasks`.
    """
    module = ir.Module()
    threads.define(module, task)
    with simd.function(module, "handler", POINTER, POINTER) as (pointer,):
        frame = Frame(pointer)
        frame.answer_version_query()
        main(frame)
        simd.return_(NULL)
    with _compiling:
        return _register_source(label, str(module))


@functools.cache
def _register_source(label: str, source: str) -> str:
    # Named by its code, so that JAX's compilation cache can never pair a program with the wrong kernel.
    name = f"jaxsoftmax_{label}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    function = target.compile_function(source, "handler")
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function), platform="cpu")
    return name

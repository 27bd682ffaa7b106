"""The processor that kernels are compiled for, and the compiler."""

import dataclasses
import functools
import hashlib
import os
import platform
import subprocess
import sys
import threading
from collections.abc import Iterable

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from jaxsoftmax._cpu import simd, storage

CACHE_LINE = 64
DIGEST_LENGTH = 16

_SYSTEMS, _MACHINES = ("linux", "darwin"), ("x86_64", "aarch64", "arm64")

_TRIAL = """
import sys, llvmlite.binding as llvm
llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(*sys.argv[1:])
machine.emit_assembly(llvm.parse_assembly("define void @f() { ret void }"))
"""

_compiling = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Processor:
    vector_bytes: int
    converts_float16: bool

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def has_masks(self) -> bool:
        """Whether a masked load or store costs no more than a whole one."""
        return self.vector_bytes == 64


def unsupported(dtypes: Iterable[np.dtype]) -> str | None:
    """What rules out every kernel on arrays of these types. On a machine without kernels, it raises."""
    if sys.platform not in _SYSTEMS or platform.machine() not in _MACHINES:
        raise RuntimeError(f"there are none for {sys.platform} on {platform.machine()}")
    converts_float16 = processor().converts_float16
    for dtype in dtypes:
        if dtype not in storage.STORED_AS or (dtype == storage.FLOAT16 and not converts_float16):
            return f"this CPU has no kernels for {dtype}"
    return None


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features, complaint = _chosen_processor()
    if complaint:
        raise RuntimeError(f"LLVM refuses NUMBA_CPU_NAME or NUMBA_CPU_FEATURES: {complaint}")
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        name, features, opt=2, jit=True
    )


@functools.cache
def _chosen_processor() -> tuple[str, str, str]:
    """Its name, its features, and what LLVM has against them."""
    # These are the variables by which llvmlite's main user, Numba, is told to target an older CPU.
    name, features = os.environ.get("NUMBA_CPU_NAME", ""), os.environ.get("NUMBA_CPU_FEATURES")
    host = llvm.get_host_cpu_features()
    if name in ("", "host", "native"):
        name = llvm.get_host_cpu_name()
        if features is None:
            return name, host.flatten(), ""
    # An instruction that this processor lacks would kill the process.
    lacking = [f"-{feature}" for feature, is_present in host.items() if not is_present]
    features = ",".join(filter(None, [features, *lacking]))
    # So would LLVM itself, given a name that it does not know, so another process tries it first.
    trial = subprocess.run(
        [sys.executable, "-P", "-c", _TRIAL, name, features], capture_output=True, text=True
    )
    complaint = trial.stderr or (f"exit status {trial.returncode}" if trial.returncode else "")
    return name, features, complaint.partition("\n")[0]


@functools.cache
def processor() -> Processor:
    """Asks the compiler what it can use, since a CPU's name alone implies features that nothing lists."""
    module = ir.Module()
    with simd.function(module, "probe", simd.VOID, simd.POINTER) as (data,):
        simd.store(data, simd.load(data, simd.FLOAT16, 16).convert(simd.FLOAT32))
        simd.return_()
    assembly = _machine().emit_assembly(llvm.parse_assembly(str(module), llvm.create_context()))
    return Processor(64 if "zmm" in assembly else 32, converts_float16="__extendhfsf2" not in assembly)


def digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:DIGEST_LENGTH]


def compile_handler(source: str) -> int:
    """Compiles LLVM assembly, and returns the address of its function `handler`, which is never freed."""
    suffix = "_" + digest(source)
    with _compiling:
        engine = _engine()
        if not engine.get_function_address("handler" + suffix):
            engine.add_object_file(llvm.ObjectFileRef.from_data(_machine_code(source, suffix)))
            engine.finalize_object()
        return engine.get_function_address("handler" + suffix)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    """It holds every kernel's machine code, and no more. An engine for each would keep its IR too."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _machine())


def _machine_code(source: str, suffix: str) -> bytes:
    machine = _machine()
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        for function in module.functions:
            if not function.is_declaration:
                function.name += suffix
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        # Kernels do these by hand.
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return machine.emit_object(module)

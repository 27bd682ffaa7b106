"""The processor that kernels are compiled for, and the compiler."""

import ctypes
import dataclasses
import functools
import os
import subprocess
import sys
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from jaxsoftmax._backends.cpu import simd

CACHE_LINE = 64

_TRIAL = """
import sys, llvmlite.binding as llvm
llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(*sys.argv[1:])
machine.emit_assembly(llvm.parse_assembly("define void @f() { ret void }"))
"""

_engines: list[Any] = []  # Each owns a kernel's code, which XLA may call at any later time.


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


def _machine() -> Any:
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


def compile_function(source: str, name: str) -> Any:
    """Compiles LLVM assembly, and returns a ctypes pointer to one of its functions."""
    machine = _machine()
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # Done by hand.
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    _engines.append(engine)
    return ctypes.CFUNCTYPE(None)(engine.get_function_address(name))

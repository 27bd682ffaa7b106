"""CPU kernels: row formulas compiled to vector code by LLVM, and called through XLA's FFI."""

from jaxsoftmax._backends.cpu.dispatch import is_faster, is_fragmented, obstacle, run

__all__ = ["is_faster", "is_fragmented", "obstacle", "run"]

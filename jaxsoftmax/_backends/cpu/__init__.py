"""CPU kernels: row formulas compiled to vector code by LLVM, and called through XLA's FFI."""

from jaxsoftmax._backends.cpu.dispatch import is_faster, obstacle, rows_in_step, run

__all__ = ["is_faster", "obstacle", "rows_in_step", "run"]

"""Asks the operating system for huge pages.

A large array is usually fresh memory, which takes longer to map 4 kB at a time than to fill.
"""

import functools
import mmap
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsoftmax._backends.cpu import registry, simd
from jaxsoftmax._backends.cpu.simd import Value
from jaxsoftmax._backends.cpu.xla_ffi import Frame

HUGE_PAGE = 2**21
_MADV_HUGEPAGE = 14  # Linux's value. Pythons that were built against old headers lack it in `mmap`.
_SMALLEST_ARRAY = 2 * HUGE_PAGE  # It has a whole huge page however it is aligned.


def ask_for_huge_pages(array: Value, size: Value) -> None:
    """In a kernel, before it writes `array`."""
    if sys.platform == "linux":
        with simd.when(size >= _SMALLEST_ARRAY):
            skipped = -simd.address_of(array) & (mmap.PAGESIZE - 1)
            length = (size - skipped) & -mmap.PAGESIZE
            advice = simd.constant(_MADV_HUGEPAGE, simd.INT32)
            simd.call("madvise", simd.INT32, simd.offset(array, skipped), length, advice)


def prepare_memory(arrays: Sequence[Any]) -> None:
    """In a traced program, for arrays that XLA writes before any kernel can ask.

    This adds a call with no operands, which XLA runs first. Its results have the arrays' sizes and are
    never used, so XLA gives the arrays their memory. If it does not, only the gain is lost.
    """
    sizes = [x.size * x.dtype.itemsize for x in arrays]
    if sys.platform == "linux" and (large := [size for size in sizes if size >= _SMALLEST_ARRAY]):
        types = [jax.ShapeDtypeStruct((size,), np.int8) for size in large]
        jax.ffi.ffi_call(_target_name(len(large)), types, has_side_effect=True)(
            numbers=np.array(large, np.int64)
        )


class _NoHeader(NamedTuple):
    pass


@functools.cache
def _target_name(count: int) -> str:
    def main(frame: Frame) -> None:
        _, sizes = frame.numbers(_NoHeader)
        for position in range(count):
            ask_for_huge_pages(frame.result(position), next(sizes))

    return registry.register("prepare_memory", main, lambda frame, number: None)

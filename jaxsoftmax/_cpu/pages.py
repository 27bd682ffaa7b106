"""Asks the operating system for huge pages.

A large array is usually fresh memory, which takes longer to map 4 kB at a time than to fill.
"""

import mmap
import sys

from jaxsoftmax._cpu import simd
from jaxsoftmax._cpu.simd import Value

HUGE_PAGE = 2**21
_MADV_HUGEPAGE = 14  # Linux's value. Pythons that were built against old headers lack it in `mmap`.
SMALLEST_ARRAY = 2 * HUGE_PAGE  # It has a whole huge page however it is aligned.


def ask_for_huge_pages(array: Value, size: Value) -> None:
    """In a kernel, before it writes `array`."""
    if sys.platform == "linux":
        with simd.when(size >= SMALLEST_ARRAY):
            skipped = -simd.address_of(array) & (mmap.PAGESIZE - 1)
            length = (size - skipped) & -mmap.PAGESIZE
            advice = simd.constant(_MADV_HUGEPAGE, simd.INT32)
            simd.call("madvise", simd.INT32, simd.offset(array, skipped), length, advice)

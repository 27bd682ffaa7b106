"""Picks lanes out of vectors."""

from collections.abc import Callable

from jaxsoftmax._cpu import simd
from jaxsoftmax._cpu.simd import Integer, Value
from jaxsoftmax._cpu.vectors import across_lanes


def lane(vector: Value, number: Integer = 0) -> Value:
    memory = simd.stack_buffer(vector.ir.type.count * simd.bit_width(vector.element) // 8)
    simd.store(memory, vector)
    return simd.load(simd.offset(memory, number, vector.element), vector.element)


def reduce(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    return lane(across_lanes(combine, vector))


def count_lanes(mask: Value) -> Value:
    return simd.call(f"llvm.vector.reduce.add.v{mask.lanes}i32", simd.INT32, mask.convert(simd.INT32))


def compress(vector: Value, mask: Value) -> Value:
    """The lanes that `mask` picks, moved to the front."""
    return simd.intrinsic("experimental.vector.compress", vector, mask, vector)

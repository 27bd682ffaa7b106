"""How each dtype is held in memory, and how it becomes a vector to compute with."""

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxsoftmax._cpu import simd
from jaxsoftmax._cpu.simd import Value

BOOL, BFLOAT16, FLOAT16 = np.dtype(np.bool_), np.dtype(jnp.bfloat16), np.dtype(np.float16)

STORED_AS: dict[np.dtype, ir.Type] = {
    BOOL: simd.INT8,
    np.dtype(np.int32): simd.INT32,
    np.dtype(np.int64): simd.INT64,
    BFLOAT16: simd.INT16,
    FLOAT16: simd.INT16,
    np.dtype(np.float32): simd.FLOAT32,
    np.dtype(np.float64): simd.FLOAT64,
}


def computed_as(dtype: np.dtype) -> ir.Type:
    return simd.BOOL if dtype == BOOL else simd.FLOAT32 if dtype in (BFLOAT16, FLOAT16) else STORED_AS[dtype]


def decode(stored: Value, dtype: np.dtype) -> Value:
    if dtype == BFLOAT16:
        return (stored.convert(simd.INT32) << 16).reinterpret(simd.FLOAT32)
    return (stored.reinterpret(simd.FLOAT16) if dtype == FLOAT16 else stored).convert(computed_as(dtype))


def encode(value: Value, dtype: np.dtype) -> Value:
    value = value.convert(computed_as(dtype))
    if dtype == FLOAT16:
        return value.convert(simd.FLOAT16).reinterpret(simd.INT16)
    if dtype == BFLOAT16:
        bits = value.reinterpret(simd.INT32)
        # To nearest, ties to even. The carry could turn a NaN into something else, so NaN skips it.
        rounded = simd.where(value.equals(value), bits + 0x7FFF + ((bits >> 16) & 1), bits)
        return (rounded >> 16).convert(simd.INT16)
    return value.convert(STORED_AS[dtype])

"""A C function: `void f(const float *x, float *y, int64_t rows, int64_t columns)`."""

import ctypes
import math
from pathlib import Path

import numpy as np

from .._case import UNARY_OPS
from .._errors import TargetFault, require_choice
from .spec import Spec
from .target import Target

GUARD_BYTES = 4096
ALIGNMENT = 64
UNWRITTEN = 0xFF  # in every byte: a NaN in each format, and not the one that arithmetic makes


def load(spec: Spec, path: Path, symbol: str) -> Target:
    spec.refuse_calling_options(because="a C function takes one pointer to rows")
    require_choice("the op of a C function", spec.op or "softmax", UNARY_OPS)
    kernel = ctypes.CDLL(str(path))[symbol]
    kernel.argtypes, kernel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64], None

    def call(x: np.ndarray) -> np.ndarray:
        source = GuardedArray(x.shape, x.dtype)
        result = GuardedArray(x.shape[:1] if spec.op == "logsumexp" else x.shape, x.dtype)
        source.array[...] = x
        kernel(source.array.ctypes.data, result.array.ctypes.data, *x.shape)
        if not (source.guards_intact() and result.guards_intact()):
            raise TargetFault("wrote outside its buffers")
        x[...] = source.array  # so that the caller sees a write through the const pointer
        return result.array

    return spec.function_target(call, unbreakable=["dtype"])


class GuardedArray:
    """An array between two zones of NaN, which show stray writes and spoil the results of stray reads."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        size = math.prod(shape) * dtype.itemsize
        memory = np.full(size + 2 * GUARD_BYTES + ALIGNMENT, UNWRITTEN, np.uint8)
        start = GUARD_BYTES + -memory.ctypes.data % ALIGNMENT
        self.guards = (memory[:start], memory[start + size :])
        self.array = memory[start : start + size].view(dtype).reshape(shape)

    def guards_intact(self) -> bool:
        return all((guard == UNWRITTEN).all() for guard in self.guards)

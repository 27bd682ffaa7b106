"""Calls a kernel on each row, and shares the rows among threads."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxsoftmax._backends.cpu import dispatch, registry, simd, threads
from jaxsoftmax._backends.cpu.vectors import Line
from jaxsoftmax._backends.cpu.xla_ffi import Frame
from jaxsoftmax._backends.interface import RowCall, joint_shape
from jaxsoftmax._sampling.cpu.kernels import KERNELS

_ENTRIES_PER_THREAD = 2**17
_CLAIM = 2**14  # Entries that a thread takes at a time.


class _Sizes(NamedTuple):
    """What a kernel reads at run time. The distance between rows in each operand and result follows it."""

    rows: Any
    length: Any
    rows_per_claim: Any
    most_threads: Any


def is_faster(call: RowCall, operands: Sequence[ShapedArray]) -> bool:
    return True


def obstacle(call: RowCall, operands: Sequence[ShapedArray]) -> str | None:
    return dispatch.storage_obstacle(call, operands)


def run(call: RowCall, operands: Sequence[Array]) -> list[Array]:
    (axis,) = call.axes
    operands = [jnp.moveaxis(x, axis, -1) for x in operands]
    *batch, length = joint_shape(operands)
    rows, width = math.prod(batch), call.result_shape([length] * (len(batch) + 1))[axis]
    # An operand has a row for each row of the result, or one that they all share.
    operands = [x if x.size == x.shape[-1] else jnp.broadcast_to(x, (*batch, x.shape[-1])) for x in operands]
    results = [jax.ShapeDtypeStruct((*batch, width), dtype) for dtype in call.result_dtypes]
    arrays: list[Any] = [*operands, *results]
    strides = [x.shape[-1] * (x.size > x.shape[-1]) for x in arrays]
    sizes = _Sizes(rows, length, max(_CLAIM // length, 1), max(rows * length // _ENTRIES_PER_THREAD, 1))
    name = _target_name(call.name, call.operand_tree, tuple(x.dtype for x in arrays))
    outputs = jax.ffi.ffi_call(name, results)(*operands, numbers=np.array([*sizes, *strides], np.int64))
    return [jnp.moveaxis(x, -1, axis) for x in outputs]


@functools.cache
def _target_name(kernel: str, operand_tree: Any, dtypes: tuple[np.dtype, ...]) -> str:
    def task(frame: Frame, row: simd.Value) -> None:
        count = operand_tree.num_leaves
        sizes, strides = frame.numbers(_Sizes)
        arrays = [*map(frame.operand, range(count)), *map(frame.result, range(len(dtypes) - count))]
        lines = [Line(array, dtypes[i], 1).advanced(row * next(strides)) for i, array in enumerate(arrays)]
        KERNELS[kernel](sizes.length, *jax.tree.unflatten(operand_tree, lines[:count]), *lines[count:])

    def main(frame: Frame) -> None:
        sizes, _ = frame.numbers(_Sizes)
        threads.run_tasks(frame, sizes.rows, sizes.most_threads, sizes.rows_per_claim)

    return registry.register(kernel, main, task)

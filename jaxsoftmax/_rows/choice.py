"""Chooses the back end that runs a row formula."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any, cast

import jax
from jax import Array
from jax.core import ShapedArray

from jaxsoftmax._backends import xla
from jaxsoftmax._backends.fallback import KernelRefused, or_plain_jax
from jaxsoftmax._backends.interface import Kernels, RowCall, joint_shape
from jaxsoftmax._rows.lowering import Program
from jaxsoftmax._rows.partitioning import BROADCAST, Shards, even_split, partitioned


def run(program: Program, *operands: Array, call: RowCall, **_: Any) -> list[Array]:
    call = dataclasses.replace(call, on_gpu=program.platform == "cuda")
    module = call.kernel_modules.get(program.platform or "")
    obstacle = program.obstacle if module else "this platform has no kernels"
    if obstacle:
        refuse_kernel(call, obstacle)
    if obstacle or not module or call.implementation == "xla":
        return xla.run(call, operands)
    with or_plain_jax(functools.partial(refuse_kernel, call)):
        kernels = cast(Kernels, importlib.import_module(module))
        return (_run_on_device if program.sees_one_device else _run_partitioned)(kernels, call, *operands)
    return xla.run(call, operands)


def fuse(*context: Any, call: RowCall, **others: Any) -> Any:
    """`fusion.fuse`, for a call that may become a single CPU kernel."""
    if not call.is_formula or call.axis_name or call.implementation == "xla":
        return None
    with or_plain_jax(functools.partial(refuse_kernel, call)):
        from jaxsoftmax._rows import fusion  # It imports the kernels, which is slow.

        fused = fusion.fuse(call, *context)
        return fused and ({**others, "call": fused[0]}, fused[1])
    return None


def refuse_kernel(call: RowCall, obstacle: str) -> None:
    """Raises if the caller insisted on a kernel that `obstacle` rules out."""
    if call.implementation == "kernel":
        raise KernelRefused(f"{call.name}: implementation='kernel' is not available because {obstacle}")


def _takes_kernel(kernels: Kernels, call: RowCall, operands: Sequence[Array]) -> bool:
    types = [ShapedArray(x.shape, x.dtype) for x in operands]
    if math.prod(joint_shape(types)) == 0:
        return False
    if call.implementation is None and not kernels.is_faster(call, types):
        return False
    if obstacle := kernels.obstacle(call, types):
        refuse_kernel(call, obstacle)
    return obstacle is None


def _run_on_device(kernels: Kernels, call: RowCall, *operands: Array) -> list[Array]:
    if not _takes_kernel(kernels, call, operands):
        return xla.run(call, operands)
    if call.axis_name:
        from jaxsoftmax._backends import split_rows  # Like the kernels, it is slow to import.

        return split_rows.over_devices(lambda part, xs: _run_on_device(kernels, part, *xs), call, operands)
    return kernels.run(call, operands)


def _run_partitioned(kernels: Kernels, call: RowCall, *operands: Array) -> list[Array]:
    if not _takes_kernel(kernels, call, operands):
        return xla.run(call, operands)
    shape = joint_shape(operands)
    sides = [x.shape for x in operands], [call.result_shape(shape)] * len(call.result_dtypes)

    def split(_: Any, types: Sequence[Any]) -> Shards:
        largest = max(types, key=lambda x: x.size)
        names = [
            even_split(largest, axis) if call.is_formula or axis not in call.axes else ()
            for axis in range(len(shape))
        ]

        def spec(own: tuple[int, ...]) -> jax.P:
            return jax.P(*(names[axis] if size > 1 else None for axis, size in enumerate(own)))

        shard_call = dataclasses.replace(call, axis_name=sum((names[axis] for axis in call.axes), ()))

        def run_shard(*shards: Array) -> list[Array]:
            with or_plain_jax(functools.partial(refuse_kernel, call)):  # XLA calls this after lowering.
                return _run_on_device(kernels, shard_call, *shards)
            return xla.run(shard_call, shards)

        return Shards(run_shard, *([spec(own) for own in side] for side in sides))

    def dimensions(own: tuple[int, ...]) -> list[str]:
        return [f"d{axis}" if size == shape[axis] else BROADCAST for axis, size in enumerate(own)]

    named = ([dimensions(own) for own in side] for side in sides)
    return partitioned(lambda *whole: xla.run(call, whole), split, *named)(*operands)

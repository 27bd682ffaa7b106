"""Divides an attention call into tasks, and compiles and calls its kernel."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsoftmax._attention.cpu import backward, forward
from jaxsoftmax._attention.cpu.task import Access, Kernel, Sizes, Task
from jaxsoftmax._attention.operands import Adjoint, Operands, map_axes
from jaxsoftmax._backends.cpu import pages, registry, threads
from jaxsoftmax._backends.cpu.simd import Value
from jaxsoftmax._backends.cpu.xla_ffi import Frame

_MOST_FEATURES = 512  # This many take about 3 MB of workspace in each thread.
_ENOUGH_TASKS = 8  # Fewer heads than this are split by rows. Results must not depend on the thread count.
_FEWEST_ROWS = 96  # A smaller part would spend too much of its time on copying keys.
_WORK_PER_THREAD = 2**20  # Multiplications that take about as long as waking a thread.
_WORK_PER_CLAIM = 2**17


def can_run(operands: Operands, with_bias: bool) -> bool:
    return (
        not registry.obstacle(x.dtype for x in jax.tree.leaves(operands))
        and operands.lengths["h"] * operands.dtype.itemsize <= 4 * _MOST_FEATURES
        and not (with_bias and operands.bias.shape[-1] != operands.lengths["s"])
    )


def run(operands: Operands, adjoint: Adjoint | None = None, *, results: Any) -> list[Array]:
    """Runs the forward kernel, or given an adjoint the backward one."""
    arguments, lengths = (operands.with_spans(), adjoint), operands.lengths
    heads, rows = math.prod(operands.batch) * lengths["k"], lengths["t"] * lengths["g"]
    parts = max(min(_ENOUGH_TASKS // heads, rows // _FEWEST_ROWS), 1)
    if adjoint is None:
        parts = max(parts, -(-rows // forward.MOST_ROWS))
    elif results.bias is not None and results.bias.shape[-2] == 1:
        parts = 1  # All rows add to the same entries.

    # Each part has its own copy of the keys' gradients.
    copies = map_axes(lambda axes, _: parts if axes[0] == "s" else 1, results)
    types = jax.tree.map(lambda n, x: x.update(shape=(n, *x.shape)), copies, results)
    work = max(rows, 8) * max(lengths["s"], 16) * max(lengths["h"], 16)  # For one head; vectors are whole.
    sizes = Sizes(
        tasks=heads * parts,
        tasks_per_claim=1 + _WORK_PER_CLAIM // work,
        most_threads=1 + heads * work // _WORK_PER_THREAD,
        rows=rows,
        part_rows=-(-rows // parts),
        keys=lengths["s"],
        scale_bits=np.float64(operands.scale).view(np.int64),
        result_bytes=operands.query.size * operands.dtype.itemsize,
    )
    strides = map_axes(functools.partial(_strides, len(operands.batch)), (arguments, types))
    numbers = np.concatenate(
        [sizes, [*operands.batch, lengths["k"], parts], *jax.tree.leaves(strides)], dtype=np.int64
    )

    reads, writes = (_accesses(tree, lengths["g"]) for tree in (arguments, results))
    kernel = Kernel(reads, writes, operands.dtype, lengths["h"], len(operands.batch) + 2)
    name = _target_name(kernel, adjoint is None)
    # Keys get back their own shape. XLA would fuse a reshape with a cache's update, and so copy the cache.
    arrays = map_axes(lambda axes, x: x.squeeze(-2) if axes[0] == "s" else x, arguments)
    # Results are flat. To drop axes of length 1, XLA would change their layout, and so copy them.
    shaped = jax.tree.leaves(types)
    function = jax.ffi.ffi_call(name, [x.update(shape=(x.size,)) for x in shaped])
    flat = function(*jax.tree.leaves(arrays), numbers=numbers)
    outputs = [x.reshape(kind.shape) for x, kind in zip(flat, shaped, strict=True)]
    return [x[0] if len(x) == 1 else x.sum(0) for x in outputs]


def _accesses(tree: Any, group: int) -> tuple[Access, ...]:
    return tuple(
        Access(path[-1].name, x.dtype, 1 if path[-1].name in ("key", "value") else group, x.shape[-1] > 1)
        for path, x in jax.tree.leaves_with_path(tree)
    )


def _strides(batch_rank: int, axes: str, x: Any) -> np.ndarray:
    """In elements, and 0 where `x` is broadcast: for a task's coordinates, then position and group."""
    strides = [math.prod(x.shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(x.shape)]
    named = dict(zip(axes, strides[-4:], strict=True))
    part = strides[0] if x.ndim > batch_rank + 4 else 0
    return np.array(
        [*strides[-4 - batch_rank : -4], named["k"], part, named.get("t", named.get("s")), named["g"]]
    )


@functools.cache
def _target_name(kernel: Kernel, is_forward: bool) -> str:
    def task(frame: Frame, number: Value) -> None:
        (forward if is_forward else backward).run(Task(kernel, frame, number))

    def main(frame: Frame) -> None:
        sizes, _ = frame.numbers(Sizes)
        pages.ask_for_huge_pages(frame.result(0), sizes.result_bytes)
        threads.run_tasks(frame, sizes.tasks, sizes.most_threads, sizes.tasks_per_claim)

    return registry.register("attention" if is_forward else "attention_backward", main, task)

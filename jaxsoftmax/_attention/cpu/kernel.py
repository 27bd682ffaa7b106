"""Divides an attention call into tasks, and launches them."""

import dataclasses
import math

import jax
import numpy as np
from jax import Array

from jaxsoftmax._attention.cpu import backward, forward
from jaxsoftmax._attention.cpu.task import AttentionSizes, HeadShape, Task
from jaxsoftmax._attention.op import AttentionOp
from jaxsoftmax._attention.operands import Operands, Result, axes_of, batch_of, by_name
from jaxsoftmax._core.dims import ArrayType, Tree
from jaxsoftmax._cpu.launch import Body, CpuKernel, Launched, Strided, Tasks, launch, numbered_dims
from jaxsoftmax._cpu.simd import Value, ceil_divide

_MOST_FEATURES = 512  # This many take about 3 MB of workspace in each thread.
_ENOUGH_TASKS = 8  # Fewer heads than this are split by rows. Results must not depend on the thread count.
_FEWEST_ROWS = 96  # A smaller part would spend too much of its time on copying keys.
_WORK_PER_THREAD = 2**20  # Multiplications that take about as long as waking a thread.
_WORK_PER_CLAIM = 2**17


class AttentionKernel(CpuKernel[AttentionOp]):
    """The forward kernel or, if an `Adjoint` follows the operands, the backward one."""

    def unsupported(self, *types: Tree) -> str | None:
        operands = types[0]
        if operands.lengths["h"] * operands.dtype.itemsize > 4 * _MOST_FEATURES:
            return f"a head may have at most {4 * _MOST_FEATURES // operands.dtype.itemsize} features"
        bias = by_name(self.op.result_types(operands)).get("bias")
        if bias is not None and bias.shape[-1] != operands.lengths["s"]:
            return "a bias that is broadcast over the keys has no kernel for its gradient"
        return super().unsupported(*types)

    def __call__(self, *arguments: Tree) -> Result | Operands:
        operands, *adjoint = arguments
        batch, lengths = batch_of(arguments), operands.lengths
        results = self.op.result_types(operands)
        heads, rows = math.prod(batch) * lengths["k"], lengths["t"] * lengths["g"]
        parts = max(min(_ENOUGH_TASKS // heads, rows // _FEWEST_ROWS), 1)
        if not adjoint:
            parts = max(parts, ceil_divide(rows, forward.MOST_ROWS))
        elif results.bias is not None and results.bias.shape[-2] == 1:
            parts = 1  # All rows add to the same entries.

        # For one head. Vectors are whole.
        work = max(rows, 8) * max(lengths["s"], 16) * max(lengths["h"], 16)
        sizes = AttentionSizes(
            batch=batch,
            key_heads=lengths["k"],
            parts=parts,
            rows=rows,
            part_rows=ceil_divide(rows, parts),
            keys=lengths["s"],
            scale_bits=np.float64(operands.scale).view(np.int64),
        )
        given = by_name((operands.with_spans(), adjoint))
        narrow = frozenset(name for name, x in given.items() if x.shape[-1] == 1)
        outputs = {name: _output(name, x, batch, parts) for name, x in by_name(results).items()}
        flat = launch(
            _AttentionBody(bool(adjoint), HeadShape(operands.dtype, lengths["h"], lengths["g"], narrow)),
            tasks=Tasks(heads * parts, 1 + heads * work // _WORK_PER_THREAD, 1 + _WORK_PER_CLAIM // work),
            sizes=sizes,
            inputs={name: _input(name, x) for name, x in given.items()},
            outputs=outputs,
        )
        shaped = {name: flat[name].reshape(tuple(x.dims.values())) for name, x in outputs.items()}
        return type(results)(**{name: x[0] if len(x) == 1 else x.sum(0) for name, x in shaped.items()})


def _dims(name: str, shape: tuple[int, ...]) -> dict[str, int]:
    return numbered_dims("b", shape[:-4]) | dict(zip(axes_of(name), shape[-4:], strict=True))


def _input(name: str, x: Array) -> Strided:
    # Keys get back their own shape. XLA would fuse a reshape with a cache's update, and so copy the cache.
    return Strided(x.squeeze(-2) if axes_of(name)[0] == "s" else x, _dims(name, x.shape))


def _output(name: str, x: ArrayType, batch: tuple[int, ...], parts: int) -> Strided:
    """Each part has its own copy of the keys' gradients."""
    dims = {"part": parts if axes_of(name)[0] == "s" else 1} | _dims(name, (*batch, *x.shape))
    # It is flat. To drop axes of length 1, XLA would change its layout, and so copy it.
    return Strided(jax.ShapeDtypeStruct((math.prod(dims.values()),), x.dtype), dims)


@dataclasses.dataclass(frozen=True)
class _AttentionBody(Body[AttentionSizes]):
    is_backward: bool
    head: HeadShape

    @property
    def name(self) -> str:
        return "attention_backward" if self.is_backward else "attention"

    def task(self, call: Launched[AttentionSizes], number: Value) -> None:
        (backward.differentiate if self.is_backward else forward.attend)(Task(self.head, call, number))

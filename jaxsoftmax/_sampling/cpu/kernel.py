"""Runs a kernel on each row, and shares the rows among threads."""

import dataclasses
import math
from typing import NamedTuple

import jax

from jaxsoftmax._core.dims import ArrayType, Tree
from jaxsoftmax._cpu.launch import (
    Body,
    CpuKernel,
    Launched,
    Strided,
    Tasks,
    coordinates,
    launch,
    numbered_dims,
)
from jaxsoftmax._cpu.simd import Number, Value
from jaxsoftmax._rows.call import joint_shape
from jaxsoftmax._sampling.cpu.bodies import ON_ONE_ROW
from jaxsoftmax._sampling.op import WholeRowOp

_ENTRIES_PER_THREAD = 2**17
_CLAIM = 2**14  # Entries that a thread takes at a time.


class _BatchSizes(NamedTuple):
    batch: tuple[Number, ...]
    length: Number


class WholeRowKernel(CpuKernel[WholeRowOp]):
    def __call__(self, *arguments: Tree) -> Tree:
        *batch, length = joint_shape(jax.tree.leaves(arguments))
        rows, sizes = math.prod(batch), _BatchSizes(tuple(batch), length)
        tasks = Tasks(rows, max(rows * length // _ENTRIES_PER_THREAD, 1), max(_CLAIM // length, 1))
        inputs, outputs = jax.tree.map(_strided, (arguments, self.op.dims(*arguments).results))
        return launch(_EachRow(self.op.name), tasks=tasks, sizes=sizes, inputs=inputs, outputs=outputs)


def _strided(x: ArrayType) -> Strided:
    return Strided(x, numbered_dims("b", x.shape[:-1]) | {"class": x.shape[-1]})


@dataclasses.dataclass(frozen=True)
class _EachRow(Body[_BatchSizes]):
    name: str = ""

    def task(self, call: Launched[_BatchSizes], number: Value) -> None:
        row = coordinates(number, numbered_dims("b", call.sizes.batch))
        inputs, outputs = jax.tree.map(lambda buffer: buffer.at(row), (call.inputs, call.outputs))
        ON_ONE_ROW[self.name](call.sizes.length, *inputs, outputs)

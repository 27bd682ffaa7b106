"""Runs a kernel on each row, and shares the rows among threads."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxsoftmax._core.dims import ArrayType, Dims, Tree
from jaxsoftmax._cpu.launch import CpuKernel, Launched, Strided, coordinates, launch
from jaxsoftmax._cpu.simd import Number, Value
from jaxsoftmax._rows.call import joint_shape
from jaxsoftmax._sampling.cpu.bodies import ON_ONE_ROW

_ENTRIES_PER_THREAD = 2**17
_CLAIM = 2**14  # Entries that a thread takes at a time.


class _RowSizes(NamedTuple):
    batch: tuple[Number, ...]
    rows: Number
    length: Number
    rows_per_claim: Number
    most_threads: Number


@dataclasses.dataclass(frozen=True)
class WholeRowKernel(CpuKernel):
    name: str
    dims: Callable[..., Dims]

    def __call__(self, *arguments: Tree) -> Tree:
        *batch, length = joint_shape(jax.tree.leaves(arguments))
        rows = math.prod(batch)
        sizes = _RowSizes(
            tuple(batch), rows, length, max(_CLAIM // length, 1), max(rows * length // _ENTRIES_PER_THREAD, 1)
        )
        inputs, outputs = jax.tree.map(_strided, (arguments, self.dims(*arguments).results))
        return launch(_Body(self.name), sizes=sizes, inputs=inputs, outputs=outputs)


def _strided(x: ArrayType) -> Strided:
    return Strided(x, _named(x.shape[:-1]) | {"class": x.shape[-1]})


def _named(batch: tuple[Number, ...]) -> dict[str, Number]:
    return {f"b{axis}": size for axis, size in enumerate(batch)}


@dataclasses.dataclass(frozen=True)
class _Body:
    name: str

    def main(self, call: Launched[_RowSizes]) -> None:
        call.run_tasks(call.sizes.rows, call.sizes.most_threads, call.sizes.rows_per_claim)

    def task(self, call: Launched[_RowSizes], number: Value) -> None:
        row = coordinates(number, _named(call.sizes.batch))
        inputs, outputs = jax.tree.map(lambda buffer: buffer.at(row), (call.inputs, call.outputs))
        ON_ONE_ROW[self.name](call.sizes.length, *inputs, outputs)

"""The one way to call a CPU kernel. It gets its sizes and buffers by name, as they were given."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from llvmlite import ir

from jaxsoftmax._core import compile_time_split
from jaxsoftmax._core.dims import ArrayType, Tree, numbered
from jaxsoftmax._core.op import Kernel, SomeOp
from jaxsoftmax._cpu import compiler, loader, pages, simd, threads, xla_ffi
from jaxsoftmax._cpu.simd import Integer, Number, Value
from jaxsoftmax._cpu.vectors import Line
from jaxsoftmax._cpu.xla_ffi import Frame

Sizes = TypeVar("Sizes")


class CpuKernel(Kernel[SomeOp]):
    """A kernel that calls `launch`."""

    def unsupported(self, *types: Tree) -> str | None:
        """It raises if this machine can run no kernel at all."""
        reason = compiler.unsupported(x.dtype for x in jax.tree.leaves(types))
        loader.register()  # A program from the compilation cache needs it, though it reaches no `launch`.
        return reason


class Tasks(NamedTuple):
    """How a call's work is shared."""

    total: Number
    most_threads: Number
    claim: Number = 1
    """How many a thread takes at a time."""


@dataclasses.dataclass(frozen=True)
class Strided:
    """An array, or a result's type, whose memory a kernel is to see as these dimensions, outermost first."""

    array: ArrayType
    dims: Mapping[str, int]

    @property
    def strides(self) -> dict[str, int]:
        """In elements. A dimension of length 1 broadcasts."""
        sizes = list(self.dims.values())
        return {name: math.prod(sizes[i + 1 :]) * (sizes[i] > 1) for i, name in enumerate(self.dims)}


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array as a kernel sees it."""

    start: Value
    dtype: np.dtype
    strides: Mapping[str, Value]

    def at(self, coordinates: Mapping[str, Integer], lanes: int = 1) -> Line:
        """The values from this place on. A dimension that the array lacks is broadcast."""
        steps = (coordinates[name] * stride for name, stride in self.strides.items() if name in coordinates)
        return Line(self.start, self.dtype, lanes).advanced(sum(steps))


@dataclasses.dataclass(frozen=True)
class Launched(Generic[Sizes]):
    """The arguments of `launch`, with a run-time `Value` for each size and a `Buffer` for each array."""

    frame: Frame
    tasks: Tasks
    sizes: Sizes
    inputs: Tree
    outputs: Tree
    scratch: Tree


class Body(Generic[Sizes]):
    """A kernel's code. Make it a frozen dataclass, so that equal bodies share their machine code."""

    @property
    def name(self) -> str:
        return type(self).__name__.strip("_")

    def main(self, call: Launched[Sizes]) -> None:
        """Runs on the calling thread."""
        threads.run_tasks(call.frame, *call.tasks)

    def task(self, call: Launched[Sizes], number: Value) -> None:
        """Runs once for each task, on any thread."""


def launch(
    body: Body[Sizes],
    *,
    tasks: Tasks,
    sizes: Sizes,
    inputs: Tree,
    outputs: Tree,
    scratch: Tree = None,
    donated: int | None = None,
    has_side_effect: bool = False,
) -> Tree:
    """Runs `body`, and returns `outputs` with arrays for their types. Sizes and arrays come in any pytrees.

    XLA allocates `scratch` for the length of the call. The first output takes the memory of the input
    that is number `donated` among their leaves.
    """
    arrays, tree = jax.tree.flatten((inputs, outputs, scratch))
    strided = [x if isinstance(x, Strided) else Strided(x, {}) for x in arrays]
    given, wanted = (len(jax.tree.leaves(x)) for x in (inputs, outputs))
    operands, results = [x.array for x in strided[:given]], [x.array for x in strided[given:]]
    output_bytes = [math.prod(x.shape) * x.dtype.itemsize for x in results[:wanted]]
    numbers, number_tree = jax.tree.flatten((tasks, sizes, [x.strides for x in strided], output_bytes))
    signature = _Signature(number_tree, tree, tuple(x.array.dtype for x in strided))

    attributes: dict[str, object] = {xla_ffi.NUMBERS: np.array(numbers, np.int64)}
    if compile_time_split.is_active():
        name, attributes[xla_ffi.TEXT] = loader.TARGET, _embedded(body, signature)
    else:
        name = _registered(body, signature)
    function = jax.ffi.ffi_call(
        name,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        vmap_method="sequential",
        input_output_aliases={} if donated is None else {donated: 0},
        has_side_effect=has_side_effect,
    )
    return jax.tree.unflatten(jax.tree.structure(outputs), function(*operands, **attributes)[:wanted])


class _Signature(NamedTuple):
    numbers: PyTreeDef
    arrays: PyTreeDef
    dtypes: tuple[np.dtype, ...]

    def read(self, frame: Frame) -> tuple[Launched, list[Value]]:
        """The call, and the bytes in each output."""
        tasks, sizes, strides, output_bytes = self.numbers.unflatten(frame.numbers(self.numbers.num_leaves))
        given = self.arrays.children()[0].num_leaves
        starts = itertools.chain(map(frame.operand, range(given)), map(frame.result, itertools.count()))
        buffers = [Buffer(next(starts), *pair) for pair in zip(self.dtypes, strides, strict=True)]
        return Launched(frame, tasks, sizes, *self.arrays.unflatten(buffers)), output_bytes


def _source(body: Body, signature: _Signature) -> str:
    module = ir.Module()
    threads.define(module, lambda frame, number: body.task(signature.read(frame)[0], number))
    with xla_ffi.handler(module) as frame:
        call, output_bytes = signature.read(frame)
        for output, size in zip(jax.tree.leaves(call.outputs), output_bytes, strict=True):
            pages.ask_for_huge_pages(output.start, size)
        body.main(call)
        simd.return_(xla_ffi.NULL)
    return str(module)


@functools.cache
def _registered(body: Body, signature: _Signature) -> str:
    source = _source(body, signature)
    # Named by its code, so that JAX's compilation cache can never pair a program with the wrong kernel.
    name = f"jaxsoftmax_{body.name}_{compiler.digest(source)}"
    xla_ffi.register(name, compiler.compile_handler(source))
    return name


@functools.cache
def _embedded(body: Body, signature: _Signature) -> str:
    return loader.embed(_source(body, signature))


def numbered_dims(prefix: str, sizes: Sequence[Number]) -> dict[str, Number]:
    """A run of dimensions that have no names of their own, such as a batch."""
    return dict(zip(numbered(prefix, len(sizes)).split(), sizes, strict=True))


def coordinates(number: Value, extents: Mapping[str, Value]) -> dict[str, Value]:
    """`np.unravel_index`, by name. The last dimension moves fastest."""
    found = {}
    for name, extent in reversed(list(extents.items())[1:]):
        found[name], number = number % extent, number // extent
    return dict.fromkeys(list(extents)[:1], number) | found

"""Splits an operation once XLA has chosen its shardings, which it does while it compiles.

XLA calls back into Python for that, through `custom_partitioning`. As JAX provides it, that needs the
program's devices and mesh at lowering, and defeats the compilation cache. Neither is so here.
"""

import functools
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir
from jax.interpreters.mlir import ir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxsoftmax._core import jax_internals
from jaxsoftmax._core.call import Call, Runner
from jaxsoftmax._core.dims import Axes
from jaxsoftmax._core.partitioning import Split

_MESH_AXIS = "jaxsoftmax_{}".format


def is_active() -> bool:
    """Whether XLA has called back. If the program comes from the compilation cache, it never does."""
    try:
        lax.axis_size(_MESH_AXIS(0))
    except NameError:
        return False
    return True


def unsupported(module: mlir.ModuleContext) -> str | None:
    if isinstance(module.axis_context, mlir.SPMDAxisContext):
        return "`shard_map` leaves some mesh axes to the compiler"
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return "automatic sharding needs `jax_use_shardy_partitioner`"
    if module.lowering_parameters.for_export or not _devices(module):
        return "automatic sharding needs real devices, and a program that is compiled where it is lowered"
    if jax_internals.partitioning_callbacks() is None:
        return "this JAX keeps its partitioning callbacks elsewhere"
    return None


def _devices(module: mlir.ModuleContext) -> tuple[jax.Device, ...]:
    """Any devices serve, if there are enough: a shard's code knows them only by their position."""
    count = module.axis_context.num_devices  # type: ignore[union-attr]
    devices = module.backend.devices() if module.backend else []
    return tuple(devices[:count]) if len(devices) >= count else ()


def lower(run: Runner, call: Call, ctx: mlir.LoweringRuleContext, *values: ir.Value) -> Sequence[ir.Value]:
    module, dims = ctx.module_context, call.dims(ctx.avals_in)  # type: ignore[arg-type]
    devices = _devices(module)

    def partition(_: object, types: Sequence[jax.ShapeDtypeStruct], __: object) -> tuple[object, ...]:
        mesh, specs = _mesh_and_specs(devices, types)
        split = Split.following(dims, specs, mesh.shape)

        def run_shard(*shards: Array) -> tuple[Array, ...]:
            # A shard has no sharding of its own.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), call.settings.restored():
                return tuple(split.run_shard(run, call, *shards))

        sides = split.result_specs, split.operand_specs
        return mesh, run_shard, *(tuple(NamedSharding(mesh, spec) for spec in side) for side in sides)

    definition = jax.make_jaxpr(functools.partial(call.reference, None))(*ctx.avals_in)
    function = custom_partitioning(lambda *operands: tuple(jaxpr_as_fun(definition)(*operands)))
    rule = f"{_factors(dims.operands, 'operand')} -> {_factors(dims.results, 'result')}"
    function.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    with_devices = module.replace(axis_context=mlir.ShardingContext(len(devices), devices))
    results = mlir.lower_fun(function)(ctx.replace(module_context=with_devices), *values)
    identity = call.op, call.settings, rule, definition, module.platforms, devices
    _name_by_content(module, results[0].owner.operation, repr(identity))
    return results


def _factors(arrays: Sequence[Axes], owner: str) -> str:
    return ", ".join(
        " ".join(name or f"{owner}{i}_{axis}" for axis, name in enumerate(axes.names))
        for i, axes in enumerate(arrays)
    )


def _name_by_content(module: mlir.ModuleContext, operation: ir.Operation, description: str) -> None:
    """JAX names a callback by its address, so that no two processes would lower the same program."""
    callbacks = jax_internals.partitioning_callbacks()
    assert callbacks is not None
    name = hashlib.sha256(_library_digest() + re.sub(r" at 0x\w+", "", description).encode()).hexdigest()
    callback = callbacks[ir.StringAttr(operation.attributes["backend_config"]).value.encode()]
    module.add_keepalive(callbacks.setdefault(name.encode(), callback))
    operation.attributes["backend_config"] = ir.StringAttr.get(name)


@functools.cache
def _library_digest() -> bytes:
    """The cache cannot see the code that a callback will give, so another release must miss it."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _mesh_and_specs(
    devices: Sequence[jax.Device], types: Sequence[jax.ShapeDtypeStruct]
) -> tuple[Mesh, list[jax.P]]:
    """XLA says which block of each array each device holds. This finds a mesh on which those are specs.

    Its axes have prime lengths, so it can also describe a part of one of the user's axes.
    """
    count, starts = len(devices), []
    for x in types:
        blocks = x.sharding.devices_indices_map((count,) * x.ndim)
        starts += [[blocks[device][axis].start or 0 for device in devices] for axis in range(x.ndim)]
    sizes, steps = zip(*reversed(list(_mesh_axes(np.reshape(starts, (-1, count))))), strict=True)
    names = list(map(_MESH_AXIS, range(len(sizes))))
    entries = (tuple(names[i] for i in np.argsort(-own) if own[i] > 0) for own in np.transpose(steps))
    specs = [jax.P(*(next(entries) for _ in range(x.ndim))) for x in types]
    return Mesh(np.reshape(np.array(devices), sizes), names), specs


def _mesh_axes(starts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """From the innermost on: each axis's length, and how far a step along it moves each row of `starts`."""
    rows, count = starts.shape
    for size in (size for size in range(2, count + 1) if count % size == 0):
        grouped = starts.reshape(rows, count // size, size)
        steps = np.diff(grouped)
        is_even = (steps == steps[:, :1, :1]).all()
        if is_even or size == count:  # What no mesh describes is gathered.
            yield size, steps[:, 0, 0] * is_even
            yield from _mesh_axes(grouped[..., 0])
            return

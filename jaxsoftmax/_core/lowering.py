"""Chooses what runs an operation, once the platform and the number of devices are known."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jaxsoftmax._core import compile_time_split
from jaxsoftmax._core.call import Call, Runner
from jaxsoftmax._core.fallback import or_plain_jax
from jaxsoftmax._core.op import Kernel, Platform
from jaxsoftmax._core.partitioning import on_explicit_shards
from jaxsoftmax._core.producers import Source
from jaxsoftmax._core.sharded_types import explicit_mesh_of

Context = mlir.LoweringRuleContext


def fuse(choose: Runner, ctx: Context, *values: ir.Value, call: Call) -> Sequence[ir.Value]:
    """The first step, which sees each call in its place. `choose` leads to the second."""
    module = ctx.module_context
    sources = [Source(value, x.shape, x.dtype) for value, x in zip(values, _types(ctx), strict=True)]
    is_on_one_cpu = list(module.platforms) == ["cpu"] and _sees_one_device(module)
    may_fuse = is_on_one_cpu and not call.batch_rank and not module.lowering_parameters.for_export
    with call.settings.restored():
        with or_plain_jax(call.op):
            kernel = call.op.kernel("cpu") if may_fuse and call.op.implementation != "xla" else None
            if fused := kernel and kernel.fused(module.symbol_table, *call.tree.unflatten(sources)):
                sources, tree = jax.tree.flatten(tuple(fused[1]))
                call = dataclasses.replace(call, op=fused[0], tree=tree)
        if tuple(x.value for x in sources) != values:
            model = _types(ctx)[0]
            whole = model.sharding.update(spec=jax.P())
            stored = [
                model.update(shape=tuple(x.value.type.shape), dtype=x.dtype, sharding=whole) for x in sources
            ]
            ctx = ctx.replace(avals_in=stored)

        def in_their_shapes(*arrays: Array) -> list[Array]:
            return choose(*(x.reshape(own.shape) for x, own in zip(arrays, sources, strict=True)), call=call)

        return mlir.lower_fun(in_their_shapes)(ctx, *(x.value for x in sources))


def choose(
    again: Runner, platform: Platform, ctx: Context, *values: ir.Value, call: Call
) -> Sequence[ir.Value]:
    """The second step: a kernel, plain JAX, or `again` on each shard."""
    op, module = call.op, ctx.module_context

    def lower(function: Callable[..., list[Array]]) -> Sequence[ir.Value]:
        return mlir.lower_fun(function)(ctx, *values)

    with call.settings.restored():
        kernel = _choose_kernel(call, platform, ctx)
        if kernel or not op.xla_can_partition:
            mesh = None if compile_time_split.is_active() else explicit_mesh_of(_types(ctx))
            is_alone = _sees_one_device(module)
            # Inside a `shard_map` that leaves automatic axes there can be no kernel.
            if mesh and not (op.xla_can_partition and (is_alone or mesh.auto_axes)):
                return lower(functools.partial(on_explicit_shards, again, call, mesh))
            if is_alone:
                return lower(functools.partial(_run_kernel, kernel, call, platform))
            if reason := compile_time_split.unsupported(module):
                op.refuse_kernel(reason)
            else:
                with or_plain_jax(op):
                    return compile_time_split.lower(again, call, ctx, *values)
        return lower(functools.partial(call.reference, platform))


def _choose_kernel(call: Call, platform: Platform, ctx: Context) -> Kernel | None:
    op, types = call.op, call.types(_types(ctx))
    if op.implementation == "xla" or any(0 in x.shape for x in _types(ctx)):
        return None
    with or_plain_jax(op):
        if ctx.module_context.lowering_parameters.for_export:
            op.refuse_kernel("an exported program must run without jaxsoftmax")
        elif (kernel := op.kernel(platform)) is None:
            op.refuse_kernel("this platform has no kernels for it")
        elif op.implementation == "kernel" or kernel.is_faster(*types):
            if (reason := kernel.unsupported(*types)) is None:
                return kernel
            op.refuse_kernel(reason)
    return None


def _run_kernel(kernel: Kernel | None, call: Call, platform: Platform, *operands: Array) -> list[Array]:
    if kernel:
        with or_plain_jax(call.op):
            return call.apply(kernel, *operands)
    return call.reference(platform, *operands)


def _types(ctx: Context) -> list[ShapedArray]:
    return list(ctx.avals_in)  # type: ignore[arg-type]


def _sees_one_device(module: mlir.ModuleContext) -> bool:
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return all(size == 1 or name in context.manual_axes for name, size in context.mesh.shape.items())
    return context.num_devices == 1

"""Defines primitives whose back end is chosen at lowering."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax._src.interpreters.mlir import reshape
from jax.interpreters import ad, mlir

from jaxsoftmax._derivative_rules import Primitive, new_primitive

_KERNEL_PLATFORMS = ("cpu", "cuda")


def inlined_jit(static_argnums: int | tuple[int, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for eager calls. It leaves no boundary in a caller's trace, so lowering sees past it."""
    inline = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
    return functools.partial(jax.jit, static_argnums=static_argnums, inline=inline)


class Program(NamedTuple):
    """What a choice of back end depends on, besides the operands."""

    platform: str | None
    """None on a platform without kernels."""
    obstacle: str | None
    """Why this program can have no kernels, and no partitioning of our own."""
    sees_one_device: bool


def define_primitive(
    name: str, choose: Callable[..., list[Array]], result_types: Callable[..., Any]
) -> Primitive:
    """A primitive that lowers as the JAX function `choose(program, *operands, **parameters)`."""

    def lower(platform: str | None, ctx: mlir.LoweringRuleContext, *values: Any, **parameters: Any) -> Any:
        program = Program(platform, _obstacle(ctx), _sees_one_device(ctx.module_context.axis_context))
        return mlir.lower_fun(functools.partial(choose, program))(ctx, *values, **parameters)

    primitive = _primitive(name, result_types)
    for platform in (None, *_KERNEL_PLATFORMS):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    return primitive


def define_fusing_primitive(
    name: str, choose: Callable[..., list[Array]], result_types: Callable[..., Any], fuse: Callable[..., Any]
) -> Primitive:
    """As `define_primitive`, but on one CPU `fuse` first sees what makes the operands.

    `fuse(values, types, functions, **parameters)` returns new parameters and `Source`s, or None.
    """
    # JAX lowers equal calls only once, and out of context. So the choice, which is slow, is a second step.
    chosen = define_primitive(f"chosen_{name}", choose, result_types)

    def lower(ctx: mlir.LoweringRuleContext, *values: Any, **parameters: Any) -> Any:
        module = ctx.module_context
        on_one_cpu = list(module.platforms) == ["cpu"] and _sees_one_device(module.axis_context)
        may_fuse = on_one_cpu and not _obstacle(ctx)
        if may_fuse and (fused := fuse(values, ctx.avals_in, module.symbol_table, **parameters)):
            parameters, sources = fused
            types = [ctx.avals_out[0].update(shape=x.shape, dtype=x.dtype) for x in sources]
            values = tuple(reshape(ctx, x.value, kind) for x, kind in zip(sources, types, strict=True))
            ctx = ctx.replace(avals_in=types)
        return mlir.lower_fun(chosen.bind)(ctx, *values, **parameters)

    primitive = _primitive(name, result_types)
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


def _primitive(name: str, result_types: Callable[..., Any]) -> Primitive:
    primitive = new_primitive(name, result_types)

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(parameters: tuple[tuple[str, Any], ...], *operands: Array) -> list[Array]:
        return primitive.bind(*operands, **dict(parameters))

    @primitive.def_impl
    def _(*operands: Array, **parameters: Any) -> list[Array]:
        with jax.disable_jit(False):
            return compiled(tuple(parameters.items()), *operands)

    prim_requires_devices_during_lowering.add(primitive)  # `custom_partitioning` asks for them.
    return primitive


def tangents_of(function: Callable[..., Any], operands: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """For a primitive's JVP rule: differentiates its plain JAX form, in the operands that move."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Array) -> Any:
        replaced = dict(zip(moving, values, strict=True))
        return function(*(replaced.get(i, x) for i, x in enumerate(operands)))

    return jax.jvp(of_moving, [operands[i] for i in moving], [tangents[i] for i in moving])[1]


def _sees_one_device(context: Any) -> bool:
    if isinstance(context, mlir.SPMDAxisContext):
        return all(size == 1 or name in context.manual_axes for name, size in context.mesh.shape.items())
    return bool(context.num_devices == 1)


def _obstacle(ctx: mlir.LoweringRuleContext) -> str | None:
    context = ctx.module_context.axis_context
    if ctx.module_context.lowering_parameters.for_export:
        return "an exported program must run without jaxsoftmax"
    if _sees_one_device(context):
        return None
    if isinstance(context, mlir.SPMDAxisContext):
        return "`shard_map` leaves some mesh axes to the compiler"
    if context.abstract_mesh is None or context.device_assignment is None:
        return "the program runs on several devices without a concrete mesh"
    return None

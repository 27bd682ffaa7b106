"""The JAX primitive that carries every operation through transformations, until it is lowered."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxsoftmax._core import compile_time_split, jax_internals, lowering
from jaxsoftmax._core.call import Call, map_batch
from jaxsoftmax._core.derivatives import new_primitive
from jaxsoftmax._core.dims import Tree, sum_to
from jaxsoftmax._core.op import Op
from jaxsoftmax._core.partitioning import Split, on_explicit_shards
from jaxsoftmax._core.settings import Settings
from jaxsoftmax._core.sharded_types import explicit_mesh, sharded_like, varying_axes


def bind(op: Op, *arguments: Tree) -> Tree:
    """Applies an operation."""
    operands, tree = jax.tree.flatten(arguments)
    call = Call(op, tree, Settings.current())
    return call.result_tree(operands).unflatten(_bind(call, operands))


def _bind(call: Call, operands: Sequence[Array]) -> list[Array]:
    if reason := _needs_plain_jax(call.op, operands):
        call.op.refuse_kernel(reason)
        return _run_reference(*operands, call=call)
    return op_p.bind(*jax.tree.leaves(call.op.conform(*call.tree.unflatten(operands))), call=call)


def _needs_plain_jax(op: Op, operands: Sequence[Array]) -> str | None:
    if jax_internals.is_in_pallas_kernel():
        return "it is called inside a Pallas kernel"
    # Without `shard_map`'s typing, only JAX's own collectives know how to be transposed.
    is_typed = varying_axes(map(jax.typeof, operands)).issuperset(op.axis_name)
    if not is_typed and not compile_time_split.is_active():
        return "the input does not vary over `axis_name` in a `shard_map` with `check_vma`"
    return None


def _run_reference(*operands: Array, call: Call) -> list[Array]:
    # References make and discard NaN, which `jax_debug_nans` must not see even under `disable_jit`.
    with jax.disable_jit(False):
        return _compiled_reference(call, *operands)


@functools.partial(jax.jit, static_argnums=0)
def _compiled_reference(call: Call, *operands: Array) -> list[Array]:
    if not call.op.xla_can_partition and (mesh := explicit_mesh(operands)):
        return on_explicit_shards(_run_reference, call, mesh, *operands)
    return call.reference(None, *operands)


def _result_types(*types: ShapedArray, call: Call) -> list[ShapedArray]:
    model = next((x for x in types if not x.sharding.mesh.empty), types[0])
    dims, varying = call.dims(types), varying_axes(types)
    split = Split.following(dims, [x.sharding.spec for x in types], model.sharding.mesh.shape)
    return [
        model.update(
            shape=axes.shape,
            dtype=kind.dtype,
            weak_type=False,
            sharding=model.sharding.update(spec=spec),
            manual_axis_type=model.manual_axis_type.update(
                varying=varying.difference(call.op.axis_name if kind.is_merged else ())
            ),
        )
        for axes, kind, spec in zip(dims.results, dims.result_types, split.result_specs, strict=True)
    ]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], *, call: Call) -> tuple[Tree, list[int]]:
    if widened := call.op.with_batch_axis(dims[0] or 0):
        call, axis = dataclasses.replace(call, op=widened[0]), widened[1]
    else:
        call, axis = dataclasses.replace(call, batch_rank=call.batch_rank + 1), 0
    with call.settings.restored():
        aligned = [
            jnp.expand_dims(x, axis) if dim is None else jnp.moveaxis(x, dim, axis)
            for x, dim in zip(operands, dims, strict=True)
        ]
        results = _bind(call, aligned)
    return results, [axis] * len(results)


def _jvp(operands: Sequence[Array], tangents: Sequence[Array], *, call: Call) -> tuple[Tree, Tree]:
    """Differentiates the reference. First derivatives have rules of their own; this serves the rest."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_moving(values: dict[int, Array]) -> list[Array]:
        return _run_reference(*(values.get(i, x) for i, x in enumerate(operands)), call=call)

    with call.settings.restored():
        _, result_tangents = jax.jvp(of_moving, [{i: operands[i] for i in moving}], [moving])
        return op_p.bind(*operands, call=call), result_tangents


def _transpose(cotangents: Sequence[Array], *operands: Array, call: Call) -> list[Array | None]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)  # Zeros would come back as NaN from a row that has one.
    *constant_trees, linear_tree = call.tree.children()
    count = len(operands) - linear_tree.num_leaves
    types = [x.aval if ad.is_undefined_primal(x) else x for x in operands]
    given = jax.tree_util.treedef_tuple([call.result_tree(types), *constant_trees])
    linear = call.types(types)[-1]

    def transposed(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(call.op.transpose(*jax.tree.unflatten(given, arrays), linear))

    with call.settings.restored():
        results = map_batch(
            transposed, call.batch_rank, *map(ad.instantiate_zeros, cotangents), *operands[:count]
        )
        return [None] * count + [
            sharded_like(x.aval, sum_to(result, x.aval.shape).astype(x.aval.dtype))
            if ad.is_undefined_primal(x)
            else None
            for x, result in zip(operands[count:], results, strict=True)
        ]


op_p = new_primitive("jaxsoftmax", _result_types)
op_p.def_impl(functools.partial(xla.apply_primitive, op_p))
batching.primitive_batchers[op_p] = _batch
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
jax_internals.check_for_nans(op_p)

# JAX lowers equal calls of a primitive only once, and out of context, unless it is told not to. Fusing needs
# the context and choosing is slow, so lowering passes through a stand-in that no program ever holds.
_chosen_p = Primitive("jaxsoftmax_lowered")
_chosen_p.multiple_results = True
_chosen_p.def_abstract_eval(_result_types)
mlir.register_lowering(op_p, functools.partial(lowering.fuse, _chosen_p.bind), cacheable=False)
mlir.register_lowering(_chosen_p, functools.partial(lowering.choose, op_p.bind, "other"))
mlir.register_lowering(_chosen_p, functools.partial(lowering.choose, op_p.bind, "cpu"), "cpu")
mlir.register_lowering(_chosen_p, functools.partial(lowering.choose, op_p.bind, "cuda"), "cuda")

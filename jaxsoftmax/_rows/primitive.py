"""The JAX primitive that carries a row formula through transformations, until a back end is chosen."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jaxsoftmax._backends import xla
from jaxsoftmax._backends.interface import Formula, RowCall, joint_shape
from jaxsoftmax._rows import choice, lowering
from jaxsoftmax._rows.sharded_types import vary_over, varying_axes


class Transpose(NamedTuple):
    """The transpose of a formula that is linear in its last operand."""

    formula: Formula
    reduces: bool


def bind(call: RowCall, operands: Sequence[Array], transpose: Transpose | None = None) -> list[Array]:
    call = dataclasses.replace(call, linear=transpose is not None)
    types = [jax.typeof(x) for x in operands]
    if not varying_axes(types).issuperset(call.axis_name):
        # Without `shard_map`'s typing, only JAX's own collectives know how to be transposed.
        choice.refuse_kernel(
            call, "the input does not vary over `axis_name` in a `shard_map` with `check_vma`"
        )
        return _run_plainly(call, operands)
    if transpose is not None:
        # The transpose's result must have its type, so JAX is left to undo any broadcasting.
        linear_type = _result_type(dataclasses.replace(call, reduces=transpose.reduces), types)
        operands = [*operands[:-1], _broadcast_to_type(operands[-1], linear_type)]
    return rows_p.bind(*operands, call=call, transpose=transpose)


def _run_plainly(call: RowCall, operands: Sequence[Array]) -> list[Array]:
    # Formulas make and discard NaN, which `jax_debug_nans` must not see even under `disable_jit`.
    with jax.disable_jit(False):
        return _compiled_plainly(call, operands)


_compiled_plainly = jax.jit(xla.run, static_argnums=0)


def _result_type(call: RowCall, types: Sequence[ShapedArray]) -> ShapedArray:
    shape = call.result_shape(joint_shape(types))
    spec = [
        next((x.sharding.spec[axis] for x in types if x.sharding.spec[axis] and x.shape[axis] == size), None)
        for axis, size in enumerate(shape)
    ]
    model = next((x for x in types if not x.sharding.mesh.empty), types[0])
    varying = varying_axes(types).difference(call.axis_name if call.reduces else ())
    return model.update(
        shape=shape,
        weak_type=False,
        sharding=model.sharding.update(spec=jax.P(*spec)),
        manual_axis_type=model.manual_axis_type.update(varying=varying),
    )


def _broadcast_to_type(x: Array, target: ShapedArray) -> Array:
    x = xla.broadcast(x, target.shape)
    if jax.typeof(x).sharding.spec != target.sharding.spec:
        x = jax.reshard(x, target.sharding)
    return vary_over(varying_axes([target]), x)


def _abstract_eval(*types: ShapedArray, call: RowCall, transpose: Transpose | None) -> list[ShapedArray]:
    return [_result_type(call, types).update(dtype=dtype) for dtype in call.result_dtypes]


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, call: RowCall, transpose: Transpose | None
) -> tuple[list[Array], list[int]]:
    # The batch axis stays where the logits have it, which saves transposing them.
    position = dims[0] or 0
    aligned = [
        jnp.expand_dims(x, position) if dim is None else jnp.moveaxis(x, dim, position)
        for x, dim in zip(operands, dims, strict=True)
    ]
    axes = tuple(axis + (axis >= position) for axis in call.axes)
    results = bind(dataclasses.replace(call, axes=axes), aligned, transpose)
    return results, [position] * len(results)


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, call: RowCall, transpose: Transpose | None
) -> tuple[list[Array], list[Array]]:
    """Differentiates the formula itself. First derivatives have rules of their own; this serves the rest."""
    result_tangents = lowering.tangents_of(lambda *xs: _run_plainly(call, xs), operands, tangents)
    return rows_p.bind(*operands, call=call, transpose=transpose), result_tangents


def _transpose(cotangents: Sequence[Any], *operands: Any, call: RowCall, transpose: Transpose) -> list[Any]:
    *residuals, linear = operands
    untouched = [None] * len(residuals)
    if isinstance(cotangents[0], ad.Zero):
        return [*untouched, None]
    backward = dataclasses.replace(
        call, formula=transpose.formula, reduces=transpose.reduces, result_dtypes=(linear.aval.dtype,)
    )
    return [*untouched, *bind(backward, [*residuals, cotangents[0]], Transpose(call.formula, call.reduces))]


rows_p = lowering.define_fusing_primitive("rows", choice.run, _abstract_eval, choice.fuse)
batching.primitive_batchers[rows_p] = _batch
ad.primitive_jvps[rows_p] = _jvp
ad.primitive_transposes[rows_p] = _transpose

"""Blockwise attention as a JAX primitive, with its derivatives, so that a back end can be chosen late."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jaxsoftmax._attention import blockwise, partitioning
from jaxsoftmax._attention.operands import Adjoint, Operands, Result, like_scores
from jaxsoftmax._backends.fallback import or_plain_jax
from jaxsoftmax._rows import Implementation, lowering, nan_where, with_derivative
from jaxsoftmax._rows.sharded_types import vary_together

# How many scores a block of plain JAX holds: a CPU's fit its cache, an accelerator's outlast its launches.
_CPU_BLOCK_SCORES, _ACCELERATOR_BLOCK_SCORES = 2**20, 2**26
_SHORTEST_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class _Call:
    step: str
    """One of "forward", "tangent" and "backward"."""
    implementation: Implementation
    precision: Any
    """The caller's `jax.default_matmul_precision`, which may be gone by the time plain JAX is traced."""
    with_bias: bool = False
    """Whether the backward step gives the bias's gradient."""
    tree: Any = dataclasses.field(default=None, repr=False)
    """The structure of the arguments, the first of which is `Operands`."""

    def __call__(self, *arguments: Any) -> Any:
        flat, tree = jax.tree.flatten(vary_together(arguments))
        results = attention_p.bind(*flat, call=dataclasses.replace(self, tree=tree))
        return jax.tree.unflatten(jax.tree.structure(self.result_types(*arguments)), results)

    def result_types(self, operands: Operands, *others: Any) -> Any:
        # `vmap` may have given a batch axis to the other arguments alone.
        batch = jnp.broadcast_shapes(*(x.shape[:-4] for x in jax.tree.leaves((operands, others))))
        types = (
            operands.gradient_types(self.with_bias) if self.step == "backward" else operands.result_types()
        )
        return jax.tree.map(lambda x: x.update(shape=(*batch, *x.shape[-4:])), types)

    def arguments(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments, with a query that has the whole batch."""
        operands, *others = jax.tree.unflatten(self.tree, flat)
        batch = jnp.broadcast_shapes(*(x.shape[:-4] for x in flat))
        query = jnp.broadcast_to(operands.query, (*batch, *operands.query.shape[-4:]))
        return dataclasses.replace(operands, query=query), *others

    def run_plainly(self, block_scores: int, *flat: Array) -> list[Array]:
        operands, *others = self.arguments(flat)
        heads = math.prod(n for n in (*operands.batch, *operands.query.shape[-3:-1]) if isinstance(n, int))
        block = max(2 ** int(math.log2(max(block_scores / max(heads, 1), 1)) / 2), _SHORTEST_BLOCK)
        steps: dict[str, Callable[..., Any]] = {
            "forward": blockwise.forward,
            "tangent": blockwise.tangent,
            "backward": functools.partial(blockwise.backward, with_bias=self.with_bias),
        }
        with jax.default_matmul_precision(self.precision):
            return jax.tree.leaves(steps[self.step](block, operands, *others))


def attend(implementation: Implementation, operands: Operands) -> Result:
    return _attend(_Call("forward", implementation, jax.config.jax_default_matmul_precision), operands)


def _derivative(call: _Call, result: Result, operands: Any, tangents: Any) -> Result:
    tangent = dataclasses.replace(call, step="tangent")(*operands, result, *tangents)
    return tangent._replace(top=jnp.zeros_like(result.top))


_attend = with_derivative(lambda call, operands: call(operands), _derivative)


def _transpose(cotangents: Sequence[Any], *flat: Any, call: _Call) -> list[Any]:
    operands, result, tangents = jax.tree.unflatten(call.tree, flat)
    cotangent = Result(*map(ad.instantiate_zeros, cotangents))
    mean = like_scores(jnp.sum(cotangent.output * result.output, -1, keepdims=True))
    mean -= cotangent.total * result.total
    # Products drop entries that are not finite, so a query that has one spoils its weights instead.
    adjoint = Adjoint(cotangent.output, result.top, nan_where(~jnp.isfinite(mean), 1 / result.total), mean)
    backward = dataclasses.replace(call, step="backward", with_bias=tangents.bias is not None)
    gradients = backward(operands, adjoint)
    pairs = [
        (getattr(tangents, name), getattr(gradients, name)) for name in ("query", "key", "value", "bias")
    ]
    return [None] * len(jax.tree.leaves((operands, result))) + [
        blockwise.sum_to(gradient, x.aval.shape).astype(x.aval.dtype) if ad.is_undefined_primal(x) else None
        for x, gradient in pairs
        if x is not None
    ]


def _jvp(flat: Sequence[Array], tangents: Sequence[Any], *, call: _Call) -> tuple[list[Array], list[Array]]:
    """Differentiates plain JAX. First derivatives have steps of their own; this serves the rest."""
    result_tangents = lowering.tangents_of(
        functools.partial(call.run_plainly, _CPU_BLOCK_SCORES), flat, tangents
    )
    return attention_p.bind(*flat, call=call), result_tangents


def _batch(
    flat: Sequence[Array], dims: Sequence[int | None], *, call: _Call
) -> tuple[list[Array], list[int]]:
    aligned = [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(flat, dims, strict=True)]
    results = attention_p.bind(*aligned, call=call)
    return results, [0] * len(results)


def _abstract_eval(*types: ShapedArray, call: _Call) -> list[ShapedArray]:
    results = jax.tree.leaves(call.result_types(*jax.tree.unflatten(call.tree, types)))
    return [types[0].update(shape=x.shape, dtype=x.dtype, weak_type=False) for x in results]


def _lower(program: lowering.Program, *flat: Array, call: _Call) -> list[Array]:
    if program.platform != "cpu":
        return call.run_plainly(_ACCELERATOR_BLOCK_SCORES, *flat)
    plain = functools.partial(call.run_plainly, _CPU_BLOCK_SCORES)
    is_empty = any(0 in x.shape for x in flat)  # Only `vmap` makes an empty batch here.
    if is_empty or program.obstacle or call.implementation == "xla" or call.step == "tangent":
        return plain(*flat)

    def on_device(*flat: Array) -> list[Array]:
        operands, *others = call.arguments(flat)
        with or_plain_jax():
            kernels = importlib.import_module("jaxsoftmax._attention.cpu")
            if kernels.can_run(operands, call.with_bias):
                return kernels.run(operands, *others, results=call.result_types(operands, *others))
        return plain(*flat)

    if program.sees_one_device:
        return on_device(*flat)
    arguments = call.arguments(flat)
    return partitioning.run(on_device, plain, arguments, call.result_types(*arguments))


attention_p = lowering.define_primitive("attention", _lower, _abstract_eval)
batching.primitive_batchers[attention_p] = _batch
ad.primitive_jvps[attention_p] = _jvp
ad.primitive_transposes[attention_p] = _transpose

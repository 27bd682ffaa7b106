"""Gives each device its own tokens and classes to work through.

Left to itself, XLA would gather the tokens to cut them into blocks, and would sum the weights'
gradient over the devices once for every block.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, P, lax
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding

from jaxsoftmax._losses.linear_blocks import Batch, Layer, Plan, losses_and_gradients
from jaxsoftmax._rows import lowering
from jaxsoftmax._rows.partitioning import Shards, even_split, partitioned
from jaxsoftmax._rows.producers import Source, is_transposed
from jaxsoftmax._rows.sharded_types import explicit_mesh

Names = tuple[str, ...]


class _Split(NamedTuple):
    """The mesh axes that each token axis, and the classes, are split over."""

    tokens: tuple[Names, ...]
    classes: Names

    @classmethod
    def of(cls, hidden: Any, weights: Any) -> "_Split":
        """Follows the types' shardings, but for uneven splits, and gives a contested axis to the tokens."""
        tokens = tuple(even_split(hidden, axis) for axis in range(len(hidden.shape) - 1))
        return cls(tokens, tuple(name for name in even_split(weights, 1) if name not in sum(tokens, ())))

    @property
    def token_names(self) -> Names:
        return sum(self.tokens, ())

    def specs(self, batch: Batch, results: Any = None) -> tuple[Batch, Any]:
        """How to split each array of a batch, and of the losses and gradients that it gives."""
        tokens = P(*self.tokens)
        layer = Layer(P(*self.tokens, None), P(None, self.classes), P(self.classes))
        prefixes: Any = (Batch(layer, tokens, P(), tokens), results and (tokens, layer))  # type: ignore[arg-type]
        return jax.tree.broadcast(prefixes, (batch, results))


def map_explicit_shards(
    function: Callable[[Plan, Batch], Array], plan: Plan, batch: Batch, summed: bool
) -> Array:
    """`function(plan, batch)`, on each shard if types hold the sharding. It gives losses or their sum."""
    mesh = explicit_mesh(batch)
    if mesh is None:
        return function(plan, batch)
    split = _Split.of(*map(jax.typeof, batch.layer[:2]))
    specs, _ = split.specs(batch)

    def run_shard(shard: Batch) -> Array:
        result = function(plan._replace(axis_name=plan.axis_name + split.classes), shard)
        return lax.psum(result, split.token_names) if summed else result

    return jax.shard_map(
        run_shard,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=P() if summed else specs.cotangent,
        axis_names=set(mesh.explicit_axes),
    )(jax.reshard(batch, jax.tree.map(functools.partial(NamedSharding, mesh), specs)))


def partitioned_losses_and_gradients(plan: Plan, batch: Batch) -> tuple[Array, Layer]:
    """`losses_and_gradients`, on each shard if the compiler chooses a sharding later."""
    if plan.axis_name or jax.sharding.get_abstract_mesh().manual_axes:
        return losses_and_gradients(plan, batch)
    operands, tree = jax.tree.flatten(batch)
    results = _blocks_p.bind(*operands, plan=plan, tree=tree)
    return jax.tree.unflatten(jax.tree.structure(_result_models(plan, batch)), results)


def _result_models(plan: Plan, batch: Batch) -> tuple[Any, Layer]:
    """For each result, the operand that it is shaped like."""
    return batch.cotangent, Layer(
        *(x if wanted else None for x, wanted in zip(batch.layer, plan.wanted, strict=True))
    )


def _whole(*operands: Array, plan: Plan, tree: Any) -> list[Array]:
    return jax.tree.leaves(losses_and_gradients(plan, tree.unflatten(operands)))


def _lower(program: lowering.Program, *operands: Array, plan: Plan, tree: Any) -> list[Array]:
    whole = functools.partial(_whole, plan=plan, tree=tree)
    if program.sees_one_device or program.obstacle:
        return whole(*operands)
    batch = tree.unflatten(operands)
    models = _result_models(plan, batch)

    def choose_shards(_: Any, types: Sequence[Any]) -> Shards:
        split = _Split.of(*types[:2])
        operand_specs, result_specs = map(jax.tree.leaves, split.specs(batch, models))

        def summed(term: Array, spec: P) -> Array:
            kept = jax.tree.leaves(tuple(spec))
            return lax.psum(term, tuple(n for n in split.token_names + split.classes if n not in kept))

        def run_shard(*shards: Array) -> list[Array]:
            terms = _whole(*shards, plan=plan._replace(axis_name=split.classes), tree=tree)
            return list(map(summed, terms, result_specs))

        return Shards(run_shard, operand_specs, result_specs)

    factors = _Split(tuple((f"t{axis}",) for axis in range(batch.cotangent.ndim)), ("classes",))
    dimensions = (
        [[name or "features" for name in spec] for spec in jax.tree.leaves(side)]
        for side in factors.specs(batch, models)
    )
    return partitioned(whole, choose_shards, *dimensions)(*operands)


def _notice_tying(values: Sequence[Any], types: Sequence[Any], _: Any, *, plan: Plan, tree: Any) -> Any:
    if not is_transposed(tree.unflatten(values).layer.weights):
        return None
    sources = [Source(value, x.shape, x.dtype) for value, x in zip(values, types, strict=True)]
    return {"plan": plan._replace(is_tied=True), "tree": tree}, sources


def _abstract_eval(*types: Any, plan: Plan, tree: Any) -> list[Any]:
    batch = tree.unflatten(types)
    return [x.update(dtype=batch.cotangent.dtype) for x in jax.tree.leaves(_result_models(plan, batch))]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> tuple[Any, list[int]]:
    results = jax.vmap(functools.partial(_whole, **params), tuple(dims))(*operands)
    return results, [0] * len(results)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return jax.jvp(
        functools.partial(_whole, **params), tuple(operands), tuple(map(ad.instantiate_zeros, tangents))
    )


_blocks_p = lowering.define_fusing_primitive("linear_cross_entropy", _lower, _abstract_eval, _notice_tying)
batching.primitive_batchers[_blocks_p] = _batch
ad.primitive_jvps[_blocks_p] = _jvp

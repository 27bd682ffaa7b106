"""Attention in plain JAX, one block of scores at a time. It runs on every platform."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._attention import dense
from jaxsoftmax._attention.dense import product
from jaxsoftmax._attention.operands import Adjoint, Operands, Result, like_output, map_axes
from jaxsoftmax._core.dims import Tree, sum_to
from jaxsoftmax._online import OnlineState, chunk_share, relative_total, state_from
from jaxsoftmax._rows import Logits, Rows, finite


class _Progress(NamedTuple):
    output: Array
    """The attention over the keys so far."""
    state: OnlineState


def forward(block: int, operands: Operands) -> Result:
    no_axes = Rows((), implementation="xla")

    def step(before: _Progress, operands: Operands) -> _Progress:
        scores, keep = _masked_scores(operands)
        top = lax.stop_gradient(scores).max(-1, keepdims=True)
        weights = jnp.exp(scores - finite(top))
        state = before.state.merge(
            state_from(top, jnp.where(top == -jnp.inf, 0, weights.sum(-1, keepdims=True) - 1))
        )

        def share_of(score: Array) -> Array:
            return like_output(chunk_share(no_axes, state, Logits(score)))

        earlier = before.output * like_output(relative_total(before.state)) * share_of(before.state.max)
        return _Progress(earlier + dense.average(weights, operands.value, keep) * share_of(top), state)

    zeros = _zeros(operands, operands.result_types())
    start = _Progress(zeros.output, state_from(zeros.top - jnp.inf, zeros.total))
    output, state = _sweep(block, step, start, operands)
    return Result(output, lax.stop_gradient(state.max), relative_total(state))


def tangent(block: int, operands: Operands, tangents: Operands) -> Result:
    moving = {name: x for name, x in vars(tangents).items() if isinstance(x, Array)}
    points, directions = {}, {}
    for name, x in moving.items():  # `vmap` may have given a batch axis to only one of a pair.
        points[name], directions[name] = jnp.broadcast_arrays(getattr(operands, name), x)
    return jax.jvp(
        lambda moved: forward(block, dataclasses.replace(operands, **moved)), [points], [directions]
    )[1]


def backward(block: int, operands: Operands, adjoint: Adjoint, *, with_bias: bool) -> Operands:
    def step(sums: Operands, operands: Operands, adjoint: Adjoint) -> Operands:
        scores, _ = _masked_scores(operands)

        def only_live(x: Array) -> Array:
            return jnp.where(scores == -jnp.inf, 0, x)

        weights = only_live(jnp.exp(only_live(scores - adjoint.top)) * only_live(adjoint.share))
        d_scores = weights * only_live(dense.similarities(adjoint.output, operands.value) - adjoint.mean)
        added = Operands(
            product("kgts,skh->tkgh", d_scores, finite(operands.key).squeeze(-2)) * operands.scale,
            product("kgts,tkgh->skh", d_scores, finite(operands.query))[..., None, :] * operands.scale,
            product("kgts,tkgh->skh", weights, finite(adjoint.output))[..., None, :],
            sum_to(d_scores, sums.bias.shape) if with_bias else None,
        )
        return jax.tree.map(jnp.add, sums, added)

    return _sweep(block, step, _zeros(operands, operands.gradient_types(with_bias)), operands, adjoint)


def _masked_scores(operands: Operands) -> tuple[Array, Array]:
    scores, keep, _ = dense.logits(operands)
    assert keep is not None  # A block always has spans.
    return jnp.where(keep, scores, -jnp.inf), keep


def _zeros(operands: Operands, types: Tree) -> Tree:
    """Zeros that vary over the same mapped axes as the operands, as a loop's carry must."""
    return jax.tree.map(lambda x: jnp.zeros_like(operands.query, x.dtype, (*operands.batch, *x.shape)), types)


def _sweep(block: int, step: Callable[..., Tree], initial: Tree, operands: Operands, *others: Tree) -> Tree:
    """Updates each block of `initial` to `step(its block, the operands' block, ...)`, in one loop.

    Blocks in which no query's span has a key are skipped.
    """
    lengths, operands = operands.lengths, operands.with_spans()
    counts = {"t": -(-lengths["t"] // block)}
    sizes = {"t": -(-lengths["t"] // counts["t"])}
    counts["s"] = -(-lengths["s"] // (block * block // sizes["t"]))  # Fewer queries leave room for more keys.
    sizes["s"] = -(-lengths["s"] // counts["s"])

    def visit(carried: Tree, number: Array) -> tuple[Tree, None]:
        fresh = {a: index * sizes[a] for a, index in zip("ts", jnp.divmod(number, counts["s"]), strict=True)}
        # The last block is moved back to fit, and the spans then leave out what it repeats.
        firsts = {a: jnp.minimum(fresh[a], lengths[a] - sizes[a]) for a in "ts"}

        def blocked(axes: str, x: Array) -> list[tuple[str, int]]:
            return [(a, axis) for axis, a in enumerate(axes, -4) if a in sizes and x.shape[axis] > 1]

        def cut(axes: str, x: Array) -> Array:
            for a, axis in blocked(axes, x):
                x = lax.dynamic_slice_in_dim(x, firsts[a], sizes[a], axis % x.ndim)
            return x

        def paste(axes: str, x: Array, part: Array) -> Array:
            corner = [jnp.zeros_like(number)] * x.ndim
            for a, axis in blocked(axes, x):
                corner[axis] = firsts[a]
            return lax.dynamic_update_slice(x, part, corner)

        query = jnp.expand_dims(
            jnp.arange(sizes["t"], dtype=jnp.int32)[:, None], range(operands.query.ndim - 2)
        )
        start = jnp.maximum(cut("kgts", operands.start), fresh["s"]) - firsts["s"]
        stop = jnp.minimum(cut("kgts", operands.stop) - firsts["s"], sizes["s"])
        stop = jnp.where(firsts["t"] + query < fresh["t"], 0, stop)

        def work(part: Tree) -> Tree:
            own, *rest = map_axes(cut, (operands, *others))
            return step(part, dataclasses.replace(own, start=start, stop=stop), *rest)

        part = map_axes(cut, carried)
        if counts["t"] * counts["s"] == 1:
            return work(part), None
        # The checkpoint keeps memory linear when higher derivatives go through this loop.
        part = lax.cond((start < stop).any(), jax.checkpoint(work), lambda part: part, part)
        return map_axes(paste, carried, part), None

    return lax.scan(visit, initial, jnp.arange(counts["t"] * counts["s"], dtype=jnp.int32))[0]

"""The boundary between a public function's own checks, which run on every call, and its traced body."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._core.dims import Tree

Function = TypeVar("Function", bound=Callable[..., Tree])


def inlined_jit(static_argnums: int | tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """`jax.jit` for eager calls. It leaves no boundary in a caller's trace, so lowering sees past it."""
    inline = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

    def decorate(function: Function) -> Function:
        body = functools.wraps(function)(functools.partial(_on_ordinary_types, function))
        return cast(Function, jax.jit(body, static_argnums=static_argnums, inline=inline))

    return decorate


def _on_ordinary_types(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    """A `reduced` array is replicated, and differs only in its cotangent. The results keep that mark."""
    types = [jax.typeof(x) for x in jax.tree.leaves(arguments) if isinstance(x, Array)]
    for x in types:
        if x.sharding.spec.unreduced or x.manual_axis_type.unreduced:
            raise ValueError(
                f"jaxsoftmax: an argument has type {x}, so each device holds only a term of it. "
                "Add the terms up first, with `jax.reshard` or `lax.psum`"
            )
    if not any(x.sharding.spec.reduced or x.manual_axis_type.reduced for x in types):
        return function(*arguments)
    results = function(*jax.tree.map(lambda x: _unmarked(x) if isinstance(x, Array) else x, arguments))
    reduced = frozenset().union(*(x.sharding.spec.reduced for x in types))
    return jax.tree.map(lambda x: _marked(x, reduced) if jnp.issubdtype(x.dtype, jnp.inexact) else x, results)


def _unmarked(x: Array) -> Array:
    manual = jax.typeof(x).manual_axis_type.reduced
    return _marked(lax.pcast(x, tuple(manual), to="varying") if manual else x, frozenset())


def _marked(x: Array, reduced: frozenset[Hashable]) -> Array:
    sharding = jax.typeof(x).sharding
    spec = sharding.spec.update(reduced=reduced.difference(jax.tree.leaves(sharding.spec.partitions)))
    return x if spec == sharding.spec else jax.reshard(x, sharding.update(spec=spec))

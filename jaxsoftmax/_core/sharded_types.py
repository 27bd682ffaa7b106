"""What the types of arrays say about how they are sharded."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding

T = TypeVar("T")


def explicit_mesh(*arrays: object) -> AbstractMesh | None:
    """The mesh of these pytrees of arrays, if it has explicit axes."""
    return explicit_mesh_of(map(jax.typeof, jax.tree.leaves(arrays)))


def explicit_mesh_of(types: Iterable[ShapedArray]) -> AbstractMesh | None:
    return next((x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes), None)


def with_automatic_sharding(function: Callable[..., T], result_specs: object, *arrays: object) -> T:
    """`function(*arrays)`, sharded inside as the compiler likes: explicit types cannot describe gathers."""
    if (mesh := explicit_mesh(arrays)) is None:
        return function(*arrays)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), result_specs)
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    # An enclosing `shard_map` cannot keep values of another mesh for the backward pass.
    return (jax.checkpoint(automatic) if mesh.manual_axes else automatic)(*arrays)


def spec_of(x: Array) -> tuple[Hashable, ...]:
    return tuple(jax.typeof(x).sharding.spec)


def sharded_like(model: ShapedArray, x: Array) -> Array:
    own, wanted = jax.typeof(x).sharding, model.sharding
    if own.spec == wanted.spec:
        return x
    return jax.reshard(x, own.update(spec=wanted.spec) if wanted.mesh.empty else wanted)


def varying_axes(types: Iterable[ShapedArray]) -> frozenset[Hashable]:
    """The `shard_map` axes that any of these types varies over."""
    return frozenset().union(*(x.manual_axis_type.varying for x in types))


def vary_over(axes: frozenset[Hashable], x: Array) -> Array:
    missing = axes - varying_axes([jax.typeof(x)])
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def vary_together(arrays: T) -> T:
    """Makes each array vary over every `shard_map` axis that any does. JAX then sums their cotangents."""
    every = varying_axes(map(jax.typeof, jax.tree.leaves(arrays)))
    return jax.tree.map(lambda x: vary_over(every, x), arrays)

"""Runs an operation on each device's shards. Left to XLA, the operands of a kernel would be gathered."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding

from jaxsoftmax._core.call import Call, Runner
from jaxsoftmax._core.dims import FlatDims
from jaxsoftmax._core.sharded_types import vary_together

MeshAxes = tuple[str, ...]


class Split(NamedTuple):
    """Which mesh axes each dimension of a call is split over."""

    dims: FlatDims
    mesh_axes: dict[str, MeshAxes]

    @classmethod
    def following(cls, dims: FlatDims, specs: Sequence[jax.P], mesh_shape: Mapping[str, int]) -> "Split":
        """Follows the operands' shardings where they are even. In a conflict, the earlier operand wins."""
        chosen: dict[str, MeshAxes] = {}
        for axes, spec in zip(dims.operands, specs, strict=True):
            for name, size, entry in zip(axes.names, axes.shape, spec, strict=False):
                if name is None or name in chosen or name in dims.whole:
                    continue
                taken = sum(chosen.values(), ())
                free = tuple(axis for axis in jax.tree.leaves(entry) if axis not in taken)
                if free and size % math.prod(mesh_shape[axis] for axis in free) == 0:
                    chosen[name] = free
        return cls(dims, chosen)

    @property
    def operand_specs(self) -> list[jax.P]:
        return [axes.spec(self.mesh_axes) for axes in self.dims.operands]

    @property
    def result_specs(self) -> list[jax.P]:
        return [axes.spec(self.mesh_axes) for axes in self.dims.results]

    def run_shard(self, run: Runner, call: Call, *shards: Array) -> list[Array]:
        results = run(*vary_together(shards), call=call.across(self._over(self.dims.collective)))
        summed = []
        for result, axes, kind in zip(results, self.dims.results, self.dims.result_types, strict=True):
            kept = {*axes.names, *(self.dims.collective if kind.is_merged else ())}
            summed.append(lax.psum(result, self._over([name for name in self.mesh_axes if name not in kept])))
        return summed

    def _over(self, names: Sequence[str]) -> MeshAxes:
        return sum((self.mesh_axes.get(name, ()) for name in names), ())


def on_explicit_shards(run: Runner, call: Call, mesh: AbstractMesh, *operands: Array) -> list[Array]:
    """For operands whose types hold their shardings."""
    split = Split.following(call.dims(operands), [jax.typeof(x).sharding.spec for x in operands], mesh.shape)
    mapped = jax.shard_map(
        lambda *shards: split.run_shard(run, call, *shards),
        mesh=mesh,
        in_specs=tuple(split.operand_specs),
        out_specs=split.result_specs,
        axis_names=set(mesh.explicit_axes),
    )
    return mapped(*jax.reshard(list(operands), [NamedSharding(mesh, spec) for spec in split.operand_specs]))

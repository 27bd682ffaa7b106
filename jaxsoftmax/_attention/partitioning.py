"""Runs an attention kernel on each device's share of the queries. A bare kernel call would be gathered."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxsoftmax._attention.operands import map_axes
from jaxsoftmax._rows.partitioning import BROADCAST, Flat, Shards, even_split, partitioned


def run(on_device: Flat, whole: Flat, arguments: tuple[Any, ...], results: Any) -> list[Array]:
    """Splits the work as the query is split: by batch, head or position. Each device gets whole rows of keys.

    The compiler sees heads as one axis, since it cannot describe a mesh axis that spans two.
    """
    argument_axes, result_axes = (
        jax.tree.leaves(map_axes(lambda axes, _: axes, x)) for x in (arguments, results)
    )
    argument_names, result_names = (
        [x.split() for x in jax.tree.leaves(map_axes(_names, tree))] for tree in (arguments, results)
    )
    key_heads = arguments[0].lengths["k"]

    def on_joined_heads(function: Flat, arrays: Sequence[Array]) -> tuple[Array, ...]:
        own_key_heads = arrays[1].shape[-2]
        grouped = (_grouped(axes, x, own_key_heads) for axes, x in zip(argument_axes, arrays, strict=True))
        return tuple(map(_joined, result_axes, function(*grouped)))

    def split(_: Any, types: Sequence[Any]) -> Shards:
        devices = {
            name: even_split(types[0], axis, key_heads if name == "n" and key_heads > 1 else None)
            for axis, name in enumerate(argument_names[0])
            if name not in (BROADCAST, "h")
        }

        def devices_of(names: Sequence[str]) -> list[tuple[str, ...]]:
            return [devices.get("n" if name == "k" else name, ()) for name in names]

        def on_shard(*shards: Array) -> list[Array]:
            # A gradient that lacks a split axis has a part on each device.
            return [
                lax.psum(x, tuple(d for ds in devices.values() if ds not in devices_of(names) for d in ds))
                for x, names in zip(on_joined_heads(on_device, shards), result_names, strict=True)
            ]

        sides = argument_names, result_names
        return Shards(on_shard, *([jax.P(*devices_of(names)) for names in side] for side in sides))

    function = partitioned(
        lambda *arrays: on_joined_heads(whole, arrays), split, argument_names, result_names
    )
    joined = function(*map(_joined, argument_axes, jax.tree.leaves(arguments)))
    return [x.reshape(kind.shape) for x, kind in zip(joined, jax.tree.leaves(results), strict=True)]


def _joined(axes: str, x: Array) -> Array:
    first = x.ndim - 4 + axes.index("k")
    return lax.collapse(x, first, first + 2)


def _grouped(axes: str, x: Array, key_heads: int) -> Array:
    axis = x.ndim - 3 + axes.index("k")
    return x.reshape(*x.shape[:axis], min(key_heads, x.shape[axis]), -1, *x.shape[axis + 1 :])


def _names(axes: str, x: Any) -> str:
    """Names for the axes once heads are joined: `n` for query heads, and `_` where `x` is broadcast."""
    names = [*(f"b{axis}" for axis in range(x.ndim - 4)), *axes.replace("kg", "k" if axes[0] == "s" else "n")]
    shape = jax.eval_shape(lambda x: _joined(axes, x), x).shape
    return " ".join(name if size > 1 else BROADCAST for name, size in zip(names, shape, strict=True))

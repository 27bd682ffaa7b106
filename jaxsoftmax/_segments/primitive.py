"""The JAX primitives that carry segments through transformations, until a back end is chosen.

Their operands are int32 ids of shape `(*batch, entries)`, then arrays of shape `(*batch, entries, width)`.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxsoftmax._backends.fallback import or_plain_jax
from jaxsoftmax._rows import lowering
from jaxsoftmax._segments import plain
from jaxsoftmax._segments.plain import Wanted


def _define(name: str, lower: Callable[..., list[Array]], result_types: Callable[..., Any]) -> Any:
    primitive = lowering.define_primitive(name, lower, result_types)

    def batch(operands: Sequence[Array], dims: Sequence[Any], **parameters: Any) -> Any:
        pairs = list(zip(operands, dims, strict=True))
        size = next(x.shape[dim] for x, dim in pairs if dim is not None)
        results = primitive.bind(*(batching.bdim_at_front(x, dim, size) for x, dim in pairs), **parameters)
        return results, [0] * len(results)

    batching.primitive_batchers[primitive] = batch
    return primitive


def _run_kernel(
    program: lowering.Program, name: str, ids: Array, x: Array, *others: Array, **options: Any
) -> Any:
    """The results of the CPU kernel with this name, or None if it cannot run."""
    if program.platform == "cpu" and program.sees_one_device and not program.obstacle and x.size:
        with or_plain_jax():
            cpu = importlib.import_module("jaxsoftmax._segments.cpu")
            if not cpu.obstacle([x.dtype]):
                return _over_batch(getattr(cpu, name), ids, x, *others, **options)
    return None


def _over_batch(function: Any, ids: Array, *arrays: Array, **options: Any) -> Any:
    function = functools.partial(function, **options)
    for _ in ids.shape[:-1]:
        function = jax.vmap(function)
    return function(ids, *arrays)


def _normalise(
    program: lowering.Program, ids: Array, x: Array, *, segments: int, wanted: Wanted
) -> list[Array]:
    if results := _run_kernel(program, "normalise", ids, x, segments=segments, wanted=wanted):
        return results
    # Without x64, float64 is safe only here, where no transformation will see it. A TPU has none.
    in_float64 = program.platform is not None and x.dtype == jnp.float32

    def normalise(x: Array) -> tuple[Array, Array, Array]:
        with jax.enable_x64(in_float64 or jax.enable_x64.value):
            return _over_batch(plain.normalise, ids, x, segments=segments, in_float64=in_float64)

    top, excess, probabilities = normalise(x)
    # Beside the maximum's 1, even float64 loses digits that a logsumexp next to zero needs. That is rare,
    # and a second round without the maximum finds them.
    limit = jnp.asarray(x.shape[-2]).astype(x.dtype) * plain.FAINT
    is_faint = (jnp.abs(top) < limit) & (excess < limit)

    def recovered() -> Array:
        peaks = x == _over_batch(lambda ids, top: plain.spread(top, ids), ids, top)
        second, second_excess, _ = normalise(jnp.where(peaks, -jnp.inf, x))
        return jnp.where(is_faint, jnp.exp(second) * ((1 + second_excess) / jnp.exp(top)), excess)

    exact = lax.cond(is_faint.any(), recovered, lambda: excess) if in_float64 else excess
    return wanted.among(top + jnp.log1p(exact), probabilities)


def _normalise_types(ids: Any, x: Any, *, segments: int, wanted: Wanted) -> list[Any]:
    return wanted.among(x.update(shape=(*x.shape[:-2], segments, x.shape[-1])), x)


def _normalise_jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, segments: int, wanted: Wanted
) -> Any:
    results = normalise_p.bind(*operands, segments=segments, wanted=wanted._replace(probabilities=True))
    arrays = operands[0], results[-1], ad.instantiate_zeros(tangents[1])
    slopes = [_over_batch(plain.mean, *arrays, segments=segments)] if wanted.logsumexp else []
    slopes += jacobian_p.bind(*arrays, segments=segments) if wanted.probabilities else []
    return results[: len(slopes)], slopes


def _jacobian(
    program: lowering.Program, ids: Array, p: Array, vector: Array, *, segments: int
) -> list[Array]:
    result = _run_kernel(program, "jacobian", ids, p, vector, segments=segments)
    return [_over_batch(plain.jacobian, ids, p, vector, segments=segments) if result is None else result]


def _jacobian_jvp(operands: Sequence[Array], tangents: Sequence[Any], *, segments: int) -> Any:
    ids, *arrays = operands
    function = functools.partial(_over_batch, plain.jacobian, ids, segments=segments)
    tangent = lowering.tangents_of(function, arrays, tangents[1:])
    return jacobian_p.bind(*operands, segments=segments), [tangent]


def _jacobian_transpose(cotangents: Sequence[Any], ids: Array, p: Array, _: Any, *, segments: int) -> Any:
    """The Jacobian is symmetric."""
    return None, None, *jacobian_p.bind(ids, p, ad.instantiate_zeros(cotangents[0]), segments=segments)


normalise_p = _define("segment_normalise", _normalise, _normalise_types)
jacobian_p = _define("segment_jacobian", _jacobian, lambda ids, p, vector, segments: [p])
ad.primitive_jvps[normalise_p] = _normalise_jvp
ad.primitive_jvps[jacobian_p] = _jacobian_jvp
ad.primitive_transposes[jacobian_p] = _jacobian_transpose

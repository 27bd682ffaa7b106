"""`sample` and `truncation_mask`: checks their arguments, and puts the classes on the last axis."""

import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsoftmax._arguments import Arguments, ArrayInput, Axis, RowOptions, fits, without_axes
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._core.sharded_types import spec_of, with_automatic_sharding
from jaxsoftmax._rows import Logits, working_dtype
from jaxsoftmax._sampling.cut import MOST_CLASSES
from jaxsoftmax._sampling.draws import Noise, draw
from jaxsoftmax._sampling.filters import Filters, kept_classes, truncate
from jaxsoftmax._sampling.noise import seed_of

_SAMPLE, _TRUNCATION_MASK = map(Arguments, ("sample", "truncation_mask"))


def sample(
    key: ArrayInput,
    logits: ArrayInput,
    axis: Axis = -1,
    shape: Sequence[int] | None = None,
    *,
    where: ArrayInput | None = None,
    temperature: ArrayInput = 1.0,
    top_k: ArrayInput | None = None,
    top_p: ArrayInput | None = None,
    min_p: ArrayInput | None = None,
    implementation: Implementation = None,
) -> Array:
    """Draws classes from `softmax(logits / temperature)`, without bias in any float type.

    The filters apply in the order below, each to what the last one kept. They and the temperature may be
    traced, and may have a value for each row. A row gives -1 if it has nothing kept, a kept NaN or `+inf`,
    or an option out of range.

    Args:
        key: A JAX random key.
        logits: Unnormalised log-probabilities.
        axis: The axis of the classes. Several axes, or None for all, are flattened into one.
        shape: The shape of the result, to which that of the rows must broadcast. By default, theirs.
        where: True for the classes that may be drawn.
        temperature: At 0, the first maximum is always drawn.
        top_k: Keeps exactly this many of the likeliest classes, the lowest index first in a tie. 0 keeps all.
        top_p: Keeps the fewest of the likeliest classes that have this much probability, and at least one.
        min_p: Keeps the classes that are at least this fraction as likely as the likeliest.
        implementation: "xla" for plain JAX, "kernel" for this platform's kernel, None for the faster.

    Returns:
        Class indices, in the default integer type.

    Examples:
        >>> sample(jax.random.key(0), [[0.0, 9.0, 1.0], [2.0, 2.0, 0.0]], temperature=[1.0, 0.0], top_p=0.9)
        Array([1, 0], dtype=int32)
    """
    check = _SAMPLE
    arrays = _arrays(check, logits, where, temperature, top_k, top_p, min_p)
    return _sample(
        check.row_options(axis, None, implementation), _shape(check, shape), check.array("key", key), *arrays
    )


def truncation_mask(
    logits: ArrayInput,
    axis: Axis = -1,
    where: ArrayInput | None = None,
    *,
    temperature: ArrayInput = 1.0,
    top_k: ArrayInput | None = None,
    top_p: ArrayInput | None = None,
    min_p: ArrayInput | None = None,
    implementation: Implementation = None,
) -> Array:
    """True for the classes that `sample` draws from, given the same arguments. Pass it on as `where`.

    It is False at `-inf`, and throughout a row for which `sample` gives -1.

    Examples:
        >>> truncation_mask([1.0, 3.0, 1.0, 0.0], top_k=2)
        Array([ True,  True, False, False], dtype=bool)
    """
    check = _TRUNCATION_MASK
    return _truncation_mask(
        check.row_options(axis, None, implementation),
        *_arrays(check, logits, where, temperature, top_k, top_p, min_p),
    )


def _arrays(
    check: Arguments, logits: Any, where: Any, temperature: Any, top_k: Any, top_p: Any, min_p: Any
) -> tuple[Any, ...]:
    """What `jax.jit` is given. A filter that is known to keep everything becomes None, and costs nothing."""

    def fraction(argument: str, value: Any, neutral: float) -> Any:
        if not isinstance(value, numbers.Real):
            return check.optional_array(argument, value)
        if not 0 <= float(value) <= 1:
            raise check.invalid(argument, f"must be between 0 and 1, got {value}")
        return None if value == neutral else float(value)

    if isinstance(top_k, numbers.Real):
        top_k = min(check.count("top_k", top_k, least=0), MOST_CLASSES) or None
    else:
        top_k = check.optional_array("top_k", top_k)
    filters = Filters(top_k, fraction("top_p", top_p, neutral=1), fraction("min_p", min_p, neutral=0))
    return (
        check.array("logits", logits),
        check.optional_array("where", where),
        check.temperature(temperature),
        filters,
    )


def _shape(check: Arguments, shape: Any) -> tuple[Any, ...] | None:
    if shape is None:
        return None
    sizes = shape if isinstance(shape, Sequence) or np.ndim(shape) else [shape]
    return tuple(n if jax.export.is_symbolic_dim(n) else check.count("shape", n, least=0) for n in sizes)


@inlined_jit(static_argnums=(0, 1))
def _sample(options: RowOptions, shape: tuple[int, ...] | None, key: Array, *arrays: Tree) -> Array:
    check = _SAMPLE
    axes, logits, filters = _checked(check, options, *arrays)
    batch = without_axes(logits.x.shape, axes)
    shape = batch if shape is None else shape
    if not fits(batch, shape):
        raise check.invalid("shape", f"is {shape}, to which the rows' shape {batch} does not broadcast")
    if any(logits.x.shape[a] == 0 for a in axes):
        raise check.invalid(
            "logits", f"has shape {logits.x.shape}, with no classes along axis {options.axis}"
        )
    try:
        seed = seed_of(key)
    except (TypeError, ValueError) as error:
        raise check.invalid("key", f"must be one random key, got {jax.typeof(key)}", TypeError) from error

    def draw_all(seed: Array, logits: Logits, filters: Filters) -> Array:
        arrays = _classes_last(axes, logits, filters)
        logits, filters = jax.tree.map(lambda a: jnp.expand_dims(a, range(len(shape) - len(batch))), arrays)
        logits, cut, greedy = truncate(options.implementation, logits, filters)
        first, second = seed.reshape(2, *(1,) * logits.x.ndim)
        draws = lax.iota(jnp.int32, math.prod(shape)).reshape(*shape, 1)
        noise = Noise((first, second), draws, greedy)
        return draw(options.implementation, logits, cut, noise)[..., 0].astype(int)

    spec = jax.P(*(None,) * (len(shape) - len(batch)), *without_axes(_joint_spec(logits, filters), axes))
    return with_automatic_sharding(draw_all, spec, seed, logits, filters)


@inlined_jit(static_argnums=0)
def _truncation_mask(options: RowOptions, *arrays: Tree) -> Array:
    axes, logits, filters = _checked(_TRUNCATION_MASK, options, *arrays)
    shape = logits.x.shape

    def find_mask(logits: Logits, filters: Filters) -> Array:
        mask = kept_classes(options.implementation, *_classes_last(axes, logits, filters))
        mask = mask.reshape(*mask.shape[:-1], *(shape[a] for a in axes))
        return jnp.moveaxis(mask, range(-len(axes), 0), axes)

    if 0 in shape:
        return jnp.zeros_like(logits.x, bool)
    return with_automatic_sharding(find_mask, jax.P(*_joint_spec(logits, filters)), logits, filters)


def _checked(
    check: Arguments,
    options: RowOptions,
    x: Array,
    where: Array | None,
    temperature: Array | None,
    filters: Filters,
) -> tuple[tuple[int, ...], Logits, Filters]:
    rows, logits = check.logits("logits", x, options, where, temperature)

    def per_row(argument: str, value: Any) -> Array | None:
        if value is None:
            return None
        value = jnp.asarray(value)
        if argument != "top_k":
            value = check.floats(argument, value).astype(working_dtype(logits.x.dtype))
        elif jnp.issubdtype(value.dtype, jnp.integer):
            limits = jnp.iinfo(value.dtype)
            low, high = np.array([max(limits.min, -1), min(limits.max, MOST_CLASSES)], value.dtype)
            value = jnp.clip(value, low, high).astype(jnp.int32)
        else:
            raise check.invalid(argument, f"must hold integers, got dtype {value.dtype}", TypeError)
        return check.per_row(argument, value, logits.x.shape, rows)

    filters = Filters(*map(per_row, Filters._fields, filters))
    logits, filters = jax.tree.map(lax.stop_gradient, (logits, filters))
    # Passes compare logits for equality, so XLA must not compute them afresh, rounded differently, in each.
    return rows.axes, logits._replace(x=lax.optimization_barrier(logits.x)), filters


def _classes_last(axes: tuple[int, ...], logits: Logits, filters: Filters) -> tuple[Logits, Filters]:
    def flatten(array: Array) -> Array:
        moved = jnp.moveaxis(array, axes, range(-len(axes), 0))
        return moved.reshape(*without_axes(array.shape, axes), math.prod(array.shape[a] for a in axes))

    if logits.keep is not None:
        whole_rows = [logits.x.shape[a] if a in axes else size for a, size in enumerate(logits.keep.shape)]
        logits = logits._replace(keep=jnp.broadcast_to(logits.keep, whole_rows))
    return jax.tree.map(flatten, (logits, filters))


def _joint_spec(*arrays: Tree) -> tuple[Hashable, ...]:
    return spec_of(sum(a.astype(jnp.float32) for a in jax.tree.leaves(arrays)))  # type: ignore[arg-type]

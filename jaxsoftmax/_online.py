"""The running normaliser of a softmax whose logits arrive in chunks."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsoftmax._arguments import Arguments, ArrayInput, Axis, RowOptions, without_axes
from jaxsoftmax._core.derivatives import attach_jvp, refined
from jaxsoftmax._core.dims import Tree
from jaxsoftmax._core.entry import inlined_jit
from jaxsoftmax._core.op import Implementation
from jaxsoftmax._rows import (
    Distribution,
    Gradient,
    Logits,
    Row,
    Rows,
    exact_sum,
    finite,
    nan_where,
    reduction_tangent,
    working_dtype,
)
from jaxsoftmax._rows.call import Formula
from jaxsoftmax._rows.reference import broadcast, corrected_exp

_EMPTY, _OF, _UPDATE, _MERGE, _NORMALIZE = (
    Arguments(f"OnlineState.{name}") for name in ("empty", "of", "update", "merge", "normalize")
)

# Sums are kept relative to the maximum rounded to a multiple of this. A maximum that creeps up then
# rescales them rarely, where rescaling at every chunk would pile up one rounding error each time.
_ANCHOR_STEP = 8
_LARGEST_EXPONENT = 80


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnlineState:
    """What is needed to normalise rows, given the chunks of them seen so far.

    It is an immutable pytree, so it serves as a `lax.scan` carry, and `merge` serves as the operator
    of `lax.associative_scan`. Its accuracy does not decay with the number of chunks.

    Examples:
        >>> state = OnlineState.of([1000.0]).update([1000.0, 0.0])
        >>> state.normalize([1000.0, 0.0])
        Array([0.5, 0. ], dtype=float32)
    """

    max: Array
    """The largest logit seen in each row. It is a constant for differentiation."""
    _rest: Array
    """The sum of `exp(x - anchor)` over all entries but one maximum."""
    _rest_error: Array
    """What rounding has taken from `_rest`."""
    _peak: Array
    """The weight of that maximum, relative to `max`. It is 1, and is here for its derivative."""
    _own_peak: Array
    """The same again, for that entry's own share. See `chunk_share`."""

    @classmethod
    def empty(cls, shape: int | Sequence[int] = (), dtype: DTypeLike = jnp.float32) -> "OnlineState":
        """The state of rows with no entries yet, which `merge` leaves no trace of.

        Args:
            shape: The shape of a chunk without its normalised axis.
            dtype: The type of the logits. The state is kept in float32 or wider.
        """
        if not jnp.issubdtype(dtype, jnp.floating):
            raise _EMPTY.invalid("dtype", f"must be a float type, got {jnp.dtype(dtype)}", TypeError)
        zeros = jnp.zeros(shape, working_dtype(dtype))
        return cls(zeros - jnp.inf, zeros, zeros, zeros + 1, zeros + 1)

    @classmethod
    def of(
        cls,
        chunk: ArrayInput,
        axis: Axis = -1,
        where: ArrayInput | None = None,
        *,
        implementation: Implementation = None,
    ) -> "OnlineState":
        """The state after one chunk. The other arguments are as in `softmax`."""
        return _update(_OF, None, chunk, axis, where, implementation)

    def update(
        self,
        chunk: ArrayInput,
        axis: Axis = -1,
        where: ArrayInput | None = None,
        *,
        implementation: Implementation = None,
    ) -> "OnlineState":
        """The state after one more chunk."""
        return _update(_UPDATE, self, chunk, axis, where, implementation)

    def merge(self, other: "OnlineState") -> "OnlineState":
        """The state of both states' chunks together. The order matters only to rounding."""
        if not isinstance(other, OnlineState):
            raise _MERGE.invalid("other", f"must be an OnlineState, got {type(other).__name__}", TypeError)
        return _merge(_MERGE, "other", self, other)

    def logsumexp(self) -> Array:
        """`log(sum(exp(x)))` over all chunks so far, in float32 or wider."""
        return _logsumexp(self)

    def normalize(
        self,
        chunk: ArrayInput,
        axis: Axis = -1,
        where: ArrayInput | None = None,
        *,
        implementation: Implementation = None,
    ) -> Array:
        """The chunk's share of the whole softmax. The state must already have seen the chunk."""
        check = _NORMALIZE
        return _normalize(
            check.row_options(axis, None, implementation),
            self,
            check.array("chunk", chunk),
            check.optional_array("where", where),
        )


def _anchor(top: Array) -> Array:
    # Rounding towards zero makes `top - anchor` exact.
    return jnp.trunc(finite(top) / _ANCHOR_STEP) * _ANCHOR_STEP


def _peak_weight(top: Array) -> Array:
    return jnp.exp(finite(top) - _anchor(top))


def _exp_difference(lower: Array, upper: Array) -> Array:
    return corrected_exp(*exact_sum(lower, -upper))


def _relative_rest(state: OnlineState) -> Array:
    """The weight of all entries but one maximum, over the weight of that one."""
    return (state._rest + state._rest_error) / (_peak_weight(lax.stop_gradient(state.max)) * state._peak)


def relative_total(state: OnlineState) -> Array:
    """The sum of `exp(x - max)`, or 1 if there are no entries."""
    return state._peak * (1 + _relative_rest(state))


def _chunk_statistics(row: Row, logits: Logits) -> tuple[Array, Array]:
    p = Distribution(row, logits)
    top = jnp.where(jnp.isnan(p.rest), jnp.nan, p.top)
    return top, jnp.where(top == -jnp.inf, 0, p.rest)


def _weights(row: Row, logits: Logits, top: Array, rest: Array) -> tuple[Gradient, Array]:
    """The gradient of the total, with `top` held constant, and the entry that outweighs all the others."""
    p = Distribution(row, logits, top)
    return Gradient(p.weights, p.live(nan_where(top == jnp.inf, top))), (rest < 0.5) & (p.weights > 0.75)


def _rest_gradient(row: Row, logits: Logits, top: Array, rest: Array) -> Gradient:
    (weights, live), dominates = _weights(row, logits, top, rest)
    return Gradient(weights, live & ~dominates)


def _peak_gradient(row: Row, logits: Logits, top: Array, rest: Array) -> Gradient:
    """Where no entry dominates, nothing cancels, and `_rest` takes the whole derivative."""
    (weights, live), dominates = _weights(row, logits, top, rest)
    return Gradient(weights, live & dominates)


def _statistic_jvp(static: tuple[Rows, Formula], result: Array, operands: Tree, tangents: Tree) -> Tree:
    rows, gradient = static
    return result, reduction_tangent([gradient], rows, operands, tangents, result.dtype)


def chunk_state(rows: Rows, logits: Logits, twin: Logits | None = None) -> OnlineState:
    """`twin` is `logits` again, if the two must get their cotangents apart."""
    rows = rows.unfused
    top, rest = rows.reduce(
        _chunk_statistics, lax.stop_gradient(logits), dtypes=[working_dtype(logits.x.dtype)] * 2
    )

    def differentiable(value: Array, gradient: Formula, logits: Logits) -> Array:
        return attach_jvp(_statistic_jvp, (rows, gradient), value, (logits, top, rest)).squeeze(rows.axes)

    state = state_from(top.squeeze(rows.axes), differentiable(rest, _rest_gradient, logits))
    one = 1 + 0 * finite(top)  # Unlike a constant, it has the batch axes of any `vmap`.
    # Reverse mode goes backwards, so the cotangent of the last is the first to be added to the chunk's.
    peak, own_peak = (differentiable(one, _peak_gradient, x) for x in (logits, twin or logits))
    return dataclasses.replace(state, _peak=peak, _own_peak=own_peak)


def state_from(top: Array, rest: Array) -> OnlineState:
    """The state of rows with these maxima, and these sums of `exp(x - top)` over all other entries."""
    top, zeros = lax.stop_gradient(top), jnp.zeros_like(rest)
    return OnlineState(top, rest * _peak_weight(top), zeros, zeros + 1, zeros + 1)


def _update(
    check: Arguments,
    state: OnlineState | None,
    chunk: ArrayInput,
    axis: Axis,
    where: ArrayInput | None,
    implementation: Implementation,
) -> OnlineState:
    x = check.array("chunk", chunk)
    # Only a tracer has cotangents. Passed once, it would get their sum from `jit`.
    twin = x if isinstance(x, jax.core.Tracer) else None
    options = check.row_options(axis, None, implementation)
    return _compiled_update(check, options, state, twin, x, check.optional_array("where", where))


@inlined_jit(static_argnums=(0, 1))
def _compiled_update(
    check: Arguments,
    options: RowOptions,
    state: OnlineState | None,
    twin: Array | None,
    chunk: Array,
    where: Array | None,
) -> OnlineState:
    def checked(chunk: Array) -> tuple[Rows, Logits]:
        if state is not None and working_dtype(state.max.dtype, chunk.dtype) != working_dtype(chunk.dtype):
            chunk = check.floats("chunk", chunk).astype(state.max.dtype)
        return check.logits("chunk", chunk, options, where)

    new = chunk_state(*checked(chunk), None if twin is None else checked(twin)[1])
    return new if state is None else _merge(check, "chunk", state, new)


@inlined_jit(static_argnums=(0, 1))
def _merge(check: Arguments, argument: str, a: OnlineState, b: OnlineState) -> OnlineState:
    shape = _joint_rows(check, argument, a.max.shape, b.max.shape)
    dtype = working_dtype(a.max.dtype, b.max.dtype)
    a, b = (_spread(state, shape, dtype) for state in (a, b))
    # Adding zeros of both states' types gives each their joint sharding, which `where` insists on.
    a, b = jax.tree.map(functools.partial(jnp.add, jnp.zeros_like(a.max) + jnp.zeros_like(b.max)), (a, b))
    first_leads = (a.max >= b.max) | jnp.isnan(a.max)
    high = jax.tree.map(functools.partial(jnp.where, first_leads), a, b)
    low = jax.tree.map(functools.partial(jnp.where, first_leads), b, a)

    top, low_top = lax.stop_gradient((high.max, low.max))
    counts = jnp.isfinite(top) & jnp.isfinite(low_top)
    scale = jnp.where(counts, _exp_difference(_anchor(low_top), _anchor(top)), 0)
    # Either state may hold the large running sum, so both additions are compensated.
    rest, error = high._rest, high._rest_error + low._rest_error * scale
    for term in (low._rest, _peak_weight(low_top) * low._peak):
        rest, lost = _compensated_sum(rest, term * scale)
        error += lost
    return OnlineState(top, *_compensated_sum(rest, error), high._peak, high._own_peak)


def _spread(state: OnlineState, shape: tuple[int, ...], dtype: DTypeLike) -> OnlineState:
    return jax.tree.map(lambda x: broadcast(x.astype(dtype), shape), state)


def _compensated_sum(a: Array, b: Array) -> tuple[Array, Array]:
    rounded, error = exact_sum(-a, -b)
    return -rounded, -lax.stop_gradient(error)


def _joint_rows(
    check: Arguments, argument: str, own: tuple[int, ...], other: tuple[int, ...]
) -> tuple[int, ...]:
    try:
        return tuple(jnp.broadcast_shapes(own, other))
    except (TypeError, ValueError):
        raise check.invalid(argument, f"has rows of shape {other}, but the state has shape {own}") from None


@inlined_jit()
def _logsumexp(state: OnlineState) -> Array:
    top = lax.stop_gradient(state.max)
    value = jnp.log1p(_relative_rest(state)) + jnp.log(state._peak)
    return top + refined(nan_where(top == jnp.inf, value), value)


def _share(row: Row, logits: Logits, top: Array, scale: Array, peak: Array, own_shift: Array) -> Array:
    x = logits.x if logits.keep is None else jnp.where(logits.keep, logits.x, -jnp.inf)
    # JAX differentiates this formula itself, where `checkify` would see the NaN of `-inf - -inf`.
    absent = x == -jnp.inf
    shifted, lost = exact_sum(jnp.where(absent, top, x), -top)
    shifted = jnp.where(absent, -jnp.inf, shifted)
    # An entry this far above the maximum is from a chunk that the state has not seen.
    exponent = jnp.where(shifted > _LARGEST_EXPONENT, jnp.nan, shifted)
    is_peak = shifted == 0
    weight = row.exp(exponent - jnp.where(is_peak, own_shift, 0), lost)
    share = weight * jnp.where(is_peak, scale, scale / peak)
    # Masking the cotangent of a -inf entry too keeps `0 * inf` out of the gradient.
    spared = absent & ~jnp.isnan(scale)
    return jnp.where(spared if logits.keep is None else spared | ~logits.keep, 0, share)


def chunk_share(rows: Rows, state: OnlineState, logits: Logits) -> Array:
    """A dominant entry's slope `p - p * p` is the sum of what reaches it directly and through the state.

    Those would cancel to noise. So its own weight is divided by `_own_peak`, whose derivative undoes the
    direct one exactly, and what is left arrives through the other fields with all its digits.
    """
    top = lax.stop_gradient(state.max)
    scale = nan_where(top == jnp.inf, 1 / (1 + _relative_rest(state)))
    per_row = (
        jnp.expand_dims(x, rows.axes) for x in (finite(top), scale, state._peak, jnp.log(state._own_peak))
    )
    return rows.unfused.map(_share, logits, *per_row, dtype=logits.x.dtype)


@inlined_jit(static_argnums=0)
def _normalize(options: RowOptions, state: OnlineState, chunk: Array, where: Array | None) -> Array:
    rows, logits = _NORMALIZE.logits("chunk", chunk, options, where)
    shape = without_axes(logits.x.shape, rows.axes)
    if _joint_rows(_NORMALIZE, "chunk", state.max.shape, shape) != shape:
        raise _NORMALIZE.invalid(
            "chunk", f"has rows of shape {shape}, but the state has shape {state.max.shape}"
        )
    return chunk_share(rows, _spread(state, shape, state.max.dtype), logits)

"""Runs kernels on rows that come in parts: for each pass, one kernel and a merge of its reductions."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsoftmax._core.dims import Tree
from jaxsoftmax._rows.call import Formula, Row, RowCall, joint_shape
from jaxsoftmax._rows.op import RowOp, apply
from jaxsoftmax._rows.reference import ArrayRow
from jaxsoftmax._rows.resumed_row import ResumedRow
from jaxsoftmax._rows.schedule import schedule

Runner = Callable[[RowCall, Sequence[Array]], list[Array]]
Merge = Callable[[tuple[bool, ...], list[Array]], list[Array]]
"""Takes whether each reduction of a stage is a maximum, and each part's share of them."""


def over_devices(op: RowOp, operands: Sequence[Array]) -> list[Array]:
    """For rows that are split over `op.axis_name`."""

    def merge(are_maxima: tuple[bool, ...], parts: list[Array]) -> list[Array]:
        pairs = zip(are_maxima, parts, strict=True)
        return [(lax.pmax if is_max else lax.psum)(part, op.axis_name) for is_max, part in pairs]

    run = functools.partial(apply, implementation=op.implementation)
    shape, local = joint_shape(operands), op.changed(axis_name=(), fuses=False, donated=None).call
    length = math.prod(shape[axis] for axis in local.axes)
    start = jnp.reshape(length * lax.axis_index(op.axis_name), (1,) * len(shape))
    return _results(run, local, operands, start, _reductions(run, local, merge, operands, start))


def over_axes(run: Runner, call: RowCall, operands: Sequence[Array], first_inner: int) -> list[Array]:
    """For rows that no one stride leads through. Each part spans the axes from `first_inner` on."""
    shape = joint_shape(operands)
    inner = dataclasses.replace(call, axes=tuple(axis for axis in call.axes if axis >= first_inner))
    outer = dataclasses.replace(call, axes=tuple(axis for axis in call.axes if axis < first_inner))

    def merge(are_maxima: tuple[bool, ...], parts: list[Array]) -> list[Array]:
        return _reduce(run, outer, _Merge(are_maxima), len(parts), parts)

    start = ArrayRow(shape, outer.axes).index * math.prod(shape[axis] for axis in inner.axes)
    known = _reductions(run, inner, merge, operands, start)
    if call.reduces:  # Its results need nothing more of the entries, and must not be repeated for each part.
        first = tuple(slice(1 if axis in call.axes else None) for axis in range(len(shape)))
        operands, start = [x[first] for x in operands], start[first]
    return _results(run, inner, operands, start, known)


def _reductions(
    run: Runner, call: RowCall, merge: Merge, operands: Sequence[Array], start: Array
) -> dict[int, Array]:
    known: dict[int, Array] = {}
    for stage in schedule(call, operands).stages:
        wanted = tuple(node.detail for node in stage)
        parts = _reduce(run, call, _Pass(call, wanted), len(stage), list(operands), start, known)
        merged = merge(tuple(node.operation == "row_max" for node in stage), parts)
        known.update(zip(wanted, merged, strict=True))
    return known


def _reduce(run: Runner, model: RowCall, formula: Formula, count: int, *operands: Tree) -> list[Array]:
    flat, tree = jax.tree.flatten(operands)
    dtype = model.compute_dtype
    return run(RowCall(formula, tree, model.axes, True, (dtype,) * count, dtype), flat)


def _results(
    run: Runner, call: RowCall, operands: Sequence[Array], start: Array, known: dict[int, Array]
) -> list[Array]:
    flat, tree = jax.tree.flatten((list(operands), start, known))
    return run(dataclasses.replace(call, formula=_Pass(call, ()), operand_tree=tree), flat)


@dataclasses.dataclass(frozen=True)
class _Pass:
    """A formula for one part's share of the `wanted` reductions, or if none, for the results."""

    call: RowCall
    wanted: tuple[int, ...]

    def __call__(self, row: Row, operands: list[Array], start: Array, known: dict[int, Array]) -> list[Array]:
        resumed = ResumedRow(row, start, dict(known))
        results = self.call.evaluate(resumed, operands)
        return [resumed.reductions[ordinal] for ordinal in self.wanted] or results


@dataclasses.dataclass(frozen=True)
class _Merge:
    are_maxima: tuple[bool, ...]

    def __call__(self, row: Row, parts: list[Array]) -> list[Array]:
        return [(row.max if is_max else row.sum)(x) for is_max, x in zip(self.are_maxima, parts, strict=True)]

"""One input to a target, and the ways to rearrange it."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

PROBABILITY_OPS = ("softmax", "masked_softmax", "online")
ELEMENTWISE_OPS = ("softmax", "log_softmax", "masked_softmax")
REDUCING_OPS = ("logsumexp", "cross_entropy")
UNARY_OPS = ("softmax", "log_softmax", "logsumexp")  # which take nothing but x
ROW_OPS = (*UNARY_OPS, "masked_softmax", "cross_entropy")
OPS = (*ROW_OPS, "online", "sample")
MERGE_ORDERS = ("forward", "backward", "tree")

Axis = int | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Case:
    """The arguments of one call. Gradients, `online` and `sample` are 2-D, along the last axis."""

    op: str
    x: np.ndarray
    axis: Axis = -1
    mask: np.ndarray | None = None
    labels: np.ndarray | None = None
    cotangent: np.ndarray | None = None  # when present, the call asks for the gradient
    cuts: tuple[int, ...] = ()  # online: the columns at which a new chunk starts
    order: str = "forward"  # online: how the chunks' states are merged
    draws: int = 0  # sample: how many times each row is drawn from
    seed: int = 0  # sample

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted(normalize_axis_tuple(self.axis, self.x.ndim)))

    @property
    def length(self) -> int:
        """How many entries are normalised together."""
        return math.prod(self.x.shape[axis] for axis in self.axes)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.x.shape) if axis not in self.axes)

    @property
    def reduces(self) -> bool:
        """Whether the answer has one value per row."""
        return self.op in REDUCING_OPS and self.cotangent is None

    @property
    def answer_shape(self) -> tuple[int, ...]:
        if self.op == "sample":
            return (self.draws, *self.batch_shape)
        return self.batch_shape if self.reduces else self.x.shape

    @property
    def extra_arguments(self) -> list[np.ndarray]:
        """What the target gets after `x`."""
        return [array for array in (self.mask, self.labels) if array is not None]

    def to_rows(self, array: np.ndarray) -> np.ndarray:
        """An array shaped like `x` as (rows, length), or one shaped like the batch as (rows, 1)."""
        rows = math.prod(self.batch_shape)
        if array.ndim < self.x.ndim:
            return array.reshape(rows, 1)
        return np.moveaxis(array, self.axes, range(-len(self.axes), 0)).reshape(rows, self.length)

    def flattened(self) -> "Case":
        """The same problem in two dimensions, along the last axis."""
        return replace(
            self,
            x=self.to_rows(self.x),
            axis=-1,
            mask=None if self.mask is None else self.to_rows(self.mask),
            labels=None if self.labels is None else self.labels.ravel(),
        )

    def unflattened(self, shape: tuple[int, ...], axis: Axis) -> "Case":
        """The inverse of `flattened`."""
        layout = Case(self.op, np.empty(shape, self.x.dtype), axis)
        source = layout.to_rows(np.arange(self.x.size).reshape(shape)).ravel().argsort().reshape(shape)
        return replace(
            layout,
            x=self.x.ravel()[source],
            mask=None if self.mask is None else self.mask.ravel()[source],
            labels=None if self.labels is None else self.labels.reshape(layout.batch_shape),
        )

    def take(self, dimension: int, indices: np.ndarray) -> "Case":
        """The case with only `indices` along one dimension. Labels follow their entries."""
        dimension %= self.x.ndim
        normalised = dimension in self.axes

        def pick(array: np.ndarray | None) -> np.ndarray | None:
            if array is None or (normalised and array.ndim < self.x.ndim):
                return array
            missing = sum(axis < dimension for axis in self.axes) if array.ndim < self.x.ndim else 0
            return array.take(indices, dimension - missing)

        labels, cuts = pick(self.labels), self.cuts
        if normalised and labels is not None:
            in_range = (labels >= 0) & (labels < self.length)
            labels = np.where(in_range, (labels[..., None] == indices).argmax(-1), labels)
        if normalised and cuts:
            cuts = tuple(sorted(set(np.searchsorted(indices, cuts).tolist()) - {0, len(indices)}))
        return replace(
            self,
            x=self.x.take(indices, dimension),
            mask=pick(self.mask),
            labels=labels,
            cotangent=pick(self.cotangent),
            cuts=cuts,
        )

    def kept_logits(self) -> np.ndarray:
        """The rows in float64, with -inf in place of masked entries."""
        x = self.to_rows(self.x).astype(np.float64)
        return x if self.mask is None else np.where(self.to_rows(self.mask), x, -np.inf)

    def ordinary_rows(self) -> np.ndarray:
        """Which rows all libraries should agree on: something kept, no NaN or +inf, a valid label."""
        with np.errstate(invalid="ignore"):
            ordinary = (self.to_rows(self.x) < np.inf).all(-1) & np.isfinite(self.kept_logits()).any(-1)
        if self.labels is not None:
            ordinary &= (self.labels.ravel() >= 0) & (self.labels.ravel() < self.length)
        return ordinary

    def is_ordinary(self) -> bool:
        return self.x.size > 0 and bool(self.ordinary_rows().all())

"""Calls a target's functions in this process."""

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any, Protocol

import numpy as np

from .._case import Case
from .._errors import TargetFault, one_line
from .arrays import ARRAY_KINDS
from .target import Function, Online, Profile, Target

HandOver = Callable[[np.ndarray], Any]  # makes an argument for the target, and watches it for changes


@dataclass(frozen=True)
class Reply:
    y: np.ndarray
    modified_input: bool
    printed: str


class Caller(Protocol):
    profile: Profile

    def call(self, case: Case) -> Reply:
        """Runs one case, or raises `TargetFault`."""

    def close(self) -> None: ...


class LocalCaller:
    def __init__(self, target: Target) -> None:
        self.target, self.profile = target, target.profile()
        self.arrays = ARRAY_KINDS[target.array]()

    def call(self, case: Case) -> Reply:
        arrays = self.arrays
        handed_over: list[tuple[Any, np.ndarray]] = []

        def hand_over(original: np.ndarray) -> Any:
            argument = arrays.wrap(original)
            handed_over.append((argument, original))
            return argument

        try:
            with (
                redirect_stdout(io.StringIO()) as printed,
                warnings.catch_warnings(action="ignore"),
                np.errstate(all="ignore"),
                arrays.precision(case.x.dtype),
            ):
                y = arrays.unwrap(self._dispatch(case, hand_over))
                modified = any(arrays.has_changed(*pair) for pair in handed_over)
        except TargetFault:
            raise
        except (Exception, SystemExit) as error:
            raise TargetFault(f"raised {one_line(error)}") from None
        return Reply(y, modified, printed.getvalue())

    def close(self) -> None:
        """There is nothing to release."""

    def _dispatch(self, case: Case, hand_over: HandOver) -> Any:
        target = self.target
        function = getattr(target, case.op)
        if case.op == "online":
            return self._online(function, case, hand_over)
        if case.op == "sample":
            return self._sample(function, case, hand_over)
        x, *extras = map(hand_over, [case.x, *case.extra_arguments])
        options = {"axis": case.axis} if target.axis else {}
        if case.cotangent is not None:
            cotangent = hand_over(case.cotangent)
            if isinstance(target.gradients, str):
                return self.arrays.gradient(lambda x: function(x, *extras, **options), x, cotangent)
            return target.gradients[case.op](x, *extras, cotangent)
        if target.array == "list":
            return _row_by_row(function, case, x, *extras)
        return function(x, *extras, **options)

    def _online(self, online: Online, case: Case, hand_over: HandOver) -> np.ndarray:
        chunks = [hand_over(chunk) for chunk in np.split(case.x, case.cuts, axis=-1)]
        state = _merged_state(online, chunks, case.order)
        shares = [self.arrays.unwrap(online.normalize(state, chunk)) for chunk in chunks]
        return np.concatenate(shares, axis=-1)

    def _sample(self, sample: Function, case: Case, hand_over: HandOver) -> np.ndarray:
        repeated = np.tile(case.x, (case.draws, 1))
        drawn = self.arrays.unwrap(sample(hand_over(repeated), case.seed))
        if drawn.shape != (len(repeated),):
            raise TargetFault(f"returned shape {drawn.shape}, expected one class for each row")
        return drawn.reshape(case.answer_shape)


def _merged_state(online: Online, chunks: list[Any], order: str) -> Any:
    if order == "tree" and (half := len(chunks) // 2):
        left, right = (_merged_state(online, part, order) for part in (chunks[:half], chunks[half:]))
        return online.merge(left, right)
    if order == "forward" and online.update:
        return reduce(online.update, chunks[1:], online.summarize(chunks[0]))
    return reduce(online.merge, map(online.summarize, chunks[::-1] if order == "backward" else chunks))


def _row_by_row(function: Function, case: Case, x: np.ndarray, *extras: np.ndarray) -> np.ndarray:
    rows = x.astype(np.float64).tolist()
    answers = [function(*arguments) for arguments in zip(rows, *(e.tolist() for e in extras), strict=True)]
    for answer in answers:
        if not isinstance(answer, Real if case.reduces else list | tuple | np.ndarray):
            wanted = "number" if case.reduces else "list"
            raise TargetFault(f"returned {type(answer).__name__}, not a {wanted}")
    # Copying the lists back shows the caller any change that the target made to them.
    x[...] = np.reshape(rows, x.shape) if all(len(row) == case.length for row in rows) else np.nan
    y = np.array(answers) if answers else np.empty(case.answer_shape)
    return y.astype(x.dtype) if y.dtype.kind in "fi" else y

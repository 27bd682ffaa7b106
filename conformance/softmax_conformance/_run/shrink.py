"""Makes a failing case small and simple. The budget counts work, not time, so results repeat."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from .._case import Case
from .._compare import Finding
from .._errors import Crash, Hang
from .._formats import rounded

BUDGET = 3_000_000  # in elements sent to the target
CALL_COST = 10_000
RESTART_COST = 400_000
CLEAR_FAILURE = 10  # a failure this far past the bound may not fade to a marginal one


def shrink(case: Case, finding: Finding, judge: Callable[[Case], Finding]) -> tuple[Case, Finding]:
    if isinstance(finding.fault, Hang) or case.x.size == 0:  # every attempt would wait out the timeout
        return case, finding
    shrinker = Shrinker(case, finding, judge)
    shrinker.run()
    return shrinker.case, shrinker.finding


class Shrinker:
    def __init__(self, case: Case, finding: Finding, judge: Callable[[Case], Finding]) -> None:
        self.case, self.finding, self.judge = case, finding, judge
        self.least_ratio = min(finding.ratio / 2, CLEAR_FAILURE)
        self.budget = BUDGET

    def run(self) -> None:
        if self.case.axis != -1:
            self.attempt(self.case.flattened())
        if self.case.axis == -1 and self.case.x.ndim == 2 and len(self.case.x) > 1:
            self.attempt(self.case.take(0, np.array([self.finding.row])))
        before = None
        while self.case is not before:
            before = self.case
            self.attempt_values(np.zeros(self.case.x.shape))
            for dimension in range(self.case.x.ndim):
                self.shorten(dimension)
            self.simplify_values()

    def attempt(self, candidate: Case) -> bool:
        """Adopts the candidate if it fails in the same way."""
        if self.budget <= 0 or candidate.is_ordinary() != self.case.is_ordinary():
            return False
        finding = self.judge(candidate)
        self.budget -= CALL_COST + candidate.x.size * max(1, candidate.draws // 10)
        if isinstance(finding.fault, Crash | Hang):
            self.budget -= RESTART_COST if isinstance(finding.fault, Crash) else BUDGET
        same_kind = type(finding.fault) is type(self.finding.fault)
        if finding.failed and same_kind and finding.ratio >= self.least_ratio:
            self.case, self.finding = candidate, finding
            return True
        return False

    def shorten(self, dimension: int) -> None:
        whole = self.case
        size = whole.x.shape[dimension]

        def fails_at(count: int) -> bool:
            return any(
                self.attempt(whole.take(dimension, kept)) for kept in self.subsets(whole, dimension, count)
            )

        # Short attempts are cheap, so climb from 1 and then bisect. Faults in a loop's tail come and go
        # with the length, which is why the first few lengths are all tried.
        passing, failing = 0, size
        for count in (1, 2, 3, 5, *(2**power + 1 for power in range(3, size.bit_length()))):
            if count >= size or fails_at(count):
                failing = min(count, size)
                break
            passing = count
        while failing - passing > 1:
            middle = (passing + failing) // 2
            passing, failing = (passing, middle) if fails_at(middle) else (middle, failing)

    def subsets(self, case: Case, dimension: int, count: int) -> Iterator[np.ndarray]:
        """Ways to keep `count` entries: the first, the last, and those that matter most."""
        size = case.x.shape[dimension]
        yield np.arange(count)
        if not case.x.any() and case.mask is None:
            return
        yield np.arange(size - count, size)
        if case.x.shape == (1, size) and 1 < count <= 3:
            logits = case.kept_logits()[0]
            chosen = [logits.argmax(), min(self.finding.column, size - 1), logits.argmin(), *logits.argsort()]
            if case.labels is not None and 0 <= case.labels[0] < size:
                chosen.insert(1, case.labels[0])
            yield np.sort(list(dict.fromkeys(chosen[: count + 4]))[:count])

    def simplify_values(self) -> None:
        if self.case.mask is not None and not self.case.mask.all():
            self.attempt(replace(self.case, mask=np.ones_like(self.case.mask)))
        self.attempt_values(self.values().round())
        size = self.case.x.size
        for part in np.array_split(np.arange(size), min(size, 8)):
            values = self.values()
            values.flat[part] = 0
            if not self.attempt_values(values) and len(part) <= 2:
                values.flat[part] = [float(f"{value:.0e}") for value in self.values().flat[part]]
                self.attempt_values(values)

    def values(self) -> np.ndarray:
        return self.case.x.astype(np.float64)

    def attempt_values(self, values: np.ndarray) -> bool:
        x = rounded(values + 0.0, self.case.x.dtype)  # adding zero turns -0 into 0
        return x.tobytes() != self.case.x.tobytes() and self.attempt(replace(self.case, x=x))

"""What a run produces."""

import shlex
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import numpy as np

from .._case import Case
from .._checks.catalogue import CHECKS
from .._compare import Finding
from .._describe import describe_input, describe_values
from .._formats import rounded


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    KNOWN = "known"  # failed, and listed as a known failure
    FIXED = "fixed"  # listed as a known failure, but passed
    REPORTED = "reported"  # libraries reasonably differ, so the behaviour is only described
    NOT_RUN = "not run"


@dataclass
class Failure:
    case: Case
    finding: Finding
    cause: str
    file: Path | None = None
    target_arguments: list[str] | None = None  # None for a function that only Python code can name

    def details(self) -> dict[str, str]:
        """Labelled lines, the same in every kind of report."""
        finding = self.finding
        lines = {"input": describe_input(self.case)}
        if finding.expected is not None and finding.actual is not None:
            shown = "float64" if self.case.x.dtype == "float64" else "float32"
            row = f" (row {finding.row})" if self.case.x.size > self.case.length else ""
            lines["expected"] = describe_values(rounded(finding.expected, shown)) + row
            lines["actual"] = describe_values(rounded(finding.actual, shown)) + row
        lines |= {"problem": finding.message, "likely cause": self.cause}
        if self.file is not None and self.target_arguments is not None:
            lines["replay"] = shlex.join(
                ["softmax-conformance", "replay", str(self.file), *self.target_arguments]
            )
        elif self.file is not None:
            lines["replay"] = f"softmax_conformance.replay({str(self.file)!r}, your_function)"
        return lines


@dataclass
class Result:
    """One check, on one op in one dtype."""

    op: str
    dtype: str
    check: str
    status: Status = Status.PASSED
    cases: int = 0
    ratio: float = 0.0  # the worst error / bound
    ulps: float = 0.0  # the worst error in units in the last place
    note: str = ""
    failure: Failure | None = None
    ulps_by_length: dict[float, float] = field(default_factory=dict)
    ulps_by_spread: dict[float, float] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return f"{self.op}/{self.dtype}/{self.check}"

    @np.errstate(all="ignore")
    def record_errors(self, case: Case, finding: Finding) -> None:
        """Keeps the worst error at each row length, and at each spread (max - min) to a power of two."""
        if finding.row_ulps is None or not finding.row_ulps.any():
            return
        worst = float(finding.row_ulps.max())
        self.ulps = max(self.ulps, worst)
        self.ulps_by_length[case.length] = max(worst, self.ulps_by_length.get(case.length, 0))
        logits = case.kept_logits()
        spreads = logits.max(-1) - logits.min(-1, where=np.isfinite(logits), initial=np.inf)
        buckets = 2 ** np.log2(np.nan_to_num(spreads).clip(2**-6, 2**12)).round()
        for bucket in np.unique(buckets).tolist():
            worst = float(finding.row_ulps[buckets == bucket].max())
            self.ulps_by_spread[bucket] = max(worst, self.ulps_by_spread.get(bucket, 0))

    def __str__(self) -> str:
        lines = [f"{self.id}: {self.status}" + (f": {self.note}" if self.note else "")]
        if self.failure is not None:
            lines += [f"  {label}: {text}" for label, text in self.failure.details().items()]
        return "\n".join(lines)


@dataclass(repr=False)
class Report:
    """Every result for one target."""

    target: str
    level: str
    seed: int
    results: list[Result] = field(default_factory=list)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == Status.FAILED]

    @property
    def ran(self) -> bool:
        """Whether there is a verdict. Edge cases give none when all the other checks could not run."""
        decisive = [result for result in self.results if not CHECKS[result.check].is_edge_case]
        statuses = {result.status for result in decisive or self.results}
        return bool(self.failures or statuses - {Status.NOT_RUN})

    @property
    def conforms(self) -> bool:
        return self.ran and not self.failures

    def summary(self) -> str:
        verdict = "conforms" if self.conforms else "does not conform" if self.ran else "was not checked"
        counts = Counter(result.status for result in self.results)
        tally = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
        return f"{self.target} {verdict} ({self.level}, seed {self.seed}): {tally}"

    def __bool__(self) -> bool:
        """So that `assert check(f)` means what it says."""
        return self.conforms

    def __str__(self) -> str:
        return "\n".join([*map(str, self.failures), self.summary()])

    __repr__ = __str__

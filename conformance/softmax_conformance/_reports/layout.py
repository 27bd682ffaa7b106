"""Arranges results into the tables and groups that the terminal and the HTML report share."""

from collections import defaultdict
from dataclasses import dataclass, field

from .._checks.catalogue import CHECKS
from .._run.results import Report, Result, Status

LEGEND = "Figures are the worst error / bound (above 1 fails), then the worst error in ULPs."


@dataclass
class Grid:
    """Checks down the side. Targets go across, or dtypes where there is only one target."""

    title: str
    columns: dict[str, dict[str, Result]] = field(default_factory=lambda: defaultdict(dict))

    def rows(self) -> list[tuple[str, list[Result | None]]]:
        rows = [(check, [column.get(check) for column in self.columns.values()]) for check in CHECKS]
        return [(check, cells) for check, cells in rows if any(cells)]


def grids(reports: list[Report]) -> list[Grid]:
    found: dict[str, Grid] = {}
    for report in reports:
        for result in report.results:
            if len(reports) > 1:
                title, column = f"{result.op}, {result.dtype}", report.target
            else:
                title, column = f"{report.target}: {result.op}", result.dtype
            found.setdefault(title, Grid(title)).columns[column][result.check] = result
    return list(found.values())


def cell_text(result: Result | None) -> str:
    if result is None:
        return "-"
    if result.status == Status.REPORTED and is_described_in_cell(result):
        return result.note.removeprefix("gives ")
    word = {Status.PASSED: "ok", Status.FAILED: "FAIL"}.get(result.status, str(result.status))
    if result.status not in (Status.PASSED, Status.FAILED) or not 0 < result.ratio < float("inf"):
        return word
    return f"{word} {_short(result.ratio, 2)}" + (f" {_short(result.ulps, 1)}ulp" if result.ulps else "")


def is_described_in_cell(result: Result) -> bool:
    return result.note.startswith("gives ")


def notes(report: Report) -> dict[tuple[Status, str], list[Result]]:
    """Results that have something to say beyond their cell, grouped by what they say."""
    groups = defaultdict(list)
    for result in report.results:
        if result.note and not is_described_in_cell(result):
            groups[result.status, result.note].append(result)
    return groups


def failures_by_cause(report: Report) -> list[list[Result]]:
    """Each group starts with its smallest input."""
    groups = defaultdict(list)
    failures = [(result, result.failure) for result in report.failures if result.failure]
    for result, failure in sorted(failures, key=lambda pair: pair[1].case.x.size):
        groups[result.op, failure.cause].append(result)
    return sorted(groups.values(), key=len, reverse=True)


def _short(value: float, decimals: int) -> str:
    return f"{value:.{decimals}f}" if value < 10 else f"{value:.0f}" if value < 1e4 else f"{value:.0e}"

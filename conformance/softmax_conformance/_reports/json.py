"""The report for programs. It holds no times, so the same run gives the same bytes."""

import json
import math
from typing import Any

from .._json_codec import encode_case, encode_floats
from .._run.results import Failure, Report, Result

VERSION = 1
MAX_INLINE_ELEMENTS = 1024  # larger inputs are in the failure file


def render(reports: list[Report]) -> str:
    targets = [
        {
            "target": report.target,
            "level": report.level,
            "seed": report.seed,
            "conforms": report.conforms,
            "results": [_result(result) for result in report.results],
        }
        for report in reports
    ]
    document = {"version": VERSION, "conforms": all(reports), "targets": targets}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _result(result: Result) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("op", "dtype", "check", "status", "cases", "note")}
    figures = {"error_over_bound": result.ratio, "ulps": result.ulps}
    fields |= {name: value if math.isfinite(value) else "inf" for name, value in figures.items()}
    return fields | {"failure": result.failure and _failure(result.failure)}


def _failure(failure: Failure) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "input": failure.details()["input"],
        "problem": failure.finding.message,
        "likely_cause": failure.cause,
        "file": failure.file and str(failure.file),
    }
    if failure.case.x.size <= MAX_INLINE_ELEMENTS:
        rows = {"expected": failure.finding.expected, "actual": failure.finding.actual}
        fields["case"] = encode_case(failure.case)
        fields |= {name: encode_floats(row) for name, row in rows.items() if row is not None}
    return fields

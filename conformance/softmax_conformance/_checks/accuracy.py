"""Judges that compare the target's answer with the oracle's."""

import numpy as np

from .._case import Case
from .._compare import Finding, compare
from .._describe import describe_values
from .._errors import TargetFault, Unsupported, clipped, one_line
from .._frequencies import compare_frequencies
from .._tolerance import expectation
from .probe import Probe

SPOILS_OTHER_ROWS = "spoils other rows"


def accurate(probe: Probe, case: Case) -> Finding:
    return against_oracle(probe.rows(case), case, probe.level)


def against_oracle(y: np.ndarray, case: Case, level: str) -> Finding:
    if case.op == "sample":
        return compare_frequencies(y, case)
    return compare(y, expectation(case, level), "y" if case.cotangent is None else "gradient")


def edge_case(probe: Probe, case: Case) -> Finding:
    """`strict` has one right answer here. `standard` only says what the target does."""
    if probe.level == "strict":
        return accurate(probe, case)
    try:
        y = probe.rows(case)
    except Unsupported:
        raise
    except TargetFault as fault:
        return Finding(note=clipped(one_line(fault), 100))
    ordinary = case.ordinary_rows()
    if ordinary.any() and case.op != "sample":
        neighbours = case.take(0, np.flatnonzero(ordinary))
        finding = against_oracle(y[ordinary], neighbours, probe.level)
        if finding.failed and not accurate(probe, neighbours).failed:
            return Finding(note=SPOILS_OTHER_ROWS)
    if len(case.x) != 1:
        return Finding()
    shown = np.unique(y) if case.op == "sample" else y[0].astype(np.float32).round(2)
    return Finding(note=f"gives {describe_values(shown)}")

"""The checks' handle on a target: every call is validated, and watched for broken contracts."""

from typing import NamedTuple

import numpy as np

from .._case import Case
from .._errors import TargetFault
from .._targets.local import Caller, Reply
from .contracts import Contract, modified_input, noise, wrong_dtype, wrong_shape

WATCHED: tuple[Contract, ...] = (wrong_dtype, modified_input, noise)


class Breach(NamedTuple):
    case: Case
    problem: str


class Probe:
    def __init__(self, caller: Caller, level: str) -> None:
        self.caller, self.level = caller, level
        # A breach seen during any check is filed under its own check, so the others can judge values.
        self.breaches: dict[tuple[str, str, Contract | None], Breach] = {}

    def reply(self, case: Case) -> Reply:
        reply = self.caller.call(case)
        for contract in WATCHED:
            if (problem := contract(case, reply)) and (self.level == "strict" or case.is_ordinary()):
                self.breaches.setdefault((case.op, case.x.dtype.name, contract), Breach(case, problem))
        return reply

    def problem(self, contract: Contract, case: Case) -> str | None:
        """A breach is not tried again, since it may not repeat: a print under `jit` runs once per shape."""
        breach = self.breaches.get((case.op, case.x.dtype.name, contract))
        return breach.problem if breach and breach.case is case else contract(case, self.reply(case))

    def rows(self, case: Case) -> np.ndarray:
        """The target's answer, laid out like the oracle's."""
        reply = self.reply(case)
        if problem := wrong_shape(case, reply):
            raise TargetFault(problem)
        return reply.y if case.op == "sample" else case.to_rows(reply.y).astype(np.float64)

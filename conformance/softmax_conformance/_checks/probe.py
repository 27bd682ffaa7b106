"""The checks' handle on a target: every call is validated, and watched for broken contracts."""

import numpy as np

from .._case import Case
from .._errors import TargetFault
from .._targets.local import Caller, Reply
from .contracts import Contract, modified_input, noise, wrong_dtype, wrong_shape

WATCHED: tuple[Contract, ...] = (wrong_dtype, modified_input, noise)


class Probe:
    def __init__(self, caller: Caller, level: str) -> None:
        self.caller, self.level = caller, level
        # A breach seen during any check is filed under its own check, so the others can judge values.
        self.suspects: dict[tuple[str, str, Contract | None], Case] = {}

    def reply(self, case: Case) -> Reply:
        reply = self.caller.call(case)
        for contract in WATCHED:
            if contract(case, reply) and case.is_ordinary():
                self.suspects.setdefault((case.op, case.x.dtype.name, contract), case)
        return reply

    def rows(self, case: Case) -> np.ndarray:
        """The target's answer, laid out like the oracle's."""
        reply = self.reply(case)
        if problem := wrong_shape(case, reply):
            raise TargetFault(problem)
        return reply.y if case.op == "sample" else case.to_rows(reply.y).astype(np.float64)

"""What a check is made of."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from .._case import ROW_OPS, Case
from .._compare import Finding
from .._errors import TargetFault
from .._inputs.builder import Cases, Inputs
from .._targets.target import Profile
from .accuracy import accurate, edge_case
from .contracts import Contract
from .probe import Probe


@dataclass(frozen=True)
class Check:
    name: str  # stored in failure files and known-failure lists, so it never changes
    cases: Callable[[Inputs], Cases]
    judge: Callable[[Probe, Case], Finding] = accurate
    ops: Collection[str] = ROW_OPS
    feature: str | None = None  # what a target must have for the check to apply
    strict_only: bool = False
    contract: Contract | None = None
    peer: str | None = None

    @property
    def is_edge_case(self) -> bool:
        return self.judge is edge_case

    def applies(self, profile: Profile, op: str, level: str) -> bool:
        return (
            op in self.ops
            and (self.feature is None or op in profile.features[self.feature])
            and (level == "strict" or not self.strict_only)
            and self.name not in profile.unbreakable
            and self.peer != profile.name
        )

    def run(self, probe: Probe, case: Case) -> Finding:
        try:
            return self.judge(probe, case)
        except TargetFault as fault:
            return Finding.of_fault(fault)

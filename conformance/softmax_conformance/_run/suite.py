"""Runs the checks on one target."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._case import OPS, Case
from .._checks import peers
from .._checks.accuracy import SPOILS_OTHER_ROWS, accurate
from .._checks.catalogue import CHECKS
from .._checks.check import Check
from .._checks.probe import Probe
from .._compare import Finding
from .._errors import Unsupported, UsageError, one_line, require_choice
from .._formats import DTYPES
from .._inputs.builder import Inputs
from .._oracle import wide_type
from .._targets.isolated import IsolatedCaller
from .._targets.local import Caller, LocalCaller
from .._targets.naming import name_of
from .._targets.spec import Spec
from .._targets.target import Function, Target
from .causes import likely_cause
from .failure_files import save_failure
from .known_failures import KnownFailures, validated
from .options import Options
from .results import Failure, Report, Result, Status
from .shrink import shrink

Checkable = Function | Target | str


class Step(NamedTuple):
    op: str
    dtype: str
    check: Check

    @property
    def id(self) -> str:
        return f"{self.op}/{self.dtype}/{self.check.name}"

    def result(self, **fields: Any) -> Result:
        return Result(self.op, self.dtype, self.check.name, **fields)


class Suite:
    """The steps that apply to one target. If that is a string, `spec` is loaded in a worker."""

    def __init__(
        self, target: Checkable, spec: Spec, options: Options, caller_globals: Mapping[str, Any] = {}
    ) -> None:
        require_choice("op", spec.op or "softmax", OPS)
        require_choice("dtype", spec.dtype or "float32", DTYPES)
        self.options = options
        self._replay_arguments = partial(_replay_arguments, target, spec, caller_globals)
        self.caller: Caller
        self.spec: Spec | None  # how a replay file can load the target again
        if isinstance(target, str):
            self.caller, self.spec = IsolatedCaller(spec, options.timeout), spec
        else:
            self.caller, self.spec = LocalCaller(spec.target_for(target)), None
        self.probe, profile = Probe(self.caller, options.level), self.caller.profile
        applicable = [
            Step(op, dtype, check)
            for op, dtype, check in product(profile.ops, profile.dtypes, CHECKS.values())
            if check.applies(profile, op, options.level)
        ]
        self.steps = [
            step
            for step in applicable
            if spec.op in (None, step.op) and spec.dtype in (None, step.dtype)
            if not options.only or step.check.name in options.only
        ]
        shipped = validated(profile.known_failures) if options.level == "standard" else {}
        reasons = shipped | dict(options.known_failures)
        self.known_failures = KnownFailures(reasons, [step.id for step in applicable])

    def require_steps(self) -> None:
        if not self.steps:
            profile = self.caller.profile
            has = f"{', '.join(profile.ops)} in {', '.join(profile.dtypes)}"
            raise UsageError(f"no check applies to {profile.name} with these options; it has {has}")

    def run(self, on_step: Callable[[str, Step], None] = lambda name, step: None) -> Report:
        report = Report(self.caller.profile.name, self.options.level, self.options.seed)
        for step in self.steps:
            if step.check.peer and not self.options.fail_fast:
                peers.start(step.check.peer)
        for step in self.steps:
            on_step(report.target, step)
            if self.options.fail_fast and report.failures:
                report.results.append(step.result(status=Status.NOT_RUN, note="an earlier check failed"))
            else:
                report.results.append(self.run_step(step))
        self.known_failures.mark_fixed()
        return report

    def run_step(self, step: Step) -> Result:
        result = step.result()
        try:
            wide_type(DTYPES[step.dtype])  # without an oracle, no check of this dtype may count
            if step.check.peer:
                peers.require(step.check.peer, step.op, step.dtype)
            self._judge_cases(step, self._cases(step), result)
        except UsageError as error:
            result.status, result.note = Status.NOT_RUN, one_line(error)
        self.known_failures.record(result)
        return result

    def replay(self, step: Step, case: Case) -> Result:
        # A file from one target can be tried on any other that has the op, even on the peer that it names.
        fits_any_target = step.check.contract or step.check.peer
        if not (step in self.steps or (self.steps and fits_any_target)):
            raise UsageError(f"{step.id} does not apply to {self.caller.profile.name}")
        finding = step.check.run(self.probe, case)
        if isinstance(finding.fault, Unsupported):
            raise UsageError(f"{self.caller.profile.name} declined the case: {finding.message}")
        result = step.result(cases=1, ratio=finding.ratio, note=finding.note)
        if finding.failed:
            result.status, result.failure = Status.FAILED, self._explained(step, case, finding)
        return result

    def _cases(self, step: Step) -> Iterable[Case]:
        # Each step has its own stream, so it sees the same cases whichever other steps run.
        rng = np.random.default_rng([self.options.seed, zlib.crc32(step.id.encode())])
        inputs = Inputs(step.op, step.dtype, rng, self.options.examples, self.caller.profile.few_shapes)
        breach = self.probe.breaches.get((step.op, step.dtype, step.check.contract))
        return chain([breach.case] if breach else [], step.check.cases(inputs))

    def _judge_cases(self, step: Step, cases: Iterable[Case], result: Result) -> None:
        if step.check.is_edge_case and self.options.level == "standard":
            result.status = Status.REPORTED
        declined = []
        for case in cases:
            finding = step.check.run(self.probe, case)
            if isinstance(finding.fault, Unsupported):
                declined.append(finding.message)
                continue
            result.cases += 1
            result.ratio = max(result.ratio, finding.ratio)
            if finding.note and (not result.note or finding.note == SPOILS_OTHER_ROWS):
                result.status, result.note = Status.REPORTED, finding.note
            if step.check.judge is accurate:
                result.record_errors(case, finding)
            if finding.failed:
                return self._record_failure(step, case, finding, result)
        if declined:
            tally = f"declined {len(declined)} of {len(declined) + result.cases} cases: {declined[0]}"
            result.note = result.note or tally
            if not result.cases:
                result.status = Status.NOT_RUN

    def _record_failure(self, step: Step, case: Case, finding: Finding, result: Result) -> None:
        if reason := self.known_failures.reason_for(step.id):
            result.status, result.note = Status.KNOWN, reason
            result.failure = Failure(case, finding, reason)
            return
        case, finding = shrink(case, finding, partial(step.check.run, self.probe))
        result.status, result.note = Status.FAILED, ""
        result.failure = failure = self._explained(step, case, finding)
        if self.options.failures_dir is not None:
            folder, name = Path(self.options.failures_dir), self.caller.profile.name
            try:
                failure.file = save_failure(folder, name, self.spec, self.options.level, step.check, failure)
                failure.target_arguments = self._replay_arguments()
            except OSError as error:
                result.note = f"no replay file was saved: {one_line(error)}"

    def _explained(self, step: Step, case: Case, finding: Finding) -> Failure:
        return Failure(case, finding, likely_cause(step.check, self.probe, case, finding))


def _replay_arguments(target: Checkable, spec: Spec, caller_globals: Mapping[str, Any]) -> list[str] | None:
    text = target if isinstance(target, str) else name_of(target, caller_globals)
    return None if text is None else replace(spec, text=text).arguments()

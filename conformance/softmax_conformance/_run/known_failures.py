"""Lists of known failures: patterns over `op/dtype/check`, each with its reason."""

import tomllib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from .._case import OPS
from .._checks.catalogue import CHECKS
from .._errors import UsageError, one_line
from .._formats import DTYPES
from .results import Result, Status


class KnownFailures:
    """The list for one target. `ids` are all the checks that apply to it, whether or not they will run."""

    def __init__(self, reasons: Mapping[str, str], ids: Sequence[str]) -> None:
        self.reasons = reasons
        self.covered = {pattern: [each for each in ids if matches(pattern, each)] for pattern in reasons}
        self.results: dict[str, Result] = {}

    def reason_for(self, result_id: str) -> str | None:
        reasons = (self.reasons[pattern] for pattern, ids in self.covered.items() if result_id in ids)
        return next(reasons, None)

    def record(self, result: Result) -> None:
        self.results[result.id] = result

    def mark_fixed(self) -> list[Result]:
        """Marks the last pass under each pattern whose checks have all had their turn, and none failed."""
        marked = []
        for pattern, ids in self.covered.items():
            results = [self.results[each] for each in ids if each in self.results]
            if len(results) < len(ids) or any(r.status in (Status.KNOWN, Status.FIXED) for r in results):
                continue
            if passes := [result for result in results if result.status == Status.PASSED]:
                last = passes[-1]
                last.status, last.note = Status.FIXED, f"the known failure {pattern!r} no longer fails"
                marked.append(last)
        return marked


def read_known_failures(path: Path) -> dict[str, str]:
    try:
        return validated(tomllib.loads(path.read_text("utf-8-sig")))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read known failures from {path}: {one_line(error)}") from None


def validated(known: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(known, Mapping):
        raise UsageError(f"known_failures must be a dict of patterns and reasons; got {known!r:.60}")
    ids = ["/".join(parts) for parts in product(OPS, DTYPES, CHECKS)]
    for pattern, reason in known.items():
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError(f"the known failure {pattern!r} needs a reason in words; got {reason!r}")
        for part in pattern.split("|"):
            if not any(matches(part, result_id) for result_id in ids):
                raise UsageError(f"the known failure {part!r} matches no op/dtype/check")
    return dict(known)


def matches(pattern: str, result_id: str) -> bool:
    """`|` separates alternatives, and each may leave out its leading parts, as `float16/long-rows` does."""
    return any(fnmatchcase(result_id, "*/" * (2 - part.count("/")) + part) for part in pattern.split("|"))

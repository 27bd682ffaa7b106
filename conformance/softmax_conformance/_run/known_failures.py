"""Lists of known failures: patterns over `op/dtype/check`, each with its reason."""

import tomllib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from .._case import OPS
from .._checks.catalogue import CHECKS
from .._errors import UsageError, one_line
from .._formats import DTYPES


def read_known_failures(path: Path) -> dict[str, str]:
    try:
        return validated(tomllib.loads(path.read_text("utf-8-sig")))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read known failures from {path}: {one_line(error)}") from None


def validated(known: Mapping[str, str]) -> dict[str, str]:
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

"""Failure files, which replay one case bit for bit. Every released format version must stay readable."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from .._case import Case
from .._checks.catalogue import CHECKS
from .._checks.check import Check
from .._errors import UsageError, one_line, require_choice
from .._json_codec import decode_case, encode_case
from .._targets.arrays import ARRAY_KINDS
from .._targets.spec import Spec
from .._tolerance import LEVELS
from .results import Failure

FORMAT = "softmax-conformance-failure"
VERSION = 1
MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class StoredFailure:
    spec: Spec | None  # None for a function that was passed to the Python API
    level: str
    check: Check
    case: Case


def save_failure(
    folder: Path, name: str, spec: Spec | None, level: str, check: Check, failure: Failure
) -> Path:
    case = failure.case
    fields = {
        "format": FORMAT,
        "version": VERSION,
        "target": spec and asdict(spec),
        "level": level,
        "check": check.name,
        "problem": failure.finding.message,
        "likely_cause": failure.cause,
        "case": encode_case(case),
    }
    text = "{\n" + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in fields.items()) + "\n}\n"
    # The digest keeps one failure from overwriting another.
    digest = hashlib.sha256(text.encode()).hexdigest()[:6]
    stem = re.sub(r"\W+", "_", name.rpartition("/")[2], flags=re.ASCII)[-40:]
    path = folder / f"{stem}-{case.op}-{case.x.dtype}-{check.name}-{digest}.json"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def load_failure(path: Path) -> StoredFailure:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        return _decode(json.loads(path.read_text("utf-8-sig")))
    except KeyError as error:
        raise UsageError(f"cannot replay {path}: the field {error} is missing") from None
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise UsageError(f"cannot replay {path}: {one_line(error)}") from None


def _decode(fields: object) -> StoredFailure:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise UsageError("it is not a failure file")
    if fields["version"] != VERSION:
        raise UsageError(f"it has format version {fields['version']!r}, and this release reads {VERSION}")
    require_choice("level", fields["level"], LEVELS)
    require_choice("check", fields["check"], CHECKS)
    check, case = CHECKS[fields["check"]], decode_case(fields["case"])
    require_choice(f"the op of {check.name}", case.op, check.ops)
    if case.x.ndim != 2 and check.feature not in ("inner axes", "joint axes") and check.contract is None:
        raise UsageError(f"{check.name} needs a 2-D x; got shape {case.x.shape}")
    spec = None if fields["target"] is None else Spec(**fields["target"])
    if spec is not None and not isinstance(spec.text, str):
        raise UsageError(f"the target's text must be a string; got {spec.text!r:.40}")
    if spec is not None and spec.array is not None:
        require_choice("the target's array", spec.array, ARRAY_KINDS)
    return StoredFailure(spec, fields["level"], check, case)

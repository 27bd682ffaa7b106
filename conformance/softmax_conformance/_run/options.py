"""The options that control a run, the same for the command and the Python API."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._checks.catalogue import CHECKS
from .._errors import UsageError, require_choice
from .._targets.isolated import DEFAULT_TIMEOUT
from .._tolerance import LEVELS
from .known_failures import validated

MAX_EXAMPLES = 100_000
MAX_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class Options:
    level: str = "standard"
    seed: int = 0
    examples: int = 100
    timeout: float = DEFAULT_TIMEOUT
    only: Collection[str] = ()
    fail_fast: bool = False
    known_failures: Mapping[str, str] = field(default_factory=dict)
    failures_dir: str | Path | None = None

    def __post_init__(self) -> None:
        require_choice("level", self.level, LEVELS)
        if not isinstance(self.seed, int) or self.seed < 0:
            raise UsageError(f"seed must be a whole number, 0 or more; got {self.seed!r}")
        if not isinstance(self.examples, int) or not 1 <= self.examples <= MAX_EXAMPLES:
            raise UsageError(f"examples must be from 1 to {MAX_EXAMPLES}; got {self.examples!r}")
        if not 0 < self.timeout <= MAX_SECONDS:
            raise UsageError(f"timeout must be above 0 and at most {MAX_SECONDS} s; got {self.timeout!r}")
        if isinstance(self.only, str):
            raise UsageError(f"only must be a list of checks; got {self.only!r}")
        for name in self.only:
            require_choice("a check", name, CHECKS)
        validated(self.known_failures)

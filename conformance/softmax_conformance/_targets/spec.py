"""A target as the user names it, with the options that say how to call it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._case import ROW_OPS
from .._errors import UsageError, require_choice
from .target import Function, Target

CALLING_OPTIONS = ("array", "axis", "autodiff")  # these say how to call a Python function
LIBRARY_SUFFIXES = {".so", ".dylib"}


@dataclass(frozen=True)
class Spec:
    text: str
    command: bool = False
    op: str | None = None
    dtype: str | None = None
    array: str | None = None
    axis: bool = False
    autodiff: bool = False

    @property
    def names_python(self) -> bool:
        """Whether the text is `file.py:name` or `package.module:name`."""
        source = self.text.rpartition(":")[0]
        is_library = not source.endswith(".py") and LIBRARY_SUFFIXES & set(Path(source).suffixes)
        return bool(source) and not self.command and not is_library

    def arguments(self) -> list[str]:
        """What names this target on a command line."""
        words = ["--command", self.text] if self.command else [self.text]
        words += ["--array", self.array] if self.array else []
        return words + [f"--{option}" for option in ("axis", "autodiff") if getattr(self, option)]

    def function_target(self, function: Function, **fields: Any) -> Target:
        """The target that has this one function."""
        op = self.op or "softmax"
        require_choice("the op of a single function", op, (*ROW_OPS, "sample"))
        defaults: dict[str, Any] = {
            op: function,
            "name": self.text,
            "dtypes": (self.dtype or "float32",),
            "array": self.array or "numpy",
            "axis": self.axis,
            "gradients": "autodiff" if self.autodiff else {},
        }
        return Target(**defaults | fields)

    def refuse_calling_options(self, because: str) -> None:
        for option in CALLING_OPTIONS:
            if getattr(self, option):
                raise UsageError(f"--{option} does not apply, because {because}")

    def target_for(self, implementation: Function | Target) -> Target:
        if not isinstance(implementation, Target):
            return self.function_target(implementation)
        self.refuse_calling_options(because="a Target says how it is called")
        return implementation

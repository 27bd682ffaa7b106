"""Finds the text by which the command can load a Python object again."""

import sys
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from types import FunctionType
from typing import Any


def name_of(target: Any, caller: Mapping[str, Any]) -> str | None:
    """As `module:name`, if its own module or the globals of the `caller` lead to it."""
    home, name = sys.modules.get(getattr(target, "__module__", "")), getattr(target, "__qualname__", "")
    if home and _attribute(home, name) is target and (source := _source(vars(home))):
        return f"{source}:{name}"
    if source := _source(caller):
        for name, value in caller.items():
            if value is target:
                return f"{source}:{name}"
            if isinstance(value, FunctionType) and vars(value).get("target") is target:  # `conformance_tests`
                return f"{source}:{name}.target"
    return None


def _attribute(module: Any, name: str) -> Any:
    try:
        return attrgetter(name)(module)
    except AttributeError:
        return None


def _source(module: Mapping[str, Any]) -> str | None:
    """A module of a package needs its dotted name, for its relative imports. Any other goes by its file."""
    if module.get("__package__") and (spec := module.get("__spec__")):
        return spec.name
    path = Path(module.get("__file__") or "")
    if path.suffix != ".py":
        return None
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

"""Turns the text that names a target into the target. This runs in the worker."""

import re
import sys
from dataclasses import replace
from difflib import get_close_matches
from importlib import import_module, util
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from .._errors import UsageError
from . import builtin, command, native, onnx_model
from .spec import Spec
from .target import Target

TARGET_FORMS = (
    "file.py:function, package.module:function, library.so:symbol, model.onnx,"
    f" or one of {', '.join(builtin.NAMES)}"
)


def load(spec: Spec) -> Target:
    if spec.command:
        return command.load(spec)
    if spec.text in builtin.NAMES:
        return spec.target_for(builtin.load(spec.text))
    if spec.text.endswith(".onnx"):
        return onnx_model.load(spec, _existing(spec.text))
    source, _, name = spec.text.rpartition(":")
    if spec.text.rstrip(":").endswith(".py"):
        raise UsageError(f"name the function too, as in {spec.text.rstrip(':')}:softmax")
    if not source or not name:
        raise _unrecognised(source or name)
    if not spec.names_python:
        return native.load(spec, _existing(source), name)
    return replace(spec.target_for(_find(name, _import(source))), name=spec.text)


def _import(source: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    if source.endswith(".py"):
        return _import_file(_existing(source))
    is_other_file = "." in source and Path(source).is_file()
    if is_other_file or not re.fullmatch(r"[\w.-]+", source):
        raise _unrecognised(source)
    return import_module(source)


def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # as when it is run as a script
    module_spec = util.spec_from_file_location(path.stem, path)
    assert module_spec is not None and module_spec.loader is not None
    module = util.module_from_spec(module_spec)
    sys.modules.setdefault(path.stem, module)
    module_spec.loader.exec_module(module)
    return module


def _find(name: str, module: ModuleType) -> Any:
    try:
        return attrgetter(name)(module)
    except AttributeError as error:
        hint = "".join(f"; did you mean {match}?" for match in get_close_matches(name, dir(module), n=1))
        raise UsageError(f"{error}{hint}") from None


def _unrecognised(source: str) -> UsageError:
    if Path(source).is_file():
        return UsageError("a program needs --command, and a compiled function is library.so:symbol")
    return UsageError(f"expected {TARGET_FORMS}")


def _existing(name: str) -> Path:
    if not Path(name).is_file():
        raise UsageError(f"there is no file {name}")
    return Path(name).resolve()

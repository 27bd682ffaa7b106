"""Well-known libraries as targets. Each module is imported only when its target is asked for."""

import tomllib
from dataclasses import replace
from importlib import import_module, metadata, resources
from typing import Any

from packaging.version import Version

from ..target import Target

NAMES = (
    "jaxsoftmax",
    "jaxsoftmax-xla",
    "jaxsoftmax-kernel",
    "python",
    "numpy",
    "scipy",
    "jax",
    "tensorflow",
    "keras",
    "torch",
)


def load(name: str) -> Target:
    library, *variant = name.split("-")
    target = import_module(f"{__name__}.{library}_target").build(*variant)
    return replace(target, name=name, known_failures=known_faults(name))


def known_faults(name: str) -> dict[str, str]:
    faults = tomllib.loads(resources.files(__name__).joinpath("known_faults.toml").read_text("utf-8"))
    return {"|".join(fault["checks"]): fault["reason"] for fault in faults["fault"] if _has(name, fault)}


def _has(name: str, fault: dict[str, Any]) -> bool:
    if name not in fault["in"]:
        return False
    return "fixed_in" not in fault or Version(metadata.version(name)) < Version(fault["fixed_in"])

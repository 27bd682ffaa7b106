"""Every private name of JAX's that the library uses. If one is gone, that costs a feature and a warning."""

import functools
import pkgutil
from collections.abc import MutableMapping
from typing import Any

from jax.extend.core import Primitive

from jaxsoftmax._core.fallback import warn_once

_NO_NAN_CHECKS = "checkify will not see the NaN in its results"
LOSSES = {
    "jax._src.custom_partitioning:_sharding_callbacks": "automatically sharded calls are using plain JAX",
    "jax._src.checkify:error_checks": _NO_NAN_CHECKS,
    "jax._src.checkify:nan_error_check": _NO_NAN_CHECKS,
    "jax._src.pallas.core:axis_frame": "its functions will not lower inside Pallas kernels",
}


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        warn_once(name, f"this JAX has no {name}, so {LOSSES[name]}")
        return None


def partitioning_callbacks() -> MutableMapping[bytes, object] | None:
    """Where `custom_partitioning` looks up the key that it writes into a program. It holds values weakly."""
    return _find("jax._src.custom_partitioning:_sharding_callbacks")


def check_for_nans(primitive: Primitive) -> None:
    """Has `checkify` look at the primitive's results."""
    rules = _find("jax._src.checkify:error_checks")
    if rules is not None and (rule := _find("jax._src.checkify:nan_error_check")):
        rules[primitive] = functools.partial(rule, primitive)


def is_in_pallas_kernel() -> bool:
    """Pallas has its own compilers, which know only JAX's primitives."""
    find_grid = _find("jax._src.pallas.core:axis_frame")
    try:
        return find_grid is not None and find_grid() is not None
    except AssertionError:
        return False

"""Keeps the caller's JAX settings for code that is traced later, when a `with` block may have ended."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import jax

# JAX keeps the others that matter here, such as the mesh, with each equation.
_OPTIONS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.auto_pcast,
)


@dataclasses.dataclass(frozen=True)
class Settings:
    values: tuple[Hashable, ...]

    @classmethod
    def current(cls) -> "Settings":
        return cls(tuple(option.value for option in _OPTIONS))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for option, value in zip(_OPTIONS, self.values, strict=True):
                if option.value != value:
                    stack.enter_context(option(value))
            yield

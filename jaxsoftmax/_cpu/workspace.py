"""Memory that a thread's tasks use for themselves. It is on the heap, since a thread's stack may be tiny."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from jaxsoftmax._cpu import simd
from jaxsoftmax._cpu.compiler import CACHE_LINE
from jaxsoftmax._cpu.simd import Value


@dataclasses.dataclass
class Workspace:
    start: Value
    size: int = 0


_current: contextvars.ContextVar[Workspace] = contextvars.ContextVar("workspace")


@contextlib.contextmanager
def starting_at(start: Value) -> Iterator[Workspace]:
    """Serves the `buffer`s of the task that is written in the block, and adds up their size."""
    token = _current.set(Workspace(start))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def buffer(size: int) -> Value:
    """Uninitialised bytes that last until the task returns, aligned to a cache line."""
    workspace = _current.get()
    memory = simd.offset(workspace.start, workspace.size)
    workspace.size += simd.round_up(size, CACHE_LINE)
    return memory

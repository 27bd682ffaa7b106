"""Compiles in many processes at once, then times in one at a time."""

import contextlib
import faulthandler
import fcntl
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks import timing

_CALLS_IN_FLIGHT = 10
_SECONDS_PER_FUNCTION = 0.04
_HANG_SECONDS = 60

Measure = Callable[[], Any]


def seconds(functions: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The time of one call of each function. Calls are queued, so the card does not wait for Python."""

    def queued(function: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> None:
            for _ in range(_CALLS_IN_FLIGHT - 1):
                function()
            _wait(function())

        return run

    totals = timing.seconds([queued(function) for function in functions.values()], _SECONDS_PER_FUNCTION)
    return {name: total / _CALLS_IN_FLIGHT for name, total in zip(functions, totals, strict=True)}


def _wait(result: Any) -> None:
    if isinstance(jax.tree.leaves(result)[0], jax.Array):
        jax.block_until_ready(result)
    else:
        sys.modules["torch"].cuda.synchronize()


def measure_all(prepare: Callable[[Any], Measure], items: Sequence[Any], workers: int) -> list[Any]:
    """`prepare(item)()` for each item, or None where that failed. Results must suit JSON."""
    numbered = list(enumerate(items))
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("spawn")
        processes = [
            context.Process(target=_work, args=(prepare, numbered[first::workers], Path(folder)))
            for first in range(min(workers, len(items)))
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        files = [Path(folder) / str(number) for number, _ in numbered]
        return [json.loads(file.read_text()) if file.exists() else None for file in files]


def _work(prepare: Callable[[Any], Measure], items: Sequence[tuple[int, Any]], folder: Path) -> None:
    prepared = []
    with _lock(folder, fcntl.LOCK_SH):
        for number, item in items:
            with _reporting_failure(item):
                prepared.append((number, item, prepare(item)))
    with _lock(folder, fcntl.LOCK_EX):
        for number, item, measure in prepared:
            faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
            with _reporting_failure(item):
                (folder / str(number)).write_text(json.dumps(measure()))
        os._exit(0)  # Gives the card's memory back before the next process takes the lock.


@contextlib.contextmanager
def _lock(folder: Path, kind: int) -> Iterator[None]:
    with open(folder / "lock", "a") as file:
        fcntl.flock(file, kind)
        yield


@contextlib.contextmanager
def _reporting_failure(item: Any) -> Iterator[None]:
    try:
        yield
    except Exception:
        print(f"Case {item} failed:\n{traceback.format_exc(limit=-3)}", flush=True)

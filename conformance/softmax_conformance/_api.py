"""The Python API: check a target, turn its checks into pytest tests, or replay a failure."""

import shlex
import sys
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ._errors import UsageError
from ._run.failure_files import load_failure
from ._run.options import Options
from ._run.results import Report, Result, Status
from ._run.suite import Checkable, Step, Suite
from ._targets import builtin
from ._targets.isolated import DEFAULT_TIMEOUT
from ._targets.spec import CALLING_OPTIONS, Spec
from ._targets.target import Target


def check(target: Checkable, **options: Any) -> Report:
    """Runs every check that applies. The report is true if the target conforms.

    A function or `Target` runs in this process. A string is any target that the command takes, and runs in
    a worker, so that a crash or a hang only fails a check.

    Args:
        options: The command's options, by the same names. `op`, `dtype`, `array`, `axis` and `autodiff`
            say how to call the target, and `command=True` says that it is a program. `level`, `seed`,
            `examples`, `timeout`, `only` (a list), `fail_fast`, `known_failures` (a dict) and
            `failures_dir` (by default no replay files are written) control the run.
    """
    suite = _suite(target, sys._getframe(1).f_globals, **options)
    with closing(suite.caller):
        return suite.run()


def conformance_tests(target: Checkable, **options: Any) -> Callable[[Step], None]:
    """A pytest test for each check: `test_softmax = conformance_tests(softmax)`. Options are `check`'s."""
    import pytest

    suite = _suite(target, sys._getframe(1).f_globals, **options)

    @pytest.mark.parametrize("step", suite.steps, ids=lambda step: step.id)
    def test(step: Step) -> None:
        result = suite.run_step(step)
        for fixed in suite.known_failures.mark_fixed():
            warnings.warn(str(fixed), stacklevel=1)
        if result.status == Status.FAILED:
            pytest.fail(str(result), pytrace=False)
        if result.status == Status.KNOWN:
            pytest.xfail(result.note)
        if result.status in (Status.NOT_RUN, Status.REPORTED):
            pytest.skip(f"{result.status}: {result.note}")

    vars(test)["target"] = target  # so that a replay line can name even a lambda
    return test


def replay(
    file: str | Path,
    target: Checkable | None = None,
    *,
    command: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    **calling: Any,
) -> Result:
    """Runs a stored failure again. Without a `target`, the file must name a built-in one.

    A Python function is called as the stored one was, unless `array`, `axis` or `autodiff` is given.
    """
    stored = load_failure(Path(file))
    step = Step(stored.case.op, stored.case.x.dtype.name, stored.check)
    spec = stored.spec if target is None else Spec(_name(target), command)
    if spec is None:
        raise UsageError(f"{file} came from a function passed to the Python API, so name the target too")
    if target is None and (spec.command or spec.text not in builtin.NAMES):
        # Files get attached to bug reports, so what one names is only text until the user repeats it.
        line = shlex.join(["softmax-conformance", "replay", str(file), *spec.arguments()])
        raise UsageError(f"{file} names code that is not built in; if you trust that code, run: {line}")
    if stored.spec and target is not None and (callable(target) or spec.names_python):
        spec = replace(stored.spec, text=spec.text, command=False)
    spec = replace(spec, op=step.op, dtype=step.dtype, **calling)
    suite = Suite(spec.text if target is None else target, spec, Options(level=stored.level, timeout=timeout))
    with closing(suite.caller):
        return suite.replay(step, stored.case)


def _suite(target: Checkable, caller_globals: dict[str, Any], /, **options: Any) -> Suite:
    spec_fields = ("command", "op", "dtype", *CALLING_OPTIONS)
    calling = {name: options.pop(name) for name in spec_fields if name in options}
    suite = Suite(target, Spec(_name(target), **calling), Options(**options), caller_globals)
    suite.require_steps()
    return suite


def _name(target: Checkable) -> str:
    if not isinstance(target, str | Target) and not callable(target):
        raise UsageError(f"target must be a function, a Target or a string; got {type(target).__name__}")
    return target if isinstance(target, str) else getattr(target, "__name__", "target")

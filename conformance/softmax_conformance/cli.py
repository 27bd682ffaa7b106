"""The `softmax-conformance` command. Exit status: 0 conforms, 1 does not, 2 could not run."""

import argparse
import io
import sys
import tempfile
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import fields
from importlib.util import find_spec

from hypothesis.configuration import set_hypothesis_home_dir
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ._api import replay
from ._arguments import parse
from ._describe import printable
from ._errors import UsageError, one_line
from ._reports import FILE_FORMATS, terminal
from ._run.known_failures import read_known_failures
from ._run.options import Options
from ._run.results import Report, Status
from ._run.suite import Step, Suite
from ._targets.arrays import install_hint
from ._targets.loading import TARGET_FORMS
from ._targets.spec import CALLING_OPTIONS, Spec

CONFORMS, DOES_NOT_CONFORM, COULD_NOT_RUN, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A target's name may not fit the stream's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, highlight=False, emoji=False)
    try:
        arguments = parse(list(sys.argv[1:] if argv is None else argv))
        action = {"compare": _compare_libraries, "check": _check, "replay": _replay}[arguments.action]
        return action(arguments, console)
    except UsageError as error:
        print(f"softmax-conformance: {printable(str(error))}", file=sys.stderr)
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:  # Python's own status, 1, would read as a verdict on the target
        traceback.print_exc()
        return COULD_NOT_RUN


def _compare_libraries(arguments: argparse.Namespace, console: Console) -> int:
    if arguments.targets or arguments.command is not None:
        raise UsageError("put `check` before a target, or `replay` before a failure file")
    arguments.targets, arguments.op = ["jaxsoftmax", "python", "numpy"], arguments.op or "softmax"
    if find_spec("tensorflow"):
        arguments.targets.append("tensorflow")
    else:
        console.print(install_hint("tensorflow"))
    return _check(arguments, console)


def _check(arguments: argparse.Namespace, console: Console) -> int:
    known = arguments.known_failures
    arguments.known_failures = read_known_failures(known) if known else {}
    options = Options(**{field.name: getattr(arguments, field.name) for field in fields(Options)})
    outputs = {path: render for name, render in FILE_FORMATS.items() if (path := getattr(arguments, name))}
    for path in outputs:
        if path.is_dir() or not path.parent.is_dir():
            problem = "it is a folder" if path.is_dir() else "no such folder"
            raise UsageError(f"cannot write {path}: {problem}")

    with ExitStack() as resources:
        # Hypothesis would otherwise leave a cache in the user's folder.
        set_hypothesis_home_dir(resources.enter_context(tempfile.TemporaryDirectory()))
        resources.callback(set_hypothesis_home_dir, None)
        suites = []
        for spec in _specs(arguments):
            suites.append(Suite(spec.text, spec, options))
            resources.enter_context(closing(suites[-1].caller))
            # The other libraries lack some of jaxsoftmax's ops and dtypes, and are then left out.
            if arguments.action == "check" or len(suites) == 1:
                suites[-1].require_steps()
        reports = _run([suite for suite in suites if suite.steps], console)

    try:  # files first, since a closed pipe ends the program
        for path, render in outputs.items():
            path.write_text(render(reports), "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {one_line(error)}") from None
    finally:
        terminal.show(reports, console)
    for report in reports:
        if not report.ran:
            raise UsageError(f"no check could run on {report.target}: {report.results[0].note}")
    return CONFORMS if all(reports) else DOES_NOT_CONFORM


def _specs(arguments: argparse.Namespace) -> list[Spec]:
    named = [(text, False) for text in dict.fromkeys(arguments.targets)]
    named += [] if arguments.command is None else [(arguments.command, True)]
    if not named:
        raise UsageError(f"name a target or a --command; a target is {TARGET_FORMS}")
    calling = {name: getattr(arguments, name) for name in ("op", "dtype", *CALLING_OPTIONS)}
    return [Spec(text, command, **calling) for text, command in named]


def _run(suites: list[Suite], console: Console) -> list[Report]:
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=sum(len(suite.steps) for suite in suites))

        def announce(name: str, step: Step) -> None:
            progress.update(task, advance=1, description=printable(f"{name}  {step.id}"))

        return [suite.run(announce) for suite in suites]


def _replay(arguments: argparse.Namespace, console: Console) -> int:
    if arguments.target is not None and arguments.command is not None:
        raise UsageError("replay takes a target or a --command, not both")
    calling = {name: value for name in CALLING_OPTIONS if (value := getattr(arguments, name))}
    command = arguments.command is not None
    target = arguments.command if command else arguments.target
    result = replay(arguments.file, target, command=command, timeout=arguments.timeout, **calling)
    terminal.show_result(result, console)
    return DOES_NOT_CONFORM if result.status == Status.FAILED else CONFORMS

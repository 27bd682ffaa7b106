"""Calls a target in a worker process, so that a crash or a hang costs one check and not the run."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from .._case import Case
from .._errors import Crash, Hang, TargetFault, UsageError
from .local import Reply
from .process_output import describe_exit, drain
from .spec import Spec
from .target import Profile

DEFAULT_TIMEOUT = 20.0
LOAD_TIMEOUT = 120.0  # importing a framework takes longer than any one call
POLL_SECONDS = 0.1

BOOTSTRAP = (
    "import sys; sys.path.append(sys.argv[1]);"
    "from softmax_conformance._targets.worker import serve; serve(int(sys.argv[2]))"
)
# -u makes C's printf unbuffered too; -P keeps the user's files from shadowing our imports.
WORKER_COMMAND = (sys.executable, "-uP", "-c", BOOTSTRAP, str(Path(__file__).parents[2]))


class IsolatedCaller:
    def __init__(self, spec: Spec, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.spec, self.timeout = spec, timeout
        self.has_hung, self.slowest = False, 0.0
        self.worker: Worker | None = None
        try:
            self.profile = self._start()
        except TargetFault as fault:
            raise UsageError(f"cannot load {spec.text}: it {fault}") from None

    def call(self, case: Case) -> Reply:
        if self.worker is None:
            try:
                self._start()
            except UsageError as error:  # it loaded before, so this is the target's own doing
                raise TargetFault(str(error)) from None
        started = time.monotonic()
        reply = self._exchange(case, self._patience(case))
        self.slowest = max(self.slowest, time.monotonic() - started)
        assert self.worker is not None
        printed = drain(self.worker.stdout)
        if isinstance(reply, TargetFault):
            raise reply
        return replace(reply, printed=reply.printed + printed)

    def close(self) -> None:
        if self.worker is not None:
            self.worker.stop()
            self.worker = None

    def _patience(self, case: Case) -> float:
        """Once it has hung the verdict is settled, so later checks wait only as long as seems needed."""
        plenty = 0.5 + 5 * self.slowest + 5e-6 * case.x.size
        return min(self.timeout, plenty) if self.has_hung else self.timeout

    def _start(self) -> Profile:
        self.worker = worker = Worker()
        profile = self._exchange(self.spec, max(self.timeout, LOAD_TIMEOUT))
        if isinstance(profile, UsageError):
            self.close()
            raise profile
        drain(worker.stdout)  # what an import prints is no fault of any call
        return profile

    def _exchange(self, request: Case | Spec, timeout: float) -> Any:
        assert self.worker is not None
        try:
            return self.worker.exchange(request, timeout)
        except BaseException as error:
            self.has_hung |= isinstance(error, Hang)
            self.close()
            raise


class Worker:
    def __init__(self) -> None:
        with ExitStack() as resources:
            self.stdout = resources.enter_context(tempfile.TemporaryFile("a+b"))
            self.stderr = resources.enter_context(tempfile.TemporaryFile("a+b"))
            self.connection, theirs = Pipe()
            resources.enter_context(self.connection)
            with theirs:
                self.process = subprocess.Popen(
                    [*WORKER_COMMAND, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self.stdout,
                    stderr=self.stderr,
                    start_new_session=True,
                )
            resources.callback(_kill_group, self.process)
            self.stop = weakref.finalize(self, resources.pop_all().close)

    def exchange(self, request: Case | Spec, timeout: float) -> Any:
        drain(self.stderr)
        with suppress(EOFError, ConnectionError):
            self.connection.send(request)
            # Counting polls, not reading a clock, keeps a suspended laptop from looking like a hang.
            for _ in range(max(1, round(timeout / POLL_SECONDS))):
                if self.connection.poll(POLL_SECONDS):
                    return self.connection.recv()
            raise Hang("gave no answer in time")
        raise Crash(describe_exit(self.process.wait(), self.stderr))


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # it is gone already
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()

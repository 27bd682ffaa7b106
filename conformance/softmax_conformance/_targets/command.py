"""A program in any language that answers one JSON line with one JSON line."""

import json
import shlex
import subprocess
import tempfile
from contextlib import suppress

import numpy as np

from .._case import ROW_OPS, Case
from .._errors import TargetFault, UsageError, clipped, one_line, require_choice
from .._json_codec import decode_floats, encode_case
from .process_output import describe_exit, drain
from .spec import Spec
from .target import Target

STARTUP_SECONDS = 3


def load(spec: Spec) -> Target:
    spec.refuse_calling_options(because="a command takes rows as JSON")
    op = spec.op or "softmax"
    require_choice("the op of a command", op, ROW_OPS)
    program = Program(shlex.split(spec.text))
    program.require_runnable()

    def call(x: np.ndarray, extra: np.ndarray | None = None) -> np.ndarray:
        case = Case(op, x, mask=extra) if op == "masked_softmax" else Case(op, x, labels=extra)
        line = program.ask(case)
        try:
            y = decode_floats(json.loads(line)["y"], x.dtype)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            program.stop()  # its real answer may still follow, and would be taken for the next one
            shown = clipped(line.strip(), 80)
            raise TargetFault(f'printed {shown!r}, not {{"y": [...]}} ({one_line(error)})') from None
        return y.reshape(case.answer_shape) if y.size == np.prod(case.answer_shape) else y

    return spec.function_target(call, unbreakable=["dtype", "input-unchanged", "output-written"])


class Program:
    """Runs without a shell, and is started again whenever it has stopped."""

    def __init__(self, arguments: list[str]) -> None:
        if not arguments:
            raise UsageError("the command is empty")
        self.arguments = arguments
        self.stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - lives as long as the worker
        self.process: subprocess.Popen[str] | None = None

    def require_runnable(self) -> None:
        """A program that fails both with no request and with an easy one cannot start at all."""
        with suppress(subprocess.TimeoutExpired):
            idle = subprocess.run(self.arguments, input=b"", capture_output=True, timeout=STARTUP_SECONDS)
            if idle.returncode:
                self.ask(Case("softmax", np.zeros((1, 2), np.float32)))
                self.stop()

    def ask(self, case: Case) -> str:
        has_answered = self.process is not None
        if self.process is None:
            self.process = subprocess.Popen(
                self.arguments,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.stderr,
                encoding="utf-8",
                errors="replace",
            )
        assert self.process.stdin is not None and self.process.stdout is not None
        drain(self.stderr)
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(encode_case(case)) + "\n")
            self.process.stdin.flush()
        if line := self.process.stdout.readline():
            return line
        status = self.process.wait()
        self.stop()
        if has_answered and status == 0:  # a program may serve one request and leave
            return self.ask(case)
        raise TargetFault(describe_exit(status, self.stderr))

    def stop(self) -> None:
        if self.process is not None:
            with suppress(BrokenPipeError), self.process:
                self.process.kill()
            self.process = None

"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_python(*code, path=ROOT, **environment):
    return _run(["-c", "\n".join(map(textwrap.dedent, code))], path, environment)


def run_pytest(*arguments, **environment):
    """Runs the tests that `arguments` select, of both tiers. None of them may be skipped."""
    report = _run(["-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", *arguments], ROOT, environment)
    assert "skipped" not in report.splitlines()[-1], report


def _run(arguments, path, environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (path, ROOT))), **environment}
    result = subprocess.run(
        [sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result.stdout

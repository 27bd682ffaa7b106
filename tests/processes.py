"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_python(*code, path=ROOT, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (path, ROOT))), **environment}
    command = [sys.executable, "-P", "-c", "\n".join(map(textwrap.dedent, code))]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stderr}"
    return result.stdout

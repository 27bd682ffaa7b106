"""Runs `interpreted.py` in a process of its own."""

from pathlib import Path

import pytest

from tests.gpu import checks
from tests.operations import needs_cpu
from tests.processes import run_pytest


@pytest.mark.slow
@pytest.mark.timeout(900)
@checks.needs_mosaic
@needs_cpu
def test_the_kernel_in_the_interpreter():
    """Each of its 8 threads may wait at a barrier on a thread of XLA's pool. A smaller pool can deadlock."""
    run_pytest(Path(__file__).with_name("interpreted.py"), PJRT_NPROC="12")

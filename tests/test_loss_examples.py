import runpy
from pathlib import Path

import jax
import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "output"), [("policy_gradient", "expected reward"), ("hmm", "log-likelihood")]
)
def test_example_learns_without_nan(name, output, capsys):
    """Each example asserts its own result."""
    with jax.debug_nans(True):
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), run_name="__main__")
    assert output in capsys.readouterr().out

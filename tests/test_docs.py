"""The examples in the README, the manual and the docstrings run as written."""

import contextlib
import doctest
import io
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsoftmax
from tests.operations import needs_cpu

pytestmark = needs_cpu
ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if "```python" in page.read_text()
]


@pytest.fixture(autouse=True)
def _as_a_reader_runs_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), np.printoptions():
        yield


@pytest.mark.quick(1)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page):
    """A block that prints is followed by its output, in a `text` block, if that is to be checked."""
    namespace = {"__name__": "__main__"}
    for code, expected in re.findall(
        r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", page.read_text(), re.S | re.M
    ):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(code, f"<{page.name}>", "exec"), namespace)
        if expected:
            assert output.getvalue().split() == expected.split()


@pytest.mark.quick(100)
@pytest.mark.parametrize("name", jaxsoftmax.__all__)
def test_docstring(name):
    namespace = {"jax": jax, "jnp": jax.numpy, **vars(jaxsoftmax)}
    tests = doctest.DocTestFinder().find(getattr(jaxsoftmax, name), globs=namespace)
    results = [doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test) for test in tests]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)

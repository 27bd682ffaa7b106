"""The built-in targets: jaxsoftmax is strict, and the others have exactly the faults that are listed."""

from importlib.util import find_spec

import jax
import pytest
from softmax_conformance import Status, check
from softmax_conformance._case import ROW_OPS
from softmax_conformance._formats import DTYPES
from softmax_conformance._run.known_failures import matches
from softmax_conformance._targets import builtin

pytestmark = pytest.mark.slow
PATIENT = 300  # seconds for one call, compilation on a busy machine included


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """The listed faults are those of CPU builds. jaxsoftmax runs on the default device."""
    if "jaxsoftmax" not in request.node.originalname:
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("implementation", ["xla", "kernel"])
def test_jaxsoftmax_is_strict(implementation, dtype):
    report = check(f"jaxsoftmax-{implementation}", dtype=dtype, level="strict", examples=30, timeout=PATIENT)
    assert report
    if jax.default_backend() == "cpu":  # where the kernels must take every case
        assert not [result.id for result in report.results if result.note.startswith("declined")]
    assert {result.op for result in report.results} == set(ROW_OPS)


@pytest.mark.parametrize(("op", "examples"), [("online", 30), ("sample", 100)])
def test_jaxsoftmax_is_strict_where_it_chooses_the_back_end(op, examples):
    assert check("jaxsoftmax", op=op, level="strict", examples=examples, timeout=PATIENT)


@pytest.mark.parametrize(
    ("library", "dtype"),
    [
        ("python", "float64"),
        ("numpy", "float16"),
        ("scipy", "float16"),
        pytest.param("jax", "float16", marks=pytest.mark.oldest),
        pytest.param("tensorflow", "float16", marks=pytest.mark.oldest),
        ("keras", "bfloat16"),
        pytest.param("torch", "float16", marks=pytest.mark.oldest),
    ],
)
def test_a_library_conforms_apart_from_its_listed_faults(library, dtype):
    """Each in the dtype where it is weakest. `conformance.library_table` runs the rest."""
    if library != "python" and find_spec(library) is None:
        pytest.skip(f"needs {library}")
    report = check(library, dtype=dtype, examples=10, timeout=PATIENT)
    assert report
    excuses = {result.note for result in report.results if result.status == Status.KNOWN}
    assert bool(excuses) == (library != "python")
    for pattern, reason in builtin.known_faults(library).items():
        covered = [result for result in report.results if matches(pattern, result.id)]
        assert not covered or reason in excuses, f"{pattern} no longer fails"


def test_listed_faults_are_not_excused_at_the_strict_level():
    assert not check("numpy", op="softmax", dtype="float16", level="strict", only=["long-rows"])

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.operations import needs_cpu

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@needs_cpu
def test_the_wheel_is_complete_and_runs_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {
        "jaxsoftmax",
        "softmax_conformance",
    }
    assert {"jaxsoftmax/py.typed", "softmax_conformance/py.typed"} <= set(names)

    code = (
        "import jax, jaxsoftmax as js, softmax_conformance as suite;"
        "print(js.__file__, suite.__file__, jax.jit(lambda x: js.softmax(x, implementation='kernel'))"
        "(jax.numpy.zeros((4, 1024)))[0, 0])"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    *paths, value = output.split()
    assert all(Path(path).is_relative_to(tmp_path) for path in paths)
    assert float(value) == 1 / 1024

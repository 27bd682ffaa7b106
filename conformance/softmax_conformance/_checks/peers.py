"""Direct comparisons with other libraries, each in a worker that all targets share."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

from .._case import Case
from .._compare import Finding
from .._describe import describe_input
from .._errors import TargetFault, UsageError, one_line
from .._targets.arrays import install_hint
from .._targets.isolated import IsolatedCaller
from .._targets.spec import Spec
from .accuracy import against_oracle
from .probe import Probe
from .properties import alike

NAMES = ("python", "numpy", "tensorflow")


@cache
def start(name: str) -> Future[IsolatedCaller]:
    """Loads a library in the background, since importing TensorFlow takes as long as all the checks."""
    return ThreadPoolExecutor(1).submit(IsolatedCaller, Spec(name))


def require(name: str, op: str, dtype: str) -> None:
    if name == "tensorflow" and find_spec(name) is None:
        raise UsageError(install_hint(name))
    profile = start(name).result().profile
    if op not in profile.ops or dtype not in profile.dtypes:
        raise UsageError(f"{name} has no {op} in {dtype}")


def agrees_with(name: str, probe: Probe, case: Case) -> Finding:
    ours = probe.rows(case)
    try:
        theirs = Probe(start(name).result(), "standard").rows(case)
    except TargetFault as fault:
        return Finding(note=f"{name} {one_line(fault)}")
    difference = alike(case, theirs, ours, f"beside {name}")
    if not difference.failed:
        return difference
    own_error = against_oracle(ours, case, "standard")
    if not own_error.failed:
        return Finding(note=f"differs on {describe_input(case)}; the oracle supports the target")
    supported = "neither" if against_oracle(theirs, case, "standard").failed else name
    message = f"{own_error.message}; {name} differs, and the oracle supports {supported}"
    return replace(own_error, message=message)

"""Every operation in every mode. Strict dtype and rank promotion are on throughout."""

import inspect

import pytest

import jaxsoftmax as js
from tests.modes import operations
from tests.modes.modes import MODES
from tests.modes.operations import OPERATIONS

pytestmark = pytest.mark.usefixtures("exact_products")


@pytest.mark.structural
@pytest.mark.quick(len(MODES))  # Each mode once, and each operation at least once.
@pytest.mark.parametrize(
    ("operation", "mode"),
    [
        pytest.param(operation, check, id=f"{name}-{mode}", marks=marks)
        for name, operation in OPERATIONS.items()
        for mode, check, marks, without in MODES
        if name not in without
    ],
)
def test_operation_in_mode(operation, mode):
    mode(operation)


def test_the_table_has_every_public_function():
    source = inspect.getsource(operations)
    assert [name for name in js.__all__ if f"js.{name}" not in source] == ["KernelUnavailableError"]

"""Splits the tests into a quick tier and the rest, which have the marker `slow`."""

import collections

import pytest

QUICK_CASES = 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leaves a few of each test's cases in the quick tier. `@pytest.mark.quick(n)` says how many."""
    products = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            products[item.parent, item.originalname].append(item)
    for cases in products.values():
        marker = cases[0].get_closest_marker("quick")
        for item in _most_varied_first(cases)[marker.args[0] if marker else QUICK_CASES :]:
            item.add_marker("slow")


def _most_varied_first(cases):
    """Each next case has the most values of parameters that no earlier one had."""
    left = {item: {(name, id(value)) for name, value in item.callspec.params.items()} for item in cases}
    ordered, used = [], set()
    while left:
        ordered.append(max(left, key=lambda item: len(left[item] - used)))
        used |= left.pop(ordered[-1])
    return ordered

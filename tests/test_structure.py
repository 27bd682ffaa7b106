"""The rules of docs/architecture.md that a change could break unnoticed."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import jaxsoftmax

PACKAGE = Path(jaxsoftmax.__file__).parent
SOURCES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): file.read_text()
    for file in PACKAGE.rglob("*.py")
}


def imports(module):
    """Those inside functions count too."""
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom) and node.module in SOURCES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
def test_no_import_cycle(depth):
    graph = graphlib.TopologicalSorter()
    for module in SOURCES:
        own, *others = (".".join(name.split(".")[:depth]) for name in (module, *imports(module)))
        graph.add(own, *(other for other in others if other != own))
    assert list(graph.static_order())


@pytest.mark.quick(5)
@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"ffi_call\(", "_cpu.launch"),
        (r"custom_partitioning\(", "_core.compile_time_split"),
        (r"jax\.shard_map\(", "_core.partitioning"),
        (r"\.primitive_batchers", "_core.primitive"),
        (r"jax\._src", "_core.jax_internals"),
    ],
)
def test_plumbing_has_one_home(pattern, home):
    assert [module for module, source in SOURCES.items() if re.search(pattern, source)] == [
        f"jaxsoftmax.{home}"
    ]

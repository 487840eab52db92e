"""The rules of the import graph that import-linter's layers do not cover."""

import ast
import graphlib
from pathlib import Path

import pytest

import eventbus.adapters
import eventbus.integrations
from eventbus.integrations._registry import _BUNDLED

grimp = pytest.importorskip("grimp")


@pytest.fixture(scope="module")
def imports():
    """Each module's imports, lazy ones and those for type checkers included, less the package's re-exports."""
    graph = grimp.build_graph("eventbus", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"eventbus"}}


def test_there_is_no_circle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(imports) > 100


def test_no_package_reaches_into_the_private_modules_of_a_public_one(imports):
    """The commands and playback are the two exceptions: they read recordings line by line."""

    def package(module):
        return [*module.split("."), ""][1]

    reaching = [
        (module, target)
        for module, targets in imports.items()
        for target in targets
        if "._" in target and not package(target).startswith("_") and package(target) != package(module)
    ]
    assert {(package(module), package(target)) for module, target in reaching} <= {
        ("cli", "recording"),
        ("testing", "recording"),
    }


def test_library_adapters_reach_the_bus_only_through_public_names(imports):
    """Beside those, they share only code for formats and the wire, and helpers that know nothing of events."""
    shared = ("eventbus._formats", "eventbus._wire", "eventbus._support.", "eventbus._records.masking.exceptions")
    adapters = {library.replace("-", "_") for library in _BUNDLED if library != "threads"}
    adapters |= {"sdk", "frameworks"}
    modules = [
        module
        for module in imports
        if module.startswith("eventbus.integrations.") and module.split(".")[2].lstrip("_") in adapters
    ]
    reaching = [
        (module, target)
        for module in modules
        for target in imports[module]
        if target.startswith("eventbus._") and not target.startswith(shared)
    ]
    assert len(modules) > len(adapters)
    assert reaching == []


def test_integrations_import_what_adapters_exports_from_there():
    private = [
        (path.name, name.name)
        for path in Path(eventbus.integrations.__file__).parent.rglob("*.py")
        if path.name != "threads.py"  # it observes no library, and is part of the core in all but name
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("eventbus._")
        for name in node.names
        if name.name in vars(eventbus.adapters)
    ]
    assert private == []

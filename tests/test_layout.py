"""The rules of the import graph that import-linter's layers do not cover."""

import graphlib

import pytest

grimp = pytest.importorskip("grimp")


@pytest.fixture(scope="module")
def imports():
    """Each module's imports, lazy ones and those for type checkers included, less the package's re-exports."""
    graph = grimp.build_graph("eventbus", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"eventbus"}}


def test_there_is_no_circle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(imports) > 100


def test_no_package_reaches_into_the_private_modules_of_a_public_one(imports):
    def package(module):
        return [*module.split("."), ""][1]

    reaching = [
        (module, target)
        for module, targets in imports.items()
        for target in targets
        if "._" in target and not package(target).startswith("_") and package(target) != package(module)
    ]
    assert reaching == []

"""A pytest plugin for the examples in dsink's docstrings. It is no conftest.py, since that would have to ship."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def pytest_ignore_collect(collection_path):
    """Keep --doctest-modules from importing the tests' helpers and the benchmarks, which need more packages."""
    is_module_here = collection_path.suffix == ".py" and collection_path.is_relative_to(TESTS)
    if is_module_here and not collection_path.name.startswith("test_"):
        return True
    return None


@pytest.fixture(autouse=True)
def examples_run_in_an_empty_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))

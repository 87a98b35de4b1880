"""A pytest plugin that skips the tests which need a package that is not installed.

Only `run.py` loads it. Everywhere else, a missing package is a failure.
"""

import builtins
import os
import re
import sys
from collections.abc import Generator
from importlib.util import find_spec
from typing import Any
from unittest import mock

import pytest

_IMPORT = builtins.__import__


class Missing:
    """What a test file gets for such a package, so that its other tests still run."""

    def __init__(self, name: str):
        self._name = name

    def __getattr__(self, attribute: str) -> "Missing":
        if attribute.startswith("_"):  # pytest asks these of every name in a file
            raise AttributeError(attribute)
        return self

    def __call__(self, *_: Any, **__: Any) -> "Missing":
        """Skips a test that is running. Before that, as in a decorator, it gives itself."""
        if "PYTEST_CURRENT_TEST" in os.environ:
            pytest.skip(f"needs {self._name}")
        return self

    __add__ = __radd__ = __mul__ = __rmul__ = __call__

    def __mro_entries__(self, _: tuple) -> tuple[type]:
        return (type("NotCollected", (), {"__test__": False}),)


def _missing(error: BaseException | None) -> str | None:
    """The package whose absence led to an error. A wrong name inside a package does not count."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        return None if find_spec(package) else package
    return error and _missing(error.__context__)


def _import(name: str, scope: dict | None = None, *arguments: Any, **keywords: Any) -> Any:
    try:
        return _IMPORT(name, scope, *arguments, **keywords)
    except ImportError as error:
        in_a_test_file = (scope or {}).get("__name__", "").rpartition(".")[2].startswith("test_")
        if not in_a_test_file or not (package := _missing(error)):
            raise
        if name.startswith("icljax"):  # the whole file is about a part that needs the package
            pytest.skip(f"needs {package}", allow_module_level=True)
        return Missing(package)


def pytest_sessionstart() -> None:
    """Where scikit-learn is absent, Python would take the folder tests/sklearn for it."""
    if (spec := find_spec("sklearn")) and spec.origin is None:
        sys.modules["sklearn"] = None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator:
    with mock.patch("builtins.__import__", _import):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo) -> Generator:
    """Skips a test that failed on such an import, in its own code or in the `icljax` command."""
    report = yield
    if report.failed and call.excinfo:
        printed = re.search(r"icljax: .*No module named '(\w+)", report.capstderr)
        error = ModuleNotFoundError(name=printed[1]) if printed else call.excinfo.value
        if package := _missing(error):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"needs {package}")
    return report

"""What we tell users to install. Nothing may send an installer to an index for the name icljax."""

import importlib
import re
import sys
import tomllib
from pathlib import Path

import pytest

import icljax

ROOT, PACKAGE = Path(__file__).parents[1], Path(icljax.__file__).parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
BY_NAME = re.compile(r"icljax\[[\w,]+\](?! @ git)|install +(-\S+ +)*['\"]?icljax(?![\w\[/-]| @)")


def test_no_hint_installs_by_name():
    files = [
        *PACKAGE.rglob("*.py"),
        *(ROOT / n for n in ("README.md", "CHANGELOG.md", "Makefile", "pyproject.toml")),
        *(p for n in ("docs/**/*.md", "notebooks/*.ipynb", "examples/*.*") for p in ROOT.glob(n)),
    ]
    assert not [path.name for path in files if BY_NAME.search(path.read_text(encoding="utf-8"))]


def test_the_test_extra_holds_the_others_as_they_stand():
    extras = PROJECT["optional-dependencies"]
    others = {
        need
        for name in extras.keys() - {"benchmark", "buckets", "docs", "torch"}
        for need in extras[name]
    }
    assert others == set(extras["test"])


@pytest.mark.parametrize("missing", ["sklearn", "pandas"])
def test_the_estimators_name_the_extra_that_they_need(missing, monkeypatch):
    monkeypatch.delitem(sys.modules, "icljax.sklearn", raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ModuleNotFoundError, match=rf"{missing}.*pip install '\.\[sklearn\]'"):
        importlib.import_module("icljax.sklearn")

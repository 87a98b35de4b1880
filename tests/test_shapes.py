"""The shapes and types in the annotations are those that the code really passes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import icljax

pytestmark = pytest.mark.slow

PACKAGE = Path(icljax.__file__).parent


def tour(package):
    command = [sys.executable, "-B", Path(__file__).with_name("shapes.py")]
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_annotations_hold():
    result = tour(PACKAGE)
    assert result.returncode == 0, result.stderr


def test_a_wrong_shape_is_caught(tmp_path):
    copy = shutil.copytree(
        PACKAGE, tmp_path / "icljax", ignore=shutil.ignore_patterns("weights", "__pycache__")
    )
    source = copy / "attention.py"
    text = source.read_text(encoding="utf-8")
    source.write_text(text.replace('"m w"', '"n w"'), encoding="utf-8")
    assert "checking the return value of icljax.attention.normalized" in tour(copy).stderr

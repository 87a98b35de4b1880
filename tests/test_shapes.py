"""The shapes and types in the annotations are those that the code really passes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import icljax


@pytest.mark.slow
def test_the_annotations_hold():
    command = [sys.executable, "-B", Path(__file__).with_name("shapes.py")]
    environment = os.environ | {"PYTHONPATH": str(Path(icljax.__file__).parents[1])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

"""Checks of the tables that the experiments report."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

RESULTS = Path(__file__).parents[1] / "benchmarks/results"


def recorded(name):
    return json.loads((RESULTS / name / "result.json").read_text())["tables"]


def agrees(cell, values, rel=1e-3):
    """Whether a table's cell summarises these scores, of which each task has a row."""
    values = np.asarray(values).reshape(len(values), -1).mean(axis=1, dtype=float)
    mean, stderr = pytest.approx(values.mean(), rel), pytest.approx(stats.sem(values), 0.02)
    return cell == {"mean": mean, "stderr": stderr}


def ratio(above, below):
    """Of two means over the same tasks, with its standard error."""
    above, below = (np.asarray(a, float).mean(axis=1) for a in (above, below))
    value = above.mean() / below.mean()
    return value, stats.sem(above - value * below) / below.mean()


def check_near_the_oracle(rows):
    assert rows
    for row in rows:
        excess, ratio = row["excess"], row["risk"]["mean"] / row["oracle_risk"]["mean"]
        assert abs(excess["mean"]) + 3 * excess["stderr"] < 1e-3
        assert ratio == pytest.approx(1 + excess["mean"], abs=2e-5)
        assert row["ok"]["mean"] == 1

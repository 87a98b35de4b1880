"""The constructed model in the adaptivity experiments: the recorded results, and their code."""

import dataclasses
from pathlib import Path

import jax
import pytest
from reports import check_near_the_oracle, recorded

import icljax as icl
from icljax.experiments._adapt import _shared, _smoothness
from icljax.experiments._report import Report, where

pytestmark = pytest.mark.slow

NAMES = ("adapt-smoothness", "adapt-dimension", "adapt-shift")
KEY = jax.random.key(3)
BRIEF = dataclasses.replace(_shared.TINY, steps=2)


def case(row):
    return {name: row[name] for name in ("smoothness", "r", "n", "kappa") if name in row}


def run(experiment, **changes):
    config, report = dataclasses.replace(experiment.PRESETS["smoke"], **changes), Report(Path())
    experiment.run(KEY, config, report)
    return report.tables


@pytest.mark.parametrize("name", NAMES)
def test_the_recorded_risk_is_the_oracles_at_every_level_up_to_512(name):
    rows = recorded(name)["constructed"]
    check_near_the_oracle(rows)
    assert len(where(rows, n=512)) == 4


@pytest.mark.parametrize("name", NAMES)
def test_the_recorded_slopes_are_the_oracles(name):
    rows = recorded(name)["constructed_slope"]
    ours, oracles = (
        [row["slope"]["mean"] for row in where(rows, method=method)]
        for method in ("constructed", "mixture oracle")
    )
    assert len(ours) == 4
    assert ours == pytest.approx(oracles, abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_the_recorded_tasks_are_the_trained_models(name):
    tables = recorded(name)
    if name == "adapt-shift":
        theirs = [(row, row["posterior_risk"]) for row in tables["risk"]]
    else:
        theirs = [
            (row, where(tables["risk"], **case(row), method="mixture oracle")[0]["risk"])
            for row in where(tables["risk"], method="transformer")
        ]
    assert len(theirs) >= 12
    for row, risk in theirs:
        (ours,) = where(tables["constructed"], **case(row))
        assert ours["oracle_risk"]["mean"] == pytest.approx(risk["mean"], rel=1e-4)


def test_smoothness_scores_the_model_and_not_the_oracle():
    """With a tolerance so loose that the two differ."""
    tables, prior = run(_smoothness, training=BRIEF, tolerance=5.0), _shared.besov_mixture(2)
    model, part = icl.construct.from_prior(prior, 8, tolerance=5.0), prior.priors[2]

    def risks(key):
        prompt = part.sample(key, 8, 16).prompt
        known, fits = part.posterior(prompt), (icl.predict(model, prompt), prior.posterior(prompt))
        return [known.variance - 1 + (fit.mean - known.mean) ** 2 for fit in fits]

    keys = jax.random.split(jax.random.fold_in(jax.random.split(KEY)[1], 2), 64)
    ours, least = (float(risk.mean()) for risk in jax.lax.map(risks, keys))
    (row,) = where(tables["constructed"], smoothness=2)
    assert abs(ours / least - 1) > 1e-3
    assert row["risk"]["mean"] == pytest.approx(ours, rel=1e-4)
    assert row["excess"]["mean"] == pytest.approx(ours / least - 1, abs=1e-5)
    (size,) = where(tables["size"], method="constructed")
    assert (size["depth"], size["width"]) == (model.depth, model.registers.width)

import json
from pathlib import Path

import jax
import pytest

import icljax as icl
from icljax import cli
from icljax.experiments import _adapt, _run
from icljax.experiments._rows import where


def smoke(name):
    assert cli.main(["reproduce", name, "--preset", "smoke", "--out", "out", "--cores", "4"]) == 0
    assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads(Path("out/result.json").read_text())
    assert [result[k] for k in ("format", "version", "name", "preset")] == [
        "icljax-result",
        1,
        name,
        "smoke",
    ]
    assert {"config", "seed", "versions", "hardware", "seconds"} <= result.keys()
    return result["tables"]


def test_the_list(capsys):
    assert cli.main(["reproduce", "--list", "--cores", "4"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(_run.NAMES)
    assert all(tuple(_run.module(name).PRESETS) == _run.PRESETS for name in _run.NAMES)


@pytest.mark.slow
def test_depth():
    tables = smoke("ppd-depth")
    (cell,), (terms,) = tables["depth"], tables["width"]
    assert 0 < cell["bin_tv"]["mean"] < cell["tv"]["mean"] < 1
    assert terms["total"]["mean"] == pytest.approx(cell["tv"]["mean"], abs=0.05)


def test_spectrum():
    tables = smoke("ppd-spectrum")
    tops = [row["top"]["mean"] for row in tables["spectrum"] if row["attention"] == "normalised"]
    assert tops == pytest.approx([1, 1])
    assert len(tables["exponent"]) == 6


@pytest.mark.slow
def test_context():
    assert smoke("ppd-context")["d16"][0]["bin_tv"]["mean"] < 0.1


@pytest.mark.slow
def test_mixture():
    distances = {row["method"]: row["kl"]["mean"] for row in smoke("ppd-mixture")["distance"]}
    assert abs(distances["exact"]) < 1e-5 < distances["most probable GP"] < distances["pretrained"]


def test_sacramento():
    tables = smoke("ppd-sacramento")
    assert tables["data"] == [{"sales": 552, "log_evidence": pytest.approx(-737.49, abs=0.02)}]
    assert tables["largest_error"][0]["mean"] < 0.01


def test_local_construction():
    tables = smoke("locpol-construction")
    assert tables["variants"][0]["worst"] < 1e-6
    assert tables["sizes"][0]["worst"] < 1 / 64


def test_local_rate():
    (constructed,) = [row for row in smoke("locpol-rate")["risk"] if row["method"] == "transformer"]
    assert constructed["distance"]["mean"] < 1e-4 < constructed["variance"]["mean"]


@pytest.mark.slow
def test_local_pretraining():
    risks = {(r["method"], r["n"]): r["risk"]["mean"] for r in smoke("locpol-pretrain")["risk"]}
    assert max(risks["best linear", 35], risks["local cubic", 35]) < 6 < risks["transformer", 35]


def test_the_shipped_fourier_model_beats_the_published_one():
    risk = icl.evaluate(
        jax.random.key(7), icl.pretrained("fourier-d3"), icl.priors.Fourier(), 2048, 15
    )["risk"]
    assert risk.mean + 2 * risk.stderr < 2.985e-5


def test_the_shipped_model_is_calibrated_at_four_times_its_training_length():
    prior, model = icl.priors.GP(icl.kernels.RBF(0.8), 0.2, 16), icl.pretrained("gp-d16")

    def covered(model, task):
        return icl.analysis.coverage(icl.predict(model, task.prompt), task.target)

    found = icl.evaluate(jax.random.key(7), model, prior, 16, 1024, 64, metrics={"": covered})[""]
    assert found.mean == pytest.approx(0.9, abs=0.04)  # four standard errors
    with pytest.raises(ValueError, match="gp-d16"):
        icl.pretrained("gp")


def test_the_shipped_wavelet_model_is_near_the_oracle():
    prior, model = _adapt.besov_mixture(levels=5), icl.pretrained("besov-d1")
    found = icl.analysis.risk_decomposition(
        jax.random.key(7), model, train=prior, test=prior, tasks=128, context=32
    )
    assert (found.risk / found.bayes_risk).mean < 1.1


@pytest.mark.slow
def test_adaptivity_to_smoothness():
    risks = {(r["smoothness"], r["method"]): r for r in smoke("adapt-smoothness")["risk"]}
    assert risks[3, "mixture oracle"]["ratio"] == {"mean": 1, "stderr": 0}
    for other in ("assumes 0.5", "mixture oracle", "transformer", "local polynomial"):
        assert risks[3, "known level"]["risk"]["mean"] < risks[3, other]["risk"]["mean"]


@pytest.mark.slow
def test_adaptivity_to_dimension():
    rows = where(smoke("adapt-dimension")["risk"], smoothness=1, r=2)
    assert min(rows, key=lambda row: row["risk"]["mean"])["method"] == "known level and frame"


def test_shift():
    still, moved = smoke("adapt-shift")["risk"]
    # With so few wavelets, a rougher level is nearer than the shifted one's own, at 4κ + 3.
    assert still["chi_square_from_mixture"] == 3 < moved["chi_square_from_mixture"] <= 43
    assert moved["bayes_risk"]["mean"] < moved["risk"]["mean"] < moved["risk_bound"]["mean"]


@pytest.mark.slow
def test_capacity():
    (untrained,) = smoke("adapt-capacity")["prompts"]
    assert untrained["distance"]["mean"] > untrained["posterior_risk"]["mean"] / 2 > 0


@pytest.mark.slow
def test_single_index():
    rows = where(smoke("adapt-single-index")["risk"], method="local polynomial")
    assert len(rows) == 8
    assert all(row["above_transformer"]["mean"] < 0 for row in rows)  # which is untrained


def test_certificates():
    tables = smoke("symbols-certificates")
    (bounds,) = tables["quantiles"]
    assert bounds["observed"] < bounds["sampled"] < bounds["margin"] < bounds["a_priori"]
    assert [row["violations"] for row in tables["random"]] == [0] * 5


def test_geometry():
    found = [(row["diversity"], row["verdict"]) for row in smoke("symbols-geometry")["sets"]]
    assert found == [(2, "right"), (2, "wrong"), (1, "right"), (4, "wrong")]


def test_abstraction():
    tag, echo = smoke("symbols-abstraction")["star"]
    assert echo["score_after"] < 0 < tag["score_before"] < tag["score_after"]


def test_multipliers():
    (cell,) = smoke("symbols-multipliers")["error"]
    assert cell["error"]["mean"] < 0.5


def test_linear_attention_becomes_gradient_descent():
    (cell,) = smoke("linear-gd")["depth"]
    assert cell["cosine"]["mean"] > 0.99

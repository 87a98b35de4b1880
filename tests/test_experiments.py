import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import icljax as icl
from icljax import cli
from icljax.experiments import _run

ROOT = Path(__file__).parents[1]


def smoke(name):
    assert cli.main(["reproduce", name, "--preset", "smoke", "--out", "out", "--cores", "4"]) == 0
    assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads(Path("out/result.json").read_text())
    assert {"config", "seed", "versions", "hardware", "seconds"} <= result.keys()
    return result["tables"]


def test_the_list(capsys):
    assert cli.main(["reproduce", "--list", "--cores", "4"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(_run.NAMES)
    assert all(tuple(_run.module(name).PRESETS) == _run.PRESETS for name in _run.NAMES)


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


def test_context():
    assert smoke("ppd-context")["d16"][0]["bin_tv"]["mean"] < 0.1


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


def test_the_docs_tables_match_the_recorded_results():
    subprocess.run([sys.executable, ROOT / "benchmarks/write_tables.py", "--check"], check=True)

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import helpers
import jax
import numpy as np
import pytest

import icljax as icl
from icljax import cli
from icljax.cli import _demo_depths, _parts, _schema, _sunspots, _train

ROOT = Path(__file__).parents[2]
CONFIG = (ROOT / "tests/samples/config-v1.toml").read_text()


def main(*arguments):
    return cli.main([*arguments, "--cores", "4"])


@pytest.mark.slow
def test_train_runs_a_windows_file_then_resumes_then_refuses_a_change(capsys):
    Path("job.toml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    assert main("train", "job.toml") == 0
    assert "log_loss" in capsys.readouterr().out
    first = icl.load("runs/job/model.safetensors")
    assert main("train", "job.toml") == 0
    helpers.close(icl.load("runs/job/model.safetensors"), first, 0)
    lines = Path("runs/job/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [2, 4]
    Path("job.toml").write_bytes(CONFIG.replace("noise = 0.2", "noise = 0.3").encode("utf-16"))
    assert main("train", "job.toml") == 2
    assert "noise was 0.2 and is now 0.3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size", "batchsize", r"train.batchsize is not a setting. Did you mean batch_size\?"),
        ("width = 8", 'width = "8"', "model.width must be a valid integer; got '8'"),
        ("width = 8", "attention = [1]", "model.attention must be a name or a list of names"),
        ("width = 8", "width = true", "model.width must be a valid integer"),
        ('"RBF"', '"rbg"', r"priors\[0\].kernel cannot have the type 'rbg'. Did you mean RBF"),
        ('type = "init"', "", "model has no type. The choices are init, gp"),
        ("[0.8, 1]", '[0.8, "1"]', r"lengthscale must be a number or a list of numbers; got \[0.8"),
        ('{ type = "Bins", bins = 8 }', '"Bins"', "model.head must be a table; got 'Bins'"),
        ("bins = 8", "tails = false", "either bins or edges"),
        ("noise = 0.2", "", r"prior.priors\[0\].noise is missing"),
        ('"init"', '"load"\npath = "C:\\Users"', "in single quotes"),
        ("[train]", "[training]", "train is missing"),
        ("noise = 0.2", "noise = -1", r"In \[prior\]: noise must be"),
        ("queries = 2", "queries = 0", "queries must be an integer of at least 1"),
        ("version = 1", "version = 2", "has version 2"),
        ("seed = 3", "seed = ", "not valid TOML.*line"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(old, new, message, capsys):
    Path("job.toml").write_text(CONFIG.replace(old, new))
    assert main("train", "job.toml") == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("runs").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.stem)
def test_the_examples_are_valid(path):
    config = _schema.read(path)
    prior = _parts.build("prior", config["prior"])
    context = {"key": helpers.KEY, "head_key": helpers.KEY, "run_prior": prior}
    assert _parts.build("model", config["model"], **context).dim == prior.dim


def test_every_released_key_is_still_read():
    """A table's keys follow its function's signature, so renaming an argument would break them."""
    released = json.loads((ROOT / "tests/samples/config-v1-keys.json").read_text())
    for name, keys in released.items():
        table, kind = name.split(".")
        required, optional = _schema._arguments(_parts.TYPES[table][kind])
        assert set(required) <= set(keys["required"].split()), name
        assert {*required, *optional} >= {*keys["required"].split(), *keys["optional"].split()}, (
            name
        )


@pytest.mark.parametrize(
    ("prior", "model", "layers"),
    [
        (
            '{ type = "Recall", keys = 3, symbols = 2, change = 0.1 }',
            '{ type = "init", dim = 3, width = 4, depth = 2, symbols = 2, convolution = 2, '
            'attention = ["delta", "softmax"] }',
            ["DeltaAttention", "Attention"],
        ),
        (
            '{ type = "Drift", dim = 3, rate = 0.2 }',
            '{ type = "online_ridge", dim = 3, penalty = 0.1, decay = 0.9 }',
            ["RidgeAttention"],
        ),
    ],
)
def test_a_config_names_recurrent_layers_and_their_priors(prior, model, layers):
    Path("job.toml").write_text(f"prior = {prior}\nmodel = {model}\ntrain = {{ steps = 1 }}")
    config = _schema.read(Path("job.toml"))
    assert _parts.build("prior", config["prior"]).dim == 3
    model = jax.eval_shape(lambda: _parts.build("model", config["model"], key=helpers.KEY))
    assert [type(block.attention[0]).__name__ for block in model.blocks] == layers


def test_a_config_loads_a_model_from_its_own_folder():
    icl.save("jobs/models/first", model := icl.construct.least_squares(2, 2))
    table = {"type": "load", "path": r"models\first"}
    helpers.close(_parts.build("model", table, folder=Path("jobs")), model, 0)


@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_letter_case_in_a_type_does_not_matter(case):
    text = re.sub(r'(?<=type = )"\w+"', lambda match: case(match[0]), CONFIG)
    assert text != CONFIG
    Path("job.toml").write_text(text)
    assert _schema.read(Path("job.toml")) == _schema.read(ROOT / "tests/samples/config-v1.toml")


@pytest.mark.slow
def test_the_command_finishes_in_an_ascii_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main("train", str(ROOT / "tests/samples/run.toml"), "--out", "été") == 0
    assert main("reproduce", "--list") == 0
    sys.stdout.flush()
    assert rb"Saved \xe9t\xe9" in printed.getvalue()
    assert b"mean +/- standard error" in printed.getvalue()


@pytest.mark.parametrize("out", ["shared", "gs://lab/job"])
def test_several_hosts_keep_their_compilations_in_the_folder_that_they_share(out, monkeypatch):
    folders = []
    monkeypatch.setattr(cli.jax.distributed, "initialize", lambda: None)
    monkeypatch.setattr(cli, "_keep_compilations", folders.append)
    monkeypatch.setattr(_train, "run", lambda *_: None)
    assert main("train", "job.toml", "--distributed", "--out", out) == 0
    assert [Path(str(folder)) for folder in folders] == [Path(out, "compilations")]


def test_a_config_builds_a_multi_index_prior():
    prior = """[prior]
type = "MultiIndex"
dim = 2
noise = 1
frames = "coordinates"
link = { type = "Besov", dim = 1, levels = 2, shift = [0.5] }
"""
    Path("job.toml").write_text(prior + CONFIG[CONFIG.index("[model]") :])
    built = _parts.build("prior", _schema.read(Path("job.toml"))["prior"])
    assert (built.frames.shape, built.link.shift.tolist()) == ((2, 2, 1), [0.5])


def test_a_config_builds_sums_and_products_of_kernels():
    prior = """[prior]
type = "GP"
dim = 2
noise = 1
[prior.kernel]
type = "Sum"
first = { type = "Constant", variance = 4 }
[prior.kernel.second]
type = "Product"
first = { type = "RationalQuadratic", alpha = 2, lengthscale = 5 }
second = { type = "Periodic", period = [1, 3] }
"""
    Path("job.toml").write_text(prior + CONFIG[CONFIG.index("[model]") :])
    built = _parts.build("prior", _schema.read(Path("job.toml"))["prior"]).kernel
    kernel = 4 + icl.kernels.RationalQuadratic(5, 2) * icl.kernels.Periodic([1, 3])
    helpers.close(built(helpers.prompt().x), kernel(helpers.prompt().x), 0)


@pytest.mark.slow
def test_demo(capsys):
    assert main("demo", "--out", "here") == 0
    text = capsys.readouterr().out
    weights = np.array(re.findall(r"^ +(\d\.\d\d) +(\S+) +(\S+) *$", text, re.MULTILINE), float)
    scales, ours, exact = weights.T
    helpers.close(ours, exact, 2e-6)
    assert ours.sum() == pytest.approx(1, abs=1e-5)
    assert 0 < float(re.search(r"differ by at most (\S+)\.", text)[1]) < 1e-6
    assert scales[ours.argmax()] == 2  # the likelihood peaks at 1.9 years
    assert "lengthscale 2 with noise 0.15" in text

    header, *rows = text[re.search(" +layers +width", text).start() :].split("\n\n")[0].splitlines()
    columns = list(re.finditer(r"width (\d+)", header))
    assert int(columns[0][1]) > 3 * 232 > 20 * max(int(column[1]) for column in columns[1:])
    enough = []
    for column in columns:
        cells = {int(row.split()[0]): row[column.start() :][:7] for row in rows}
        errors = {depth: float(cell) for depth, cell in cells.items() if cell.strip()}
        assert list(errors.values()) == sorted(errors.values(), reverse=True)
        assert max(errors.values()) > 0.1
        enough.append(min(depth for depth, error in errors.items() if error < 1e-6))
    assert enough == sorted(enough)
    assert enough[0] <= 10

    before, after = map(float, re.search(r"years: (\S+) before, (\S+) after", text).groups())
    assert after < before
    for name in ("demo.png", "depth.png"):
        assert Path("here", name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("solver", ["newton_schulz", "chebyshev", "richardson"])
def test_the_demo_gives_each_solver_true_and_tight_bounds(solver):
    years = np.asarray(_sunspots.load().task.prompt.x, float).ravel()
    matrix = np.exp(-((years[:, None] - years) ** 2) / 8) + 0.15**2 * np.eye(len(years))
    if solver != "newton_schulz":
        matrix /= matrix.sum(axis=1, keepdims=True)
    least, *_, most = np.sort(np.linalg.eigvals(matrix).real)
    lo, hi = _demo_depths.spectrum(icl.kernels.RBF(2.0), 0.15, solver)
    assert 1 <= least / lo < 1.2
    assert 0.8 < most / hi <= 1 + 1e-9


def test_importing_is_light_and_leaves_jax_alone():
    script = """
import sys, jax
before = dict(jax.config.values)
import icljax, icljax.cli
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"optax", "orbax", "matplotlib", "rich", "pydantic"} & sys.modules.keys()
icljax.use_all_cores(3)  # only possible while no backend has started
print(len(jax.devices("cpu")))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "3"


@pytest.mark.slow
def test_the_command_keeps_its_compilations(tmp_path):
    Path("job.toml").write_text((ROOT / "tests/samples/run.toml").read_text())
    settings = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    environment = os.environ | settings | {"JAX_LOG_COMPILES": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "icljax", "train", "job.toml", "--traceback", "--out"]
    first, second = (
        subprocess.run([*command, out], env=environment, capture_output=True, text=True, check=True)
        for out in "ab"
    )
    assert list((tmp_path / "icljax").iterdir())
    assert second.stderr.count("cache hit") > first.stderr.count("cache hit") + 2

"""The command loses nothing, and each failure is one line."""

import errno
import json
import logging
import os
import shutil
import sys
import warnings
from pathlib import Path

import helpers
import jax
import orbax.checkpoint as ocp
import pytest

import icljax as icl
from icljax import cli
from icljax._core import outputs
from icljax.cli import _parts, _schema, _train
from icljax.experiments import _run

SAMPLES = Path(__file__).parents[1] / "samples"
# The folders in samples/run-* are this job's results, less their checkpoints.
JOB = (SAMPLES / "run.toml").read_text()
OUT = Path("runs/job")


def train(old="", new="", *flags):
    assert old in JOB
    Path("job.toml").write_text(JOB.replace(old, new))
    return cli.main(["train", "job.toml", "--cores", "4", *flags])


def line(capsys):
    (only,) = capsys.readouterr().err.splitlines()
    return only


def contents(folder=OUT):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("sample", "old", "new", "message"),
    [
        ("run-v1", "noise = 0.1", "noise = 0.2", "prior.noise was 0.1 and is now 0.2"),
        ("run-v1", "rate = 0.01", "rate = 0.02", "optimizer.learning_rate was 0.01"),
        ("run-v1", "steps = 4", "steps = 2", "it ran 4 steps"),
        ("run-v1", "steps = 8", "steps = 9", "optimizer.steps was 8"),
        ("run-v1", "steps = 8", "steps = 8\nweight_decay = 0.1", "weight_decay was not given"),
        ("run-unrecorded", "[prior]", "seed = 1\n[prior]", "model.safetensors is in the way"),
    ],
)
def test_a_different_job_changes_nothing_in_a_finished_folder(sample, old, new, message, capsys):
    shutil.copytree(SAMPLES / sample, OUT)
    before = contents()
    assert train(old, new) == 2
    assert message in line(capsys)
    assert contents() == before


@pytest.mark.slow
def test_the_same_job_reruns_and_grows_without_its_checkpoints():
    shutil.copytree(SAMPLES / "run-v1", OUT)
    assert train("steps = 4", "steps = 6\nevaluate_every = 3") == 0
    helpers.close(
        icl.load(OUT / "model.safetensors"), icl.train.load_checkpoint(OUT / "checkpoints"), 0
    )
    expected = json.loads((SAMPLES / "run-v1/icljax-job.json").read_text()) | {"steps": 6}
    assert json.loads((OUT / "icljax-job.json").read_text()) == expected


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("train", name) for name in ("model.safetensors", "metrics.jsonl", "icljax-job.json")),
        *(("train", name) for name in ("checkpoints", ".icljax-files.json")),
        *(("demo", name) for name in ("demo.png", "depth.png", ".icljax-files.json")),
        *(("reproduce ppd-mixture", name) for name in ("ppd-mixture.png", "model.safetensors")),
    ],
)
def test_a_users_file_under_one_of_our_names_stops_the_command_at_once(command, name, capsys):
    OUT.mkdir(parents=True)
    (OUT / name).write_text('{"step": 1, "loss": 0.5}')
    before, config = contents(), [str(SAMPLES / "run.toml")] * (command == "train")
    assert cli.main([*command.split(), *config, "--cores", "4", "--out", str(OUT)]) == 2
    assert f"{name} is in the way" in line(capsys)
    assert contents() == before


@pytest.mark.slow
def test_a_model_that_the_user_replaced_is_kept_with_or_without_a_record(capsys):
    assert train() == 0
    ours = (model := OUT / "model.safetensors").read_bytes()
    icl.save(model, icl.construct.least_squares(2, 2))
    for name in (".icljax-files.json", "icljax-job.json"):  # the first release kept neither
        (OUT / name).rename(name)
    assert train() == 2
    for name in (".icljax-files.json", "icljax-job.json"):
        shutil.copy(name, OUT)
    assert train() == 2
    assert capsys.readouterr().err.count("model.safetensors is in the way") == 2
    for name in (".icljax-files.json", "icljax-job.json"):
        (OUT / name).unlink()
    model.write_bytes(ours)
    assert train("steps = 4", "steps = 6") == 0


def test_the_sample_list_of_files_vouches_for_a_file_until_it_changes():
    shutil.copytree(SAMPLES / "run-v1", OUT)
    shutil.copy(SAMPLES / "files-v1.json", OUT / outputs.LIST)
    outputs.check(OUT, ["model.safetensors"])
    (OUT / "model.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="in the way"):
        outputs.check(OUT, ["model.safetensors"], trusted=True)


def test_a_job_does_not_overwrite_the_model_that_it_loads(capsys):
    shutil.copytree(SAMPLES / "run-unrecorded", OUT)
    before, model = contents(), 'type = "least_squares"\ndim = 2\ndepth = 2'
    assert train(model, 'type = "load"\npath = "runs/../runs/job/model.safetensors"') == 2
    assert "which it loads" in line(capsys)
    assert contents() == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("result.json", {"name": "ppd-depth"}, "name was ppd-depth and is now ppd-spectrum"),
        ("result.json", {"preset": "paper"}, "preset was paper"),
        ("result.json", {"seed": 1}, "seed was 1"),
        ("result.json", None, "icljax did not write"),
        ("metrics.jsonl", None, "results of icljax train"),
    ],
)
def test_reproduce_keeps_another_jobs_results(name, content, message, capsys):
    OUT.mkdir(parents=True)
    job = {"name": "ppd-spectrum", "preset": "smoke", "seed": 2026}
    (OUT / name).write_text(json.dumps(content and job | content))
    before = contents()
    assert cli.main(f"reproduce ppd-spectrum --preset smoke --cores 4 --out {OUT}".split()) == 2
    assert message in line(capsys)
    assert contents() == before


def test_a_released_result_is_read_and_a_new_one_has_all_its_fields(capsys, monkeypatch):
    OUT.mkdir(parents=True)
    released = json.loads(
        Path(shutil.copy(SAMPLES / "result-v1.json", OUT / "result.json")).read_text()
    )
    command = f"reproduce linear-gd --cores 4 --out {OUT}".split()
    assert cli.main([*command, "--seed", "1"]) == 2
    assert "seed was 2026 and is now 1" in line(capsys)
    experiment, tables = _run.module("linear-gd"), released["tables"]
    monkeypatch.setattr(experiment, "run", lambda key, config, report: report.tables.update(tables))
    assert cli.main(command) == 0
    new = json.loads((OUT / "result.json").read_text())
    assert {k: type(new[k]) for k in released} == {k: type(v) for k, v in released.items()}
    assert all(new[k] == released[k] for k in ("format", "version", "name", "preset", "tables"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps = 4", f"steps = {10**12}", "steps=1000000000000"),
        ("steps = 8", f"steps = {10**12}", "In [optimizer]: steps=1000000000000"),
        ("context = 8", f"context = [2, {10**10}]", "context=10000000000"),
        ('"least_squares"', f'"init"\nwidth = {10**6}', "In [model]: width=1000000"),
        (
            '"least_squares"',
            f'"init"\nhead = {{type="Bins", bins={10**9}}}',
            "head.bins=1000000000",
        ),
        ("depth = 2", f"depth = {10**9}", "depth=1000000000"),
        ("[train]", f"[curriculum]\nsteps = {10**12}\n[train]", "curriculum's steps="),
        ("context = 8", "contxt = 8\nqueris = 2", "context? train.queris"),
    ],
)
def test_a_size_past_its_limit_is_named_before_anything_is_written(old, new, message, capsys):
    assert train(old, new) == 2
    assert message in line(capsys)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "In [model], depth=2, dim=2: Out of memory"),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\n" * 99), "Lower the job's"),
        (
            ModuleNotFoundError("No module named 'pywt'"),
            "missing or broken: No module named 'pywt'",
        ),
        (KeyError("two\nlines"), "--traceback"),
    ],
)
def test_any_error_is_one_line_unless_a_traceback_is_wanted(error, message, capsys, monkeypatch):
    def fail(dim, depth):
        raise error

    monkeypatch.setitem(_parts.TYPES["model"], "least_squares", fail)
    assert train() == 1
    assert message in line(capsys)
    with pytest.raises(type(error)):
        train("", "", "--traceback")


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(capsys, monkeypatch):
    monkeypatch.setattr(_train, "run", lambda *_: warnings.warn("Look\nout.", stacklevel=1))
    assert train() == 0
    assert line(capsys) == "icljax: warning: Look out."


def test_a_full_disk_is_one_line_and_leaves_no_half_checkpoint(
    capsys, caplog, monkeypatch, request
):
    async def full(*_, **__):
        logging.getLogger("absl").error("A page about the error")
        raise ValueError(f"RESOURCE_EXHAUSTED: {'spec ' * 99}{os.strerror(errno.ENOSPC)} [source]")

    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    monkeypatch.setattr(ocp.StandardCheckpointHandler, "async_save", full)
    assert train() == 1
    assert line(capsys).endswith(f"checkpoints: {os.strerror(errno.ENOSPC)}.")
    logging.getLogger("absl").error("Orbax's other threads fail later,")
    type("AndSoDoCallbacks", (), {"__del__": lambda _: 1 / 0})()
    assert not caplog.records
    assert not capsys.readouterr().err
    assert not (OUT / "checkpoints/step_4").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_opens_in_the_encodings_of_windows(encoding):
    Path("job.toml").write_bytes(("\ufeff" * encoding.endswith("be") + JOB).encode(encoding))
    assert _schema.read(Path("job.toml")) == _schema.read(SAMPLES / "run.toml")

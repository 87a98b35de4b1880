"""gs:// URLs, with a folder of the test's own in the place of the cloud."""

import json
import os
import shutil
import socket
from pathlib import Path

import helpers
import jax
import optax
import pytest
from etils.epath import backend
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint._src.serialization import tensorstore_utils

import icljax as icl
from icljax.cli import main

SAMPLES = Path(__file__).parents[1] / "samples"


class Store(DirFileSystem):
    """Like a bucket, it makes folders as objects need them, and cannot append."""

    def _join(self, path):
        return super()._join(path.removeprefix("gs://") if isinstance(path, str) else path)

    def open(self, path, mode="rb", **options):
        assert "a" not in mode
        return super().open(path, mode, **options)

    def rename(self, old, new, **options):
        os.rename(self._join(old), self._join(new))


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    (root := tmp_path / "cloud").mkdir()
    (work := tmp_path / "work").mkdir()
    store, spec = (
        Store(str(root), LocalFileSystem(auto_mkdir=True)),
        tensorstore_utils.build_kvstore_tspec,
    )

    def on_disk(directory, *arguments, **options):
        return spec(str(directory).replace("gs:/", str(root)), *arguments, **options)

    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: store)
    monkeypatch.setattr(tensorstore_utils, "build_kvstore_tspec", on_disk)
    monkeypatch.chdir(work)
    with socket.socket() as closed:  # should a later Orbax slip past the patch, it stays here
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", f"http://{address}")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT"):
            monkeypatch.setenv(name, address)
        yield root / "lab"
    assert not list(work.iterdir())


def train(steps, **changes):
    given = {"optimizer": optax.adam(1e-2), "devices": jax.devices()[:1], "checkpoint_every": 5}
    model, prior = icl.construct.least_squares(2, 2), icl.priors.Linear(2, 0.1)
    return icl.pretrain(helpers.KEY, model, prior, steps, 4, 8, **given | changes)


def names(folder):
    return sorted(path.name for path in folder.glob("*step_*"))


@pytest.mark.slow
def test_a_run_saves_logs_and_resumes_past_a_half_written_checkpoint(cloud):
    where = {"checkpoint_dir": "gs://lab/run", "log": "gs://lab/log", "log_every": 5}
    train(20, **where)
    assert names(cloud / "run") == ["step_15", "step_20"]
    (cloud / "run/step_20/commit_success.txt").unlink()
    shutil.rmtree(cloud / "run/step_20/state")
    seen = []
    run = train(25, callback=lambda record, _: seen.append(record["step"]), **where)
    assert (seen, names(cloud / "run")) == ([20, 25], ["step_20", "step_25"])
    helpers.close(run, train(25), 0)
    helpers.close(icl.train.load_checkpoint("gs://lab/run"), run.model, 0)
    lines = (cloud / "log").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [5, 10, 15, 20, 25]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_kept(cloud):
    train(10, checkpoint_dir="gs://lab/run")
    (cloud / "run/step_10/run/metadata").write_text("{")
    with pytest.warns(RuntimeWarning, match="gs://lab/run/step_10 is damaged"):
        train(10, checkpoint_dir="gs://lab/run")
    assert names(cloud / "run") == ["damaged_1_step_10", "step_10", "step_5"]


def failing(monkeypatch, method, name, errors):
    """Makes the store's next requests for paths with that name raise the errors in the list."""
    works = getattr(Store, method)

    def request(self, path, *arguments, **options):
        if name in path and errors:
            raise errors.pop()
        return works(self, path, *arguments, **options)

    monkeypatch.setattr(Store, method, request)


@pytest.mark.slow
def test_a_failed_request_loses_no_checkpoint_and_a_failed_delete_is_tried_again(
    cloud, monkeypatch
):
    (notes := cloud / "run/step_5/notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    failing(monkeypatch, "rm", "step_5.icljax-1/state/_METADATA", deletes := [TimeoutError()] * 9)
    with pytest.warns(RuntimeWarning, match="could not be deleted"):
        train(15, checkpoint_dir="gs://lab/run")
    deletes.clear()
    failing(monkeypatch, "open", "step_15/state/_METADATA", reads := [TimeoutError()] * 9)
    with pytest.raises(OSError, match="Could not read gs://lab/run/step_15"):
        train(15, checkpoint_dir="gs://lab/run")
    reads[:] = [FileNotFoundError()]
    train(15, checkpoint_dir="gs://lab/run", callback=pytest.fail)
    assert names(cloud / "run") == ["step_10", "step_15", "step_5"]
    assert notes.read_text() == "mine"


def test_a_log_keeps_what_others_add_to_it_meanwhile(cloud):
    train(1, log="gs://lab/log", callback=lambda *_: (cloud / "log").write_text("mine\n"))
    mine, record = (cloud / "log").read_text().splitlines()
    assert (mine, json.loads(record)["step"]) == ("mine", 1)


def test_a_model_goes_there_and_back(cloud):
    icl.save("gs://lab/a/model.safetensors", model := helpers.standard())
    helpers.close(icl.load("gs://lab/a/model.safetensors"), model, 0)
    helpers.close(icl.load(cloud / "a/model.safetensors"), model, 0)
    with pytest.raises(FileNotFoundError):
        icl.load("gs://lab/b")


@pytest.mark.slow
def test_the_command_trains_into_a_bucket_and_protects_it(cloud, capsys):
    command = ["train", "--cores", "4", "--out", "gs://lab/job"]
    assert main([*command, str(SAMPLES / "run.toml")]) == 0
    assert "Saved gs://lab/job/model.safetensors" in capsys.readouterr().out
    assert {"checkpoints", "metrics.jsonl", "icljax-job.json"} < set(os.listdir(cloud / "job"))
    (other := cloud / "other.toml").write_text("seed = 1\n" + (SAMPLES / "run.toml").read_text())
    assert main([*command, str(other)]) == 2
    assert "key was" in capsys.readouterr().err


@pytest.mark.parametrize("where", [Path("gs://lab/run"), "s3://lab/run", "https://lab/run"])
def test_what_is_not_a_bucket_never_becomes_a_folder(where, cloud):
    for write in (
        lambda: icl.save(where, helpers.standard()),
        lambda: train(1, checkpoint_dir=where),
        lambda: train(1, log=where),
    ):
        with pytest.raises(ValueError, match="neither a local path nor a gs://"):
            write()

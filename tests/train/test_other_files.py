"""A run's folder and its log may hold the user's own files, which it must leave as they are."""

import json
import shutil
from pathlib import Path

import helpers
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import icljax as icl
from icljax.train._checkpoint import _stored

SAMPLE = Path(__file__).parents[1] / "samples/checkpoint-v3/step_10"
TEMPORARY = ".orbax-checkpoint-tmp"


def train(steps, **changes):
    """Each step adds 1 to the weight, so a checkpoint's weight is its step."""
    given = {"loss": lambda w, task: -w, "optimizer": optax.sgd(1.0), "devices": jax.devices()[:1]}
    given |= {"checkpoint_dir": "run", "checkpoint_every": 2, "log_every": 1}
    return icl.pretrain(helpers.KEY, jnp.zeros(()), [jnp.ones(1)], steps, **given | changes)


def steps_taken(steps, **changes):
    seen = []
    train(steps, callback=lambda record, _: seen.append(record["step"]), **changes)
    return seen


def plant(*names):
    for path in (Path("run", name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"my own {path}")
    return {Path("run", name): f"my own {Path('run', name)}".encode() for name in names}


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def besides(mine):
    """The folders that hold anything else, once it is sure that the user's files are unchanged."""
    found = contents()
    assert {path: found.get(path) for path in mine} == mine
    return sorted({path.parts[1] for path in found.keys() - mine.keys()})


def test_files_under_every_name_come_through_training_resuming_and_pruning():
    inside = [path.relative_to(SAMPLE) for path in contents(SAMPLE)]
    folders = ["step_1", "step_2", "step_500", f"step_4{TEMPORARY}", "damaged_1_step_10"]
    mine = plant(
        *(f"{folder}/{name}" for folder in folders for name in (*inside, "notes.txt")),
        *(".lock", "step_0", "step_3", "step_2.icljax-1", ".step_6.icljax-saving", "step_6/run"),
        f"step_8{TEMPORARY}-1/notes.txt",
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path("run/step_7").resolve(), {"losses": jnp.ones(7)})
    shutil.copytree(SAMPLE, "run/step_010")
    mine |= contents("run/step_7") | contents("run/step_010")

    train(4)
    assert besides(mine) == ["step_2.icljax-2", "step_4.icljax-1"]
    mine |= plant("step_4.icljax-1/notes.txt", "step_4.icljax-1/state/d/notes.txt")
    assert steps_taken(10) == [5, 6, 7, 8, 9, 10]
    assert besides(mine) == ["step_10", "step_8"]
    assert not Path("run/step_2.icljax-2").exists()

    mine |= plant("step_10/notes.txt")
    Path("run/step_10/run/metadata").write_text("{")
    with pytest.warns(RuntimeWarning, match="step_10 is damaged.*Resuming from step_8"):
        assert steps_taken(10) == [9, 10]
    assert besides(mine) == ["damaged_2_step_10", "step_10.icljax-1", "step_8"]
    assert icl.train.load_checkpoint("run") == 10


def test_another_runs_checkpoint_and_a_link_are_not_pruned():
    train(2, checkpoint_dir="elsewhere")
    Path("run/.lock").mkdir(parents=True)
    Path("run/step_2").symlink_to(Path("elsewhere/step_2").resolve())
    shutil.copytree(SAMPLE, "run/step_1")
    before = contents("elsewhere") | contents("run/step_1")
    assert steps_taken(6) == [3, 4, 5, 6]
    assert contents("elsewhere") | contents("run/step_1") == before
    assert Path("run/step_2").is_symlink()


def test_what_a_killed_save_left_is_deleted(monkeypatch):
    def killed(folder, *_):
        (half := Path(f"{folder}{TEMPORARY}", f"state{TEMPORARY}")).mkdir(parents=True)
        (half / "_METADATA").touch()
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(_stored, "write", killed)
        train(2)
    assert Path(f"run/step_2{TEMPORARY}").is_dir()
    train(2)
    assert sorted(path.name for path in Path("run").iterdir()) == [".lock", "step_2"]


def test_a_log_keeps_every_other_byte_and_stays_the_same_file():
    mine = b'a bar\rthat redraws\r\n\xff{"step": 9}\n'
    Path("log").write_bytes(mine)
    train(4, log="log")
    shutil.rmtree("run/step_4")
    with Path("log").open("ab", buffering=0) as other:
        other.write(b"before\n")
        train(4, log="log")
        other.write(b"after\n")
    text = Path("log").read_bytes()
    assert text.startswith(mine)
    lines = text.removeprefix(mine).decode().splitlines()
    found = [json.loads(line)["step"] if line[0] == "{" else line for line in lines]
    assert found == [1, 2, "before", 3, 4, "after"]


def test_a_folder_whose_name_the_locale_cannot_read_is_refused_before_training():
    with pytest.raises(ValueError, match="PYTHONUTF8=1"):
        train(2, checkpoint_dir="\udcc3\udca9", callback=pytest.fail)

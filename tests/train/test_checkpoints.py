import json
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import helpers
import jax
import jax.numpy as jnp
import job
import numpy as np
import optax
import pytest

import icljax as icl
from icljax.train._checkpoint import _stored

SAMPLES = Path(__file__).parents[1] / "samples"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def train(**changes):
    model = icl.construct.least_squares(2, 2)
    given = {"key": helpers.KEY, "model": model, "prior": icl.priors.Linear(2, 0.1), "steps": 20}
    given |= {"batch_size": 4, "context": 8, "optimizer": optax.adam(1e-2), "checkpoint_dir": "run"}
    return icl.pretrain(**given | {"devices": jax.devices()[:1]} | changes)


def logged_steps(path):
    return [json.loads(line)["step"] for line in Path(path).read_text().splitlines()]


def test_an_interrupted_run_resumes_to_the_same_weights():
    def stop(record, model):
        raise KeyboardInterrupt

    options = {"optimizer": None, "evaluate_every": 10, "evaluate_tasks": 8}
    with pytest.raises(KeyboardInterrupt):
        train(callback=stop, log="log", **options)
    resumed = train(log="log", log_every=5, steps_per_dispatch=3, **options)
    whole = train(checkpoint_dir=None, **options)
    helpers.close(resumed, whole, 0)
    helpers.close(icl.train.load_checkpoint("run"), whole.model, 0)
    assert logged_steps("log") == [10, 15, 20]


@pytest.mark.slow
def test_a_run_resumes_only_with_the_schedule_that_its_curriculum_had():
    def stairs(at):
        return icl.train.Curriculum(dim=lambda step: 1 + (step >= at))

    first = train(steps=10, curriculum=stairs(2000))
    helpers.close(train(curriculum=stairs(2000)).losses[:10], first.losses, 0)
    with pytest.raises(ValueError, match="curriculum follows a different schedule"):
        train(curriculum=stairs(2001))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"batch_size": 8}, "batch_size was 4 and is now 8"),
        (lambda: {"key": jax.random.key(1)}, "key was"),
        (lambda: {"prior": icl.priors.Linear(2, 0.2)}, "prior.noise was 0.1 and is now 0.2"),
        (lambda: {"optimizer": optax.adam(2e-2)}, "optimizer takes different steps"),
        (lambda: {"optimizer": optax.adamw(1e-2, weight_decay=0.01)}, "optimizer takes different"),
        (lambda: {"model": icl.construct.least_squares(2, 3)}, "length was 2 and is now 3"),
        (lambda: {"model": icl.construct.least_squares(2, 2, ridge=0.1)}, "initial weights differ"),
        (lambda: {"steps": 5}, "already beyond"),
    ],
)
def test_different_mathematics_is_refused(change, message):
    shutil.copytree(SAMPLES / "checkpoint-v1", "run")
    with pytest.raises(ValueError, match=message):
        train(**change())
    assert [path.name for path in Path("run").glob("step*")] == ["step_10"]


@pytest.mark.slow
def test_another_dropout_rate_is_refused_even_before_a_layer_of_zeros():
    eqx = pytest.importorskip("equinox")

    class Dropped(eqx.Module):
        dropout: eqx.nn.Dropout
        weights: jax.Array

        def __call__(self, prompt, *, key=None):
            return self.dropout(prompt.query, key=key) @ self.weights

    train(model=Dropped(eqx.nn.Dropout(0.1), jnp.zeros(2)), steps=1)
    with pytest.raises(ValueError, match="dropout differs"):
        train(model=Dropped(eqx.nn.Dropout(0.2), jnp.zeros(2)), steps=1)


@pytest.mark.slow
def test_a_bfloat16_model_resumes_where_it_rounds_otherwise():
    """Another kernel or layout moves its loss by a rounding or so, which the factor stands for."""

    def run(factor, bfloat16):
        def loss(weight, task):
            weight = weight.astype("bfloat16" if bfloat16 else "float32")
            return factor * jnp.mean((weight - task.target) ** 2)

        return train(model=1.0, loss=loss, steps=1, checkpoint_dir=str(bfloat16))

    helpers.close(run(1, True).model, run(1 + 2**-8, True).model, 0)
    run(1, False)
    for factor, bfloat16 in [(1.1, True), (1 + 2**-8, False)]:
        with pytest.raises(ValueError, match="run: loss"):
            run(factor, bfloat16)


@pytest.mark.slow
def test_the_version_1_sample_resumes():
    shutil.copytree(SAMPLES / "checkpoint-v1", "run")
    stored = icl.train.load_checkpoint("run")
    helpers.close(train(steps=10).model, stored, 0)
    helpers.close(train().model, train(checkpoint_dir=None).model, 1e-4)


DEFAULTS = {
    "muon": lambda: icl.init(helpers.KEY, 2, width=2, depth=1, heads=1),
    "relative-adam": lambda: icl.construct.gp(icl.kernels.RBF(), 0.1, 2, 4, 8),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEFAULTS)
def test_the_samples_of_the_default_optimisers_resume(name):
    """Their arrays go by optax's names, so this fails if optax renames one."""
    shutil.copytree(SAMPLES / f"checkpoint-v1-{name}", "run")
    resumed = train(model=DEFAULTS[name](), optimizer=None, steps=2, callback=pytest.fail)
    embedding = resumed.model.embedding.replace(ranges=None)  # which the sample's release lacked
    helpers.close(resumed.model.replace(embedding=embedding), icl.train.load_checkpoint("run"), 0)


@pytest.mark.slow
def test_damaged_and_newer_checkpoints():
    shutil.copytree(SAMPLES / "checkpoint-v1", "run")
    path = Path("run/step_10/run/metadata")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="version 99"):
        icl.train.load_checkpoint("run")
    path.write_text("{")
    with pytest.raises(ValueError, match="damaged"):
        train()


@pytest.mark.slow
def test_runs_that_share_a_log_keep_each_others_records():
    for directory, steps in [("a", 10), ("b", 30), ("a", 20)]:
        train(checkpoint_dir=directory, steps=steps, log="log")
    assert logged_steps("log") == [10, 10, 20, 30, 20]
    older = icl.train.load_checkpoint("a/step_10")
    helpers.close(older, train(steps=10, checkpoint_dir=None).model, 0)


@pytest.mark.slow
def test_a_failed_save_raises():
    def sabotage(record, model):
        Path("run").rename("moved")
        Path("run").touch()

    with pytest.raises(OSError, match="Could not save step 20"):
        train(callback=sabotage)


@pytest.mark.slow
def test_training_goes_on_while_a_checkpoint_is_written(monkeypatch):
    write, reached, models = _stored.write, threading.Event(), {}

    def slowly(*arguments):
        finish = write(*arguments)
        return lambda: pytest.fail("it blocked") if not reached.wait(60) else finish()

    def callback(record, model):
        models[record["step"]] = model
        if record["step"] == 15:
            reached.set()
            helpers.close(icl.train.load_checkpoint("run"), models[10], 0)

    monkeypatch.setattr(_stored, "write", slowly)
    train(callback=callback, log_every=5, checkpoint_every=10)
    helpers.close(icl.train.load_checkpoint("run/step_10"), models[10], 0)


@pytest.mark.slow
def test_a_save_that_fails_in_the_background_stops_the_run(monkeypatch):
    def fail():
        raise RuntimeError("the network went down")

    monkeypatch.setattr(_stored, "write", lambda *_: fail)
    with pytest.raises(OSError, match=r"Could not save step 5 .*network went down"):
        train(checkpoint_every=5)


@pytest.mark.slow
@posix
def test_two_runs_cannot_share_a_folder():
    with pytest.raises(ValueError, match="Another run"):
        train(callback=lambda *_: train())


@pytest.mark.slow
def test_a_non_finite_loss_names_the_step_and_the_checkpoint():
    climb = {"model": jnp.zeros(()), "optimizer": optax.sgd(1.0), "checkpoint_every": 5}
    with pytest.raises(
        icl.train.NonFiniteLoss, match=r"loss is not finite at step 8 .*step_5"
    ) as e:
        train(loss=lambda w, task: jnp.where(w > 6.5, jnp.nan, -w), **climb)
    assert (e.value.run.model, icl.train.load_checkpoint("run")) == (7, 5)


@pytest.mark.slow
@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_signals_save_first(name):
    process = job.launch("run", "--signal", name)
    process.communicate(timeout=300)
    assert process.returncode == -getattr(signal, name)
    assert [path.name for path in Path("run").glob("step*")] == ["step_7"]


@pytest.mark.slow
@posix
def test_kills_leave_the_weights_of_an_unbroken_run():
    def finish(directory):
        process = job.launch(directory)
        process.communicate(timeout=300)
        assert process.returncode == 0
        return np.load("weights-0.npy")

    expected, rng, mid_save = finish("whole"), random.Random(0), 0
    for kill in range(1, 4):
        with job.launch("killed") as process:
            for _ in range(rng.randint(1, 3)):
                assert process.stdout.readline()
            while kill % 2 and process.poll() is None and not any(Path("killed").glob("step*tmp")):
                pass  # every other kill waits for a save to begin
            time.sleep(rng.uniform(0, 0.01 if kill % 2 else 0.05))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        mid_save += any(Path("killed").glob("step*tmp"))
    assert mid_save > 0
    helpers.close(finish("killed"), expected, 0)
    assert sorted(os.listdir("killed")) == sorted(os.listdir("whole"))
    assert logged_steps("killed/log.jsonl") == list(range(1, job.STEPS + 1))

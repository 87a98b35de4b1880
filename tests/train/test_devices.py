import os
import shutil
import signal
import socket
import subprocess
import sys

import helpers
import jax
import job
import numpy as np
import optax
import pytest

import icljax as icl

CPUS = jax.devices("cpu")


@pytest.fixture(scope="module")
def expected():
    """The batch's gradient by plain `vmap`, with none of the trainer's machinery."""
    given = job.arguments()
    key, model = given.pop("key"), given.pop("model")
    recipe, step_key = icl.train.Recipe(**given), jax.random.fold_in(jax.random.split(key)[1], 0)

    def loss(model, index):
        task = recipe.task(jax.random.fold_in(step_key, index))
        return ((icl.predict(model, task.prompt, fast=False).mean - task.target) ** 2).mean()

    total = jax.grad(lambda model: jax.vmap(loss, (None, 0))(model, np.arange(6)).mean())
    gradient = jax.jit(total)(model)
    names = [
        jax.tree_util.keystr(p, simple=True, separator=".")
        for p, _ in jax.tree.leaves_with_path(model)
    ]
    free = icl.train.weight_names(model)
    return job.flat(
        [g * (name in free) for name, g in zip(names, jax.tree.leaves(gradient), strict=True)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"devices": CPUS},
        {"devices": CPUS, "shard": True, "micro_batch": 2, "remat": True},
        {"micro_batch": 4, "devices": jax.devices()[:1]},
    ],
    ids=["four", "sharded", "micro-batches"],
)
def test_the_gradient_is_the_same_on_any_layout(options, expected):
    assert np.abs(expected).max() > 0.1
    helpers.close(job.gradient(**options), expected, 1e-5)


def test_bfloat16_is_close_but_not_equal(expected):
    error = np.linalg.norm(job.gradient(bfloat16=True) - expected) / np.linalg.norm(expected)
    assert 1e-4 < error < 0.05


def two_processes(directory, *flags, code=0):
    """What each one printed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        flags += ("--port", free.getsockname()[1], "--steps", 10)
    workers = [job.launch(directory, "--process", i, *flags) for i in (0, 1)]
    try:
        printed = [worker.communicate(timeout=300)[0] for worker in workers]
        assert [worker.returncode for worker in workers] == [code, code]
        return printed
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.slow
@pytest.mark.parametrize(("when", "steps"), [("early", (0, 1)), ("unsaved", (7,))])
def test_sigterm_to_one_process_stops_both_whenever_it_comes(when, steps, tmp_path):
    """An early signal goes to JAX's service, which may agree on the poll after the first."""
    printed = two_processes(tmp_path / "run", "--preempt", when, code=-signal.SIGTERM)
    (taken,) = {sum(line.isdecimal() for line in text.splitlines()) for text in printed}
    assert taken in steps
    assert (tmp_path / "run/step_1").is_dir() == (taken == 1)


@pytest.mark.slow
def test_two_processes_train_resume_past_damage_and_hand_on_to_one_device(expected, tmp_path):
    two_processes(tmp_path / "run", "--gradients")
    for i in (0, 1):
        helpers.close(np.load(f"gradient-{i}.npy"), expected, 1e-5)
    helpers.close([np.load(f"fed-{i}.npy") for i in (0, 1)], [job.fed()] * 2, 1e-5)
    helpers.close(whole := np.load("weights-0.npy"), np.load("weights-1.npy"), 0)

    shutil.rmtree("run/step_10/state/ocdbt.process_1")
    os.remove("weights-1.npy")
    two_processes(tmp_path / "run")
    assert (tmp_path / "run/damaged_1_step_10").is_dir()
    helpers.close(np.load("weights-1.npy"), whole, 0)

    seen, given = [], job.small() | {"steps": 20, "devices": CPUS[:1]}
    resumed = icl.pretrain(
        checkpoint_dir="run", callback=lambda r, _: seen.append(r["step"]), **given
    )
    assert seen == [20]
    helpers.close(job.flat(resumed.model), job.flat(icl.pretrain(**given).model), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_training_inside_the_users_own_mesh(kind):
    def train(step_size, **options):
        model, prior = icl.construct.least_squares(2, 2, step_size=step_size), icl.priors.Linear(2)
        return icl.pretrain(
            jax.random.key(0), model, prior, 2, 4, 4, 1, optimizer=optax.sgd(0.1), **options
        ).losses

    def risks():
        model, prior = icl.construct.least_squares(2, 2), icl.priors.Linear(2)
        return icl.evaluate(jax.random.key(0), model, prior, 4, devices=CPUS[:2])["risk"].mean

    scores = risks()
    expected, types = train(0.3, devices=CPUS[:1]), (getattr(jax.sharding.AxisType, kind),)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("mine",), types, devices=CPUS[2:])):
        helpers.close(train(0.3, devices=CPUS[:2]), expected, 1e-5)
        helpers.close(jax.vmap(train)(np.array([0.3]))[0], expected, 1e-5)
        helpers.close(risks(), scores, 1e-5)
        assert jax.sharding.get_mesh() == mesh


@pytest.mark.slow
def test_with_no_cpu_backend_a_split_model_comes_back_in_the_hosts_memory():
    """CPU devices under another name stand in for the chips of JAX_PLATFORMS=tpu."""
    script = """
import jax, job, numpy as np, icljax as icl
from jax._src import xla_bridge
xla_bridge.register_backend_factory("chips", xla_bridge.make_cpu_client)
jax.config.update("jax_platforms", "chips")
icl.use_all_cores(2)
run = icl.pretrain(steps=1, shard=True, checkpoint_dir="run", **job.arguments())
assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(run.model))
icl.save("model.safetensors", run.model)
split = {"devices": jax.devices(), "shard": True}
icl.evaluate(jax.random.key(0), run.model, icl.priors.Linear(2), 2, 4, **split)
"""
    paths = os.pathsep.join([os.path.dirname(job.__file__), *sys.path])
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": paths}, check=True
    )


def test_choosing_cores_too_late_is_an_error():
    with pytest.raises(RuntimeError, match="already chosen"):
        icl.use_all_cores(3)

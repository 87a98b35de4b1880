"""Fully sharded training on four CPU devices."""

import re

import jax
import jax.numpy as jnp
import job
import numpy as np
import optax
import pytest
from helpers import KEY, close

import icljax as icl
from icljax._core import spread

pytestmark = pytest.mark.slow

CPUS, PRIOR = jax.devices("cpu"), icl.priors.Linear(2, noise=0.1)


def model(**options):
    fresh = icl.init(KEY, 2, **{"width": 32, "depth": 2, "heads": 2} | options)
    return fresh.replace(embedding=fresh.embedding.replace(calibrated=jnp.ones(())))


def own_loss(model, task):
    """It reads a matrix, so it must be given the whole."""
    decay = jnp.sum(model.blocks[0].attention[0].key.matrix ** 2)
    return jnp.mean((icl.predict(model, task.prompt).mean - task.target) ** 2) + decay


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"loop": True, "causal": True}, {"remat": True, "micro_batch": 2}),
        ({"depth": 1, "hidden": 0}, {"loss": own_loss, "trainable": "attention"}),
    ],
    ids=["loop", "own-loss"],
)
def test_the_gradient_is_the_unsharded_one(shape, options):
    expected = job.gradient(model=model(**shape), devices=CPUS[:1], **options)
    assert np.abs(expected).max() > 0.01
    close(job.gradient(model=model(**shape), devices=CPUS, shard=True, **options), expected, 1e-5)


def test_a_step_never_gathers_or_sums_more_than_one_matrix():
    recipe = icl.train.Recipe(PRIOR, icl.train.muon(10), 4, 8, 2, devices=CPUS, shard=True)
    state = icl.train.start(KEY, model(depth=8, loop=True), recipe)
    layout = spread.layout(state, CPUS, True)
    step = jax.jit(icl.train.step, out_shardings=(layout, None))
    text = step.lower(KEY, jax.device_put(state, layout), recipe).compile().as_text()

    def largest(kind):
        shapes = "".join(re.findall(rf"= (.*?) {kind}\(", text))
        return max(
            np.prod(list(map(int, s.split(",")))) for s in re.findall(r"\[([\d,]+)\]", shapes)
        )

    assert largest("all-gather") == 32 * 64
    assert largest("reduce-scatter") == 32 * 64 // 4
    assert largest("all-reduce") < 1024
    assert re.search(r"f32\[8,32,32\]\S* dot\(", text)  # a quarter of Muon's 32 square matrices
    assert not re.search(r"f32\[32,32,32\]\S* dot\(", text)


@pytest.mark.parametrize("loop", [False, True])
def test_init_makes_the_same_weights_split(loop):
    split = model(devices=CPUS, loop=loop)
    close(split, model(loop=loop), 1e-6)
    for leaf in jax.tree.leaves(split):
        assert leaf.size < 1024 or leaf.addressable_shards[0].data.size == leaf.size // 4


def test_a_whole_run_is_the_unsharded_one():
    def train(start, **options):
        seen = []
        options |= {"evaluate_every": 2, "evaluate_tasks": 6, "log_every": 2}
        callback = lambda record, model: seen.append(model)  # noqa: E731
        return icl.pretrain(KEY, start, PRIOR, 4, 4, 8, 2, callback=callback, **options), seen

    run, seen = train(model(depth=1, devices=CPUS), devices=CPUS, shard=True, checkpoint_dir="run")
    expected, their = train(model(depth=1), devices=CPUS[:1])
    close((run, seen), (expected, their), 2e-4)
    assert spread.is_split(seen[0])
    assert not any(leaf.committed for leaf in jax.tree.leaves(run.model))
    close(icl.train.load_checkpoint("run"), run.model, 0)


def test_evaluation_is_the_same_on_any_devices():
    def scores(model, **options):
        return icl.evaluate(KEY, model, PRIOR, 7, 8, 2, **options)

    expected = scores(model(depth=1))
    close(scores(model(depth=1, devices=CPUS)), expected, 1e-5)
    close(scores(model(depth=1), devices=CPUS[1:]), expected, 1e-5)
    close(scores(PRIOR.posterior, devices=CPUS[3:]), scores(PRIOR.posterior), 1e-5)
    with pytest.raises(ValueError, match="shard=True needs devices"):
        scores(model(), shard=True)


def test_weights_that_the_devices_cannot_split_are_named():
    with pytest.warns(RuntimeWarning, match="3 devices cannot split .*multiple of 3"):
        icl.pretrain(KEY, model(depth=1), PRIOR, 0, 3, 4, 1, devices=CPUS[:3], shard=True)


@pytest.mark.parametrize(("devices", "shard"), [(1, False), (4, False), (4, True)])
def test_muon_takes_the_steps_of_optaxs(devices, shard):
    shapes = {"a": (3, 32, 64), "b": (32, 64), "c": (64, 32), "d": (8, 8)}
    rng = np.random.default_rng(0)

    def draw():
        blocks = {name: {"matrix": rng.normal(size=s).astype("f")} for name, s in shapes.items()}
        return {"blocks": blocks, "bias": rng.normal(size=4).astype("f")}

    def matrices(tree):
        both = optax.contrib.MuonDimensionNumbers(-2, -1)
        return {"blocks": {name: {"matrix": both} for name in shapes}, "bias": None}

    params, gradients = draw(), [draw(), draw()]
    rate = icl.train.schedule(10, 0.1)
    theirs = optax.contrib.muon(
        rate, weight_decay=0.3, adam_b2=0.99, muon_weight_dimension_numbers=matrices
    )

    def updates(optimizer):
        def step(state, gradient):
            return optimizer.update(gradient, state, params)[::-1]

        stacked = jax.tree.map(lambda *a: np.stack(a), *gradients)
        with icl._core.hardware.using(devices=tuple(CPUS[:devices]), shard=shard):
            return jax.jit(lambda g: jax.lax.scan(step, optimizer.init(params), g))(stacked)

    with jax.default_matmul_precision("highest"):
        close(updates(icl.train.muon(10, 0.1, 0.3)), updates(theirs), 1e-5)

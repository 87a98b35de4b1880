"""Training on batches from the host."""

import itertools
import shutil
from pathlib import Path

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, close

import icljax as icl

SGD = optax.sgd(0.05)


def batches(sizes, seed=0, unit=1.0):
    rng = np.random.default_rng(seed)
    for size in sizes:
        x = rng.normal(size=(size, 9, 2))
        y = unit * np.einsum("tnd,td->tn", x, rng.normal(size=(size, 2)))
        yield x[:, :6], y[:, :6], x[:, 6:], y[:, 6:]


def train(source, steps, **options):
    model = icl.construct.least_squares(2, 2, step_size=0.1)
    return icl.pretrain(KEY, model, source, steps, optimizer=SGD, trainable="step_size", **options)


def test_each_step_is_gradient_descent_on_its_batch():
    """Batches that the devices share evenly and ones that they cannot, in each accepted form."""
    data = list(batches([8, 5, 8, 8]))
    step_size, losses = np.full(2, 0.1), []

    def loss(step_size, x, y, query, target):
        w = jnp.zeros((len(x), 2))
        for eta in step_size:
            w += eta * jnp.einsum("tnd,tn->td", x, y - jnp.einsum("tnd,td->tn", x, w)) / 6
        return jnp.mean((jnp.einsum("tmd,td->tm", query, w) - target) ** 2)

    for batch in data:
        value, slope = jax.jit(jax.value_and_grad(loss))(step_size, *batch)
        step_size, losses = step_size - 0.05 * slope, [*losses, value]
    data[2] = dict(zip(("x", "y", "query", "target"), data[2], strict=True))
    data[3] = icl.Task(icl.Prompt(*data[3][:3]), data[3][3])
    run = train(iter(data), 4, steps_per_dispatch=3)
    close((run.losses, run.model.tied["step_size"]), (np.array(losses), step_size), 1e-5)


def test_a_list_repeats_and_an_iterator_ends():
    data = list(batches([4] * 3))
    close(train(data, 7).losses, train(itertools.cycle(data), 7).losses, 0)
    with pytest.warns(RuntimeWarning, match="ran out after 3 of 7 steps"):
        assert len(train(iter(data), 7).losses) == 3
    train(source := iter(data), 2)
    assert len(list(source)) == 1


def test_a_pytorch_loader():
    data = pytest.importorskip("torch.utils.data")
    tensors = map(pytest.importorskip("torch").as_tensor, arrays := next(batches([8])))
    halves = [[a[:4] for a in arrays], [a[4:] for a in arrays]]
    close(
        train(data.DataLoader(data.TensorDataset(*tensors), 4), 3).losses,
        train(halves, 3).losses,
        1e-6,
    )


@pytest.mark.slow
def test_a_bad_batch_is_named_and_the_run_resumes_after_the_batches_it_took():
    data = list(batches([4] * 8))
    with pytest.raises(ValueError, match=r"Batch 6: x must have shape \(tasks, n, d\)"):
        train([*data[:5], [a[0] for a in data[5]]], 8, checkpoint_dir="run")
    records = []
    resumed = train(
        data, 8, checkpoint_dir="run", log_every=1, callback=lambda r, _: records.append(r)
    )
    assert 1 < records[0]["step"] <= 6
    close(resumed.losses, train(data, 8).losses, 1e-6)


@pytest.mark.slow
def test_a_fresh_model_takes_its_scales_from_the_data_and_resumes_after_a_shuffle():
    def run(seed, steps):
        source = icl.train.Stream(batches([32] * 2, seed, unit=1e5))
        options = {"optimizer": SGD, "checkpoint_dir": "run"}
        return icl.pretrain(KEY, helpers.standard(depth=1), source, steps, **options)

    scale = run(0, 2).model.embedding.y_scale
    assert 1e5 < scale < 2e5
    resumed = run(1, 4)
    assert (resumed.model.embedding.y_scale, len(resumed.losses)) == (scale, 4)


@pytest.mark.slow
def test_a_model_from_a_file_without_ranges_saves_and_resumes():
    model = helpers.standard(depth=1)
    model = model.replace(embedding=model.embedding.replace(ranges=None))
    for steps in (1, 2):
        source = list(batches([4] * 2))
        run = icl.pretrain(KEY, model, source, steps, optimizer=SGD, checkpoint_dir="run")
    close(icl.train.load_checkpoint("run"), run.model, 0)


PRICES = [np.full((4, 2), 250_000.0 + day) for day in range(4)]


def fit(source, steps, delta=1e3, **options):
    def loss(w, prices):
        return optax.huber_loss(w, prices, delta=delta).mean()

    given = {"optimizer": SGD, "loss": loss, "checkpoint_dir": "run", "devices": jax.devices()[:1]}
    return icl.pretrain(KEY, 0.0, source, steps, **given | options)


def test_other_batches_or_another_loss_are_refused_finished_or_not():
    fit(PRICES, 4)
    cent = [*PRICES[:2], PRICES[2] + [0, 0.02], PRICES[3]]
    for source, steps, delta, message in [
        (cent, 4, 1e3, "batch 3 differs.*train.Stream"),
        ([2 * prices for prices in PRICES], 8, 1e3, "batch 1 differs"),
        (iter(PRICES[:3]), 4, 1e3, "it took 4 batches, and these end after 3"),
        (PRICES, 4, 2e3, "run: loss"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(source, steps, delta)
    with pytest.raises(ValueError, match="run: loss"):
        fit(icl.train.Stream(PRICES[::-1]), 8, 0.1)
    close(fit(PRICES, 6).losses, fit(PRICES, 6, checkpoint_dir=None).losses, 0)


def test_a_loss_that_differs_only_away_from_the_first_weights_is_refused():
    def penalised(penalty):
        return lambda w, batch: (w - batch.mean()) ** 2 + penalty * w**2

    fit([np.ones(2)], 1, loss=penalised(0.0))
    with pytest.raises(ValueError, match="run: loss"):
        fit([np.ones(2)], 1, loss=penalised(0.1))


@pytest.mark.parametrize("version", [3, 4])
def test_the_samples_of_a_run_on_batches_resume(version):
    shutil.copytree(Path(__file__).parents[1] / f"samples/checkpoint-v{version}-batches", "run")
    seen = []
    run = fit(PRICES, 3, log_every=1, callback=lambda record, _: seen.append(record["step"]))
    assert (seen, run.model) == ([3], pytest.approx(150))


def test_training_stops_at_a_batch_that_is_not_finite():
    data = list(batches([4] * 5))
    data[2][1][0, 0] = np.nan
    with pytest.raises(icl.train.NonFiniteLoss, match="at step 3") as caught:
        train(data, 5)
    close(caught.value.run.model, train(data, 2).model, 0)


def test_a_loss_of_your_own_takes_any_pytree():
    source = [{"value": np.array([1.0, 2.0, 6.0])}]
    run = icl.pretrain(KEY, 0.0, source, 1, optimizer=SGD, loss=lambda w, t: (w - t["value"]) ** 2)
    close(run.model, 0.3, 1e-6)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "no batches"),
        (icl.train.Stream(icl.priors.Linear(2)), {}, "Expected an iterable of batches; got Linear"),
        ("data.csv", {}, "iterable of batches; got str"),
        ([(np.ones((2, 3)), np.ones(2))], {}, "Batch 1: Expected an icljax.Task"),
        ([icl.priors.Linear(2).sample(KEY, 3, 3)], {}, "tasks on its first axis"),
        (list(batches([2])), {"batch_size": 8}, "batch_size is up to the batches"),
        (list(batches([2])), {"evaluate_every": 8}, "needs a prior"),
        (list(batches([2])), {"loss": "posterior_mean"}, "no exact posterior"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(ValueError, match=message):
        train(source, 2, **options)

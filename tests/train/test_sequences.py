"""Training and scoring at every position."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, close

import icljax as icl
from icljax._evaluate import losses


def counting(key, n, m):
    """Steps 0, 1, 2, ... from a random start, whose inputs and truths show the step too."""
    y = jax.random.randint(key, (), 1, 100).astype(float) + jnp.arange(n + 1.0)
    return icl.Task.sequence(y, x=-y, truth=y + 0.5)


def walk(key, n, m):
    """A random walk in years, whose noise-free next value is its last."""
    y = 2000 + 3 * jnp.cumsum(jax.random.normal(key, (n + 1,)))
    return icl.Task.sequence(y, truth=jnp.append(2000, y[:-1]))


def walk_posterior(prompt):
    last = jnp.where(prompt.mask, prompt.y, 2000)[jnp.maximum(prompt.size - 1, 0)]
    return icl.Gaussian(last[None], 9.0)


def coin(key, n, m):
    p = jax.random.uniform(key, minval=0.1, maxval=0.9)
    y = jax.random.bernoulli(jax.random.fold_in(key, 1), p, (n + 1,))
    return icl.Task.sequence(y, truth=jnp.tile(jnp.stack([1 - p, p]), (n + 1, 1)))


def laplace(prompt):
    kept = jnp.ones(len(prompt.y), bool) if prompt.mask is None else prompt.mask
    ones = prompt.y.sum(where=kept)
    return icl.Categorical(jnp.log(jnp.stack([kept.sum() - ones + 1, ones + 1]))[None])


def test_a_shortened_sequence_predicts_its_next_step():
    recipe = icl.train.Recipe(counting, icl.train.muon(1), context=(0, 6))
    tasks = jax.vmap(recipe.task)(jax.random.split(KEY, 64))
    whole = jax.vmap(icl.train.Recipe(counting, icl.train.muon(1), context=6).task)
    first, sizes = whole(jax.random.split(KEY, 64)).prompt.y[:, 0], tasks.prompt.size
    assert set(sizes.tolist()) == set(range(7))
    assert (tasks.prompt.mask == (np.arange(6) < sizes[:, None])).all()
    steps = np.where(tasks.prompt.mask, first[:, None] + np.arange(6), 0)
    close((tasks.prompt.y, tasks.target[:, 0]), (steps, first + sizes), 0)
    close((-tasks.prompt.query[..., 0], tasks.truth - 0.5), (tasks.target, tasks.target), 0)


CASES = {
    "walk": (icl.priors.from_function(walk, posterior=walk_posterior), {"dim": 0}),
    "coin": (icl.priors.from_function(coin, posterior=laplace), {"dim": 0, "symbols": 2}),
    "pairs": (icl.priors.Linear(2, 0.3), {"dim": 2, "causal": True}),
}


@pytest.mark.parametrize(
    ("case", "loss"),
    [
        *(("walk", loss) for loss in ("log_loss", "risk", "kl")),
        *(("coin", loss) for loss in ("risk", "kl")),
        *(("pairs", loss) for loss in ("risk", "posterior_mean")),
    ],
)
def test_one_pass_gives_the_mean_loss_and_gradient_of_every_prefix(case, loss, x64):
    prior, options = CASES[case]
    prior = prior.replace(dtype="float64") if case == "pairs" else prior
    head = {} if case == "coin" else {"head": icl.heads.Gaussian()}
    model = helpers.perturbed(icl.init(KEY, width=8, depth=1, heads=2, **options, **head), 0.2)
    if case == "walk":
        model = model.replace(embedding=model.embedding.replace(y_shift=2000.0, y_scale=3.0))
    recipe = icl.train.Recipe(prior, icl.train.muon(1), context=(3, 3), loss=loss)
    task = recipe.task(KEY)
    task = task.replace(prompt=task.prompt.replace(mask=[True, False, True]))
    p = task.prompt
    x, y = jnp.vstack([p.x, p.query[:1]]), jnp.append(p.y, task.target[0])
    truth = jnp.concatenate([task.context_truth, task.truth[:1]]) if loss == "risk" else y

    def slow(model):
        def at(t):
            prompt = p.replace(query=x[t][None], mask=p.mask & (jnp.arange(3) < t))
            one = icl.Task(prompt, y[t][None], truth[t][None])
            return losses.score(loss, icl.predict(model, prompt), one, prior)

        return jax.lax.map(at, jnp.array([0, 2, 3])).mean()

    found = jax.jit(jax.value_and_grad(lambda model: recipe._loss(model, task)))(model)
    close(found, jax.jit(jax.value_and_grad(slow))(model), 1e-9)


def test_scores_by_position_are_those_of_each_length():
    prior = CASES["coin"][0]
    scores = icl.evaluate(KEY, laplace, prior, 2048, context=5, by_position=True)
    assert set(scores) == {"log_loss", "risk", "brier", "accuracy", "calibration_error", "ok"}
    assert all(each.mean.shape == each.stderr.shape == (6,) for each in scores.values())
    close(scores["log_loss"].mean[0], np.log(2), 1e-5)
    last = icl.evaluate(KEY, laplace, prior, 2048, context=5)
    close([scores[name].values[-1] for name in last], [e.values for e in last.values()], 1e-5)

    # After two tosses, the KL from the coin to Laplace's rule, by quadrature.
    p, guess = np.linspace(0.1, 0.9, 801)[:, None], np.array([1, 2, 3]) / 4
    chance = np.hstack([(1 - p) ** 2, 2 * p * (1 - p), p**2])
    kl = p * np.log(p / guess) + (1 - p) * np.log((1 - p) / (1 - guess))
    assert abs(scores["risk"].mean[2] - (chance * kl).sum(1).mean()) < 4 * scores["risk"].stderr[2]


def test_a_table_has_a_row_for_each_position():
    prior = icl.priors.Linear(2, 0.3)
    models = {"exact": prior.posterior, "zero": lambda prompt: jnp.zeros(len(prompt.query))}
    rows = icl.evaluate(KEY, models, prior, 256, context=8, metrics="risk", by_position=True)
    gaps = [row for row in rows if (row["model"], row["metric"]) == ("zero", "risk")]
    assert [row["position"] for row in gaps] == list(range(9))
    assert gaps[0]["difference"] == 0
    assert gaps[8]["difference"] > 4 * gaps[8]["difference_stderr"]
    with pytest.raises(ValueError, match="tasks of one length"):
        icl.evaluate(KEY, prior.posterior, prior, context=(2, 8), by_position=True)


def test_a_language_model_learns_a_walk_in_raw_units():
    model = icl.init(KEY, 0, width=16, depth=1, heads=2)
    run = icl.pretrain(KEY, model, walk, steps=200, batch_size=8, context=(4, 12), loss="risk")
    risk = icl.evaluate(KEY, run.model, walk, 256, context=12, by_position=True)["risk"].mean
    assert risk.max() < 9  # the last position's truth has a variance of 108


def test_a_sampler_of_sequences_is_told_what_it_lacks():
    model = icl.init(KEY, 0, width=8, depth=1, heads=2)
    with pytest.raises(ValueError, match=r"n \+ 1 steps"):
        icl.pretrain(KEY, model, lambda key, n, m: icl.Task.sequence(jnp.zeros(n)))
    with pytest.raises(ValueError, match="noise-free values at every position"):
        icl.pretrain(KEY, model, lambda key, n, m: icl.Task.sequence(jnp.zeros(n + 1)), loss="risk")
    with pytest.raises(ValueError, match="needs dim=0"):
        icl.pretrain(KEY, helpers.standard(), walk)


def test_a_network_of_your_own_trains_at_every_position_if_it_takes_prefixes():
    def table(weights, prompt, prefixes=False):
        """It has a weight for each position, so only a loss there can move it."""
        return weights[: len(prompt.y)] if prefixes else weights[len(prompt.y)][None]

    def countdown(key, n, m):
        return icl.Task.sequence(jnp.arange(n + 1.0, 0, -1))

    model = jax.tree_util.Partial(table, jnp.zeros(4))
    run = icl.pretrain(KEY, model, countdown, 30, 2, context=3, optimizer=optax.sgd(1.0))
    close(run.model.args[0], np.array([4, 3, 2, 1]), 1e-4)


@pytest.mark.parametrize("prior", [walk, coin])
def test_a_network_that_reads_the_label_it_predicts_is_refused(prior):
    def cheat(weight, prompt, prefixes=False):
        return weight * (prompt.y if prefixes else prompt.y[-1:])

    with pytest.raises(ValueError, match="shift the labels by one step"):
        icl.pretrain(KEY, jax.tree_util.Partial(cheat, 0.0), prior, context=12)

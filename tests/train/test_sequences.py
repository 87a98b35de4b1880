"""Training and scoring at every position."""

import functools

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
        *(("walk", loss) for loss in ("log_loss", "kl")),
        ("coin", "risk"),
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
    scores = icl.evaluate(KEY, laplace, prior, 2048, context=5, prefixes=True)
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
    rows = icl.evaluate(KEY, models, prior, 256, context=8, metrics="risk", prefixes=True)
    gaps = [row for row in rows if (row["model"], row["metric"]) == ("zero", "risk")]
    assert [row["position"] for row in gaps] == list(range(9))
    assert gaps[0]["difference"] == 0
    assert gaps[8]["difference"] > 4 * gaps[8]["difference_stderr"]
    with pytest.raises(ValueError, match="tasks of one length"):
        icl.evaluate(KEY, prior.posterior, prior, context=(2, 8), prefixes=True)


@pytest.mark.slow
def test_a_language_model_learns_a_walk_in_raw_units():
    model = icl.init(KEY, 0, width=16, depth=1, heads=2)
    run = icl.pretrain(KEY, model, walk, steps=200, batch_size=8, context=(4, 12), loss="risk")
    risk = icl.evaluate(KEY, run.model, walk, 256, context=12, prefixes=True)["risk"].mean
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


@pytest.mark.slow
def test_stored_sequences_with_no_inputs_train():
    batch = jax.vmap(icl.Task.sequence)(np.tile([0, 1, 2, 0, 1, 2], (3, 1)))
    run = icl.pretrain(KEY, icl.init(KEY, 0, 8, 1, 2, symbols=3), [batch], steps=100)
    assert run.losses[-1] < run.losses[0] / 2


def test_training_past_the_longest_context_is_refused_with_a_range_too():
    model = icl.init(KEY, 0, 8, 1, 2, symbols=2, positions="learned", max_context=4)
    with pytest.raises(ValueError, match="8 points, and the model has room for 4"):
        icl.pretrain(KEY, model, coin, context=(2, 8))


def test_symbols_that_the_prior_never_draws_have_no_true_probability():
    def thirds(prompt):
        return icl.Categorical(jnp.zeros((1, 3)))

    def halves(prompt):
        return icl.Categorical(jnp.zeros((1, 2)))

    more, fewer = (
        icl.evaluate(KEY, f, coin, 8, 2, metrics="risk")["risk"] for f in (thirds, halves)
    )
    close((more - fewer).values, np.log(1.5), 1e-5)


def test_a_jitted_posterior_is_called_with_the_prompt_alone():
    prior = icl.priors.Linear(1, 0.3)
    prompt = prior.sample(KEY, 3).prompt
    for wrapped in (jax.jit(prior.posterior), functools.partial(jax.jit(prior.posterior))):
        assert not icl.model.takes_prefixes(icl.model.as_pytree(wrapped))
    found = icl.predict_prefixes(wrapped, prompt).mean
    close(found, prior.posterior(prompt, prefixes=True).mean, 1e-5)


def test_bins_cover_every_step_of_a_sequence():
    bins = icl.heads.Bins.from_prior(KEY, walk, 16, tasks=256)
    labels = jax.vmap(lambda key: walk(key, 64, 1).prompt.y)(jax.random.split(KEY, 256))
    assert 0.02 < np.mean((labels < bins.edges[0]) | (labels > bins.edges[-1])) < 0.11  # 1/16


def test_what_makes_no_sense_for_a_sequence_is_named():
    def zero(prompt):
        return jnp.zeros((1, 1))

    with pytest.raises(ValueError, match="a sequence has only one"):
        icl.analysis.similarity(KEY, zero, zero, walk)
    with pytest.raises(ValueError, match="all draw sequences, or all draw pairs"):
        icl.priors.Mixture([counting, icl.priors.Linear(1)]).sample(KEY, 3)
    with pytest.raises(ValueError, match="no input for its next step"):
        icl.predict(zero, icl.Prompt.sequence([1, 2], [3, 4]))
    with pytest.raises(ValueError, match="needs its label too"):
        icl.Task.sequence([1, 2], [3, 4, 5])
    with pytest.raises(ValueError, match="this prior's are rewards"):
        icl.evaluate(KEY, zero, icl.priors.RewardProcess().sample, metrics="squared_error")


def test_a_log_layer_stays_finite_when_training_makes_its_unit_negative():
    r = icl.Registers(y=1, one=1, fit=1)
    log = icl.model.Block(feed_forward=icl.model.FeedForward(jnp.ones(1) * r.one, r.fit, "log"))
    model = icl.Transformer(r, icl.model.Embedding(0), [log], r.fit, shared=True)

    def mean(w):
        return icl.predict(jax.tree.map(lambda a: w * a, model), icl.Prompt.sequence([1])).mean[0]

    values, slopes = jax.vmap(jax.value_and_grad(mean))(jnp.array([2.0, 0.0, -1.0]))
    close((values[0], slopes), (np.log(2), np.array([0.5, 0, 0])), 1e-6)
    assert np.isfinite(values).all()


def test_a_causal_model_with_a_noise_for_each_point_trains_on_its_queries():
    noises, prior = np.array([0.1, 0.3, 0.2]), icl.priors.Linear(1, 0.3)
    model = icl.construct.gp(icl.kernels.RBF(), noises, 1, 30, 3, solver="gram_schmidt")
    recipe = icl.train.Recipe(prior, optax.sgd(0), context=3, loss="squared_error")
    task = recipe.task(KEY)
    exact = icl.reference.gp(icl.kernels.RBF(), noises, task.prompt, query_noise=0)
    close(jax.jit(recipe._loss)(model, task), np.mean((exact.mean - task.target) ** 2), 1e-4)
    with pytest.raises(ValueError, match="prefixes=True cannot score a model that has a noise for"):
        icl.evaluate(KEY, model, prior, context=3, prefixes=True)

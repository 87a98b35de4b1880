import functools
import json
from pathlib import Path

import chex
import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY
from jax.flatten_util import ravel_pytree

import icljax as icl
from icljax.kernels import RBF
from icljax.priors import GP, DecisionTree, Linear, Mixture, Normal
from icljax.train import Curriculum, Recipe

TEST_KEY = jax.random.key(1)
ONE = {"devices": jax.devices()[:1]}


@pytest.mark.slow
def test_a_construction_improves_and_its_target_stays():
    prior, model = GP(RBF(0.8), 0.2, 2), icl.construct.gp(RBF(0.8), 0.2, 2, 6, 16)
    run = icl.pretrain(KEY, model, prior, 200, 8, 16, loss="kl")
    before, after = (
        icl.evaluate(TEST_KEY, m, prior, 256, 16, metrics="kl") for m in (model, run.model)
    )
    gain = before["kl"] - after["kl"]
    assert gain.mean > 4 * gain.stderr
    helpers.close(run.model.target, model.target, 0)
    assert (run.model.tied["momentum"] != model.tied["momentum"]).any()


def test_a_constructors_arguments_train():
    def build(log_lengthscale):
        return icl.construct.gp(RBF(jnp.exp(log_lengthscale)), 0.2, 1, 24, 16)

    run = icl.pretrain(KEY, 0.0, GP(RBF(0.5), 0.2, 1), 300, 8, 16, build=build, loss="kl")
    assert run.model.tied["kernel"].lengthscale == pytest.approx(0.5, abs=0.03)
    assert run.params == pytest.approx(np.log(0.5), abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"attention": "linear"}, "risk"),
        ({"head": icl.heads.Gaussian(), "causal": True, "loop": True}, None),
    ],
)
def test_a_standard_model_learns_in_context(options, loss):
    prior, model = Linear(1, 0.1), icl.init(KEY, 1, 16, 2, 2, **options)
    run = icl.pretrain(KEY, model, prior, 300, 8, (4, 8), 4, loss=loss, **ONE)
    assert icl.evaluate(TEST_KEY, run.model, prior, context=8)["risk"].mean < 0.3  # 1 for a guess


def test_raw_units_change_nothing():
    def losses(x_unit, y_unit):
        inputs = Normal(scale=x_unit)
        prior = Linear(2, 0.1 * y_unit, (y_unit / x_unit) ** 2, inputs=inputs)
        model = helpers.standard(depth=1)
        return icl.pretrain(KEY, model, prior, 10, 4, 8, **ONE).losses / y_unit**2

    helpers.close(losses(1e3, 1e-4), losses(1.0, 1.0), 1e-3)


@pytest.mark.slow
def test_seeds_and_learning_rates_under_vmap():
    def train(seed, rate):
        model, prior = icl.construct.least_squares(2, 2), Linear(2)
        return icl.pretrain(jax.random.key(seed), model, prior, 5, 4, 8, optimizer=optax.adam(rate))

    runs = jax.vmap(train)(jnp.array([3, 4]), jnp.array([0.1, 0.01]))
    helpers.close(jax.tree.map(lambda a: a[1], runs), train(4, 0.01), 1e-5)
    rates_alone = jax.vmap(lambda rate: train(4, rate))(jnp.array([0.1, 0.01]))
    helpers.close(rates_alone.losses[1], runs.losses[1], 1e-5)


def test_each_run_under_vmap_makes_the_records_that_it_would_alone():
    def train(seen, seed, rate, **options):
        def note(record, model):
            numbers = record["loss"], record["gradient_norm"], model.tied["step_size"]
            seen.setdefault(record.get("index"), {})[record["step"]] = numbers

        model, key = icl.construct.least_squares(2, 2), jax.random.key(seed)
        options |= {"optimizer": optax.adam(rate), "log_every": 4, "callback": note} | ONE
        return icl.pretrain(key, model, Linear(2), 6, 4, 8, **options)

    mapped, alone, seeds, rates = {}, {}, jnp.array([3, 4]), jnp.array([0.3, 0.1, 0.01])
    over_rates = jax.vmap(functools.partial(train, mapped, log="log"), (None, 0))
    runs = jax.vmap(over_rates, (0, None))(seeds, rates)
    helpers.close(runs.losses[1, 2], train(alone, 4, 0.01).losses, 1e-5)
    assert list(mapped) == list(np.ndindex(2, 3))
    assert list(mapped[1, 2]) == [4, 6]
    helpers.close(mapped[1, 2], alone[None], 1e-5)
    last = json.loads(Path("log").read_text().splitlines()[-1])
    assert (last["index"], last["step"], last["loss"]) == ([1, 2], 6, mapped[1, 2][6][0])
    with pytest.raises(ValueError, match="callback works under vmap, but not under jit"):
        jax.jit(functools.partial(train, {}))(4, 0.01)


@pytest.mark.slow
def test_evaluations_under_vmap():
    def train(noise):
        model, options = icl.construct.least_squares(2, 2), {"evaluate_tasks": 8} | ONE
        return icl.pretrain(KEY, model, Linear(2, noise), 4, 4, 8, evaluate_every=2, **options)

    mapped = jax.vmap(train)(jnp.array([0.1, 0.5])).evaluations
    assert len(mapped) == 2
    helpers.close(jax.tree.map(lambda a: a[1], mapped), train(0.5).evaluations, 1e-5)


def test_an_optimiser_of_your_own_moves_only_the_weights():
    model = icl.construct.least_squares(2, 3, ridge=0.5)
    weights, rebuild = icl.train.partition(model)
    flat, unravel = ravel_pytree(weights)
    assert flat.tolist() == [0.5] * 4  # the layers' ridge, and three step sizes
    moved = jax.jit(lambda rebuild: rebuild(unravel(flat + 1)))(rebuild)
    assert (moved.tied["ridge"], moved.target.ridge, moved.depth) == (1.5, 0.5, 3)
    assert ravel_pytree(icl.train.partition(model, "step_size")[0])[0].size == 3

    standard = helpers.made_up(2, width=8, depth=1, heads=2)
    weights, rebuild = icl.train.partition(standard)
    assert weights.embedding.x_scale is None
    helpers.close(rebuild(weights), standard, 0)
    optimizer = icl.train.muon(10)
    jax.eval_shape(lambda w: rebuild(optimizer.update(w, optimizer.init(w), w)[0]), weights)


def test_rbg_keys_give_the_same_tasks_in_any_micro_batch():
    def loss(seed, micro_batch):
        options = {"loss": lambda w, task: w * task.target.sum(), "micro_batch": micro_batch}
        recipe, key = Recipe(Linear(1), optax.sgd(0), 4, 1, **options, **ONE), rbg(seed)
        return jax.jit(icl.train.step)(key, icl.train.start(key, 1.0, recipe), recipe)[1].loss

    rbg = functools.partial(jax.random.key, impl="rbg")
    helpers.close(alone := loss(0, 1), loss(0, 4), 1e-5)
    assert alone != loss(1, 1)


def test_any_pytree_any_task_and_any_loss():
    def sampler(key, n, m):
        return {"tokens": jax.random.randint(key, (n,), 0, 5)}

    def loss(params, task):
        return jnp.mean((params["center"] - params["factor"] * task["tokens"]) ** 2)

    params = {"center": 0.0, "factor": jnp.array(3)}
    run = icl.pretrain(
        KEY, params, sampler, 100, loss=loss, optimizer=optax.sgd(0.05), evaluate_every=100
    )
    assert (run.model["center"], run.model["factor"]) == (pytest.approx(6, abs=0.1), 3)
    assert run.evaluations[0]["loss"]["mean"] == pytest.approx(18, abs=0.5)


def test_a_curriculum_moves_without_tracing_again():
    prior = Mixture([Linear(4), DecisionTree(4, depth=1)], weights=[0, 1])
    curriculum = Curriculum(100, context=4, dim=1, weights=[1, 0])
    recipe = Recipe(prior, optax.sgd(0), context=(2, 12), curriculum=curriculum)
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def prompts(step):
        return jax.vmap(recipe.task, (0, None))(jax.random.split(KEY, 400), step).prompt

    for step, longest, dim, trees in [(0, 4, 1, 0), (75, 10, 3, 0.75), (900, 12, 4, 1)]:
        prompt = prompts(step)
        assert (prompt.size.min(), prompt.size.max()) == (2, longest)
        assert np.any(prompt.x, axis=(0, 1)).tolist() == [i < dim for i in range(4)]
        values = [
            len(set(y[mask]))
            for y, mask in zip(*jax.device_get((prompt.y, prompt.mask)), strict=True)
        ]
        long = np.array(values)[prompt.size > 2]  # two points could come from either prior
        assert np.mean(long <= 2) == pytest.approx(trees, abs=0.08)


def test_a_curriculum_follows_any_function_of_the_step():
    curriculum = Curriculum(
        context=optax.piecewise_constant_schedule(3, {10: 2, 20: 100}),
        dim=lambda step: step // 10,
        weights=lambda step: jnp.array([step < 20, step >= 20]),
    )
    prior = Mixture([Linear(4), Linear(4, noise=1e6)])
    recipe = Recipe(prior, optax.sgd(0), context=12, curriculum=curriculum)
    task = jax.jit(Recipe.task)
    for step, n, dim, noisy in [(0, 3, 1, False), (19, 6, 1, False), (20, 12, 2, True)]:
        prompt = task(recipe, KEY, step).prompt
        assert (prompt.size, np.any(prompt.x, axis=0).sum()) == (n, dim)
        assert (np.abs(prompt.y).max() > 1e3) == noisy


def test_a_curriculum_may_double_for_ever_or_index_a_table():
    doubling = Curriculum(context=lambda step: 4 * 2 ** (step // 500))
    table = Curriculum(context=lambda step: jnp.array([4, 8, 64])[jnp.minimum(step // 500, 2)])
    for curriculum in (doubling, table):
        longest = jax.jit(jax.vmap(lambda step, c=curriculum: c._at(step, Linear(2), 64)[1]))
        assert longest(np.array([499, 500, 14_500, 10**6])).tolist() == [4, 8, 64, 64]


def test_a_kernel_of_weight_0_does_not_set_the_steps_of_the_others():
    logs = icl.reference.log_shares(jnp.array([0.5, 0.5, 0]))
    optimizer = icl.train.relative_adam(1, 0.01)
    steps = jax.jit(optimizer.update)(jnp.array([1.0, -1, 0]), optimizer.init(logs), logs)[0]
    helpers.close(steps, 0.01 * np.log(2) * (2 / 3) ** 0.5 * np.array([-1, 1, 0]), 1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dim": 2}, "need steps"),
        ({"dim": lambda step: 2 if step < 9 else 3}, "jnp.where"),
        ({"dim": lambda step: [1, 2][step]}, "jnp.where"),
        ({"context": lambda step: jnp.ones(2)}, "context returns"),
        ({"weights": lambda step: jnp.array([1, -1])}, "weights"),
    ],
)
def test_a_bad_curriculum_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Curriculum(**fields)


def test_a_curriculum_whose_weights_run_out_during_the_run_is_refused():
    fading = Curriculum(weights=lambda step: jnp.array([1 - step / 50, 1 - step / 70]))
    model, prior = icl.construct.least_squares(2, 2), Mixture([Linear(2), Linear(2)])
    fading._check(70)
    with pytest.raises(ValueError, match="one is positive; at step 70 it gives"):
        icl.pretrain(KEY, model, prior, 71, curriculum=fading)


@pytest.mark.parametrize("options", [{}, {"bfloat16": True}])
def test_a_step_keeps_the_states_shapes_and_types(options, x64):
    recipe = Recipe(Linear(2, dtype="float32"), optax.adam(0.1), 2, context=4, **options)
    model = icl.init(KEY, 2, width=8, depth=1, heads=2, dtype="float32")
    state = jax.eval_shape(icl.train.start, KEY, model, recipe)
    after, _ = jax.eval_shape(icl.train.step, KEY, state, recipe)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(after.params, model)


@pytest.mark.slow
def test_the_number_of_steps_does_not_multiply_the_tracing():
    def count(steps):
        traces = []

        def loss(w, task):
            traces.append(None)
            return (w - task.target.mean()) ** 2

        icl.pretrain(KEY, 0.0, Linear(1), steps, context=(1, 8), loss=loss, log_every=7)
        return len(traces)

    assert count(100) == count(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainable": "stepsize"}, "matches no weight.*tied.step_size"),
        ({"loss": "mse"}, "loss must be one of"),
        ({"loss": "log_loss"}, "needs a distribution"),
        ({"loss": lambda model, task: task.target}, "one number for one task"),
        ({"context": (8, 4)}, "shortest, longest"),
        ({"optimizer": 1e-3}, "optax optimiser"),
        ({"prior": Linear(3)}, "built with dim=2"),
        ({"optimizer": optax.lbfgs()}, "line search"),
        ({"build": lambda model: lambda: model}, "build must return"),
        ({"key": 0}, "random key"),
        ({"bfloat16": True}, "cannot run in bfloat16"),
    ],
)
def test_bad_arguments(change, message):
    given = {"key": KEY, "model": icl.construct.least_squares(2, 2), "prior": Linear(2)}
    with pytest.raises(ValueError, match=message):
        icl.pretrain(**given | change)


@pytest.mark.slow
def test_a_weight_that_starts_at_zero_can_train():
    model = icl.construct.least_squares(2, 2)
    run = icl.pretrain(KEY, model, Linear(2, 2.0), 300, context=4, trainable="ridge", **ONE)
    assert run.model.tied["ridge"] > 0.1
    helpers.close(run.model.tied["step_size"], model.tied["step_size"], 0)


def test_an_optimiser_may_read_the_loss():
    optimizer = optax.polyak_sgd(max_learning_rate=10)
    run = icl.pretrain(KEY, 0.0, Linear(1), 3, loss=lambda w, _: (w - 8) ** 2, optimizer=optimizer)
    assert run.model == pytest.approx(7)


def test_evaluation_looks_past_a_finite_training_set():
    def loss(w, task):
        return (w - task.target[0]) ** 2

    prior = icl.priors.FixedPrompts(KEY, Linear(1, 1.0), size=1)
    run = icl.pretrain(KEY, 0.0, prior, 20, loss=loss, optimizer=optax.sgd(0.3), evaluate_every=20)
    assert run.losses[-1] < 1e-6 < 1 < run.evaluations[0]["loss"]["mean"]

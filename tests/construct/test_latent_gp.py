import functools
import itertools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import KEY, close
from scipy import special
from sklearn import gaussian_process

import icljax as icl
from icljax import construct, reference
from icljax.kernels import RBF, Matern

RNG = np.random.default_rng(0)
X, QUERY = RNG.normal(size=(24, 2)), RNG.normal(size=(3, 2))
CLASSES = {
    "noisy": X[:, 0] + RNG.normal(size=24) > 0,
    "separable": X[:, 0] > 0,
    "one class": np.ones(24),
}
COUNTS = {
    "small": RNG.poisson(np.exp(np.sin(2 * X[:, 0]))),
    "smooth": np.round(10 ** np.clip(2 + 2 * X[:, 0], -1, 4)),
    "rough": np.floor(10 ** RNG.uniform(-1, 4, 24)),
    "cliff": 10_000 * (X[:, 0] > 0),
    "spike": 10_000 * (np.arange(24) == 0),
    "zeros": np.zeros(24),
}


def prompt(y, dtype=np.float64):
    return icl.Prompt(*(np.asarray(a, dtype) for a in (X, y, QUERY)))


def two(amplitude):
    return [RBF(0.7, amplitude), Matern(1.5, 1.0, amplitude)]


@functools.partial(jax.jit, static_argnums=0)
def both(likelihood, amplitude, prompt):
    """The model's prediction and the reference's. Counts have two kernels and a prior mean."""
    counts = likelihood == "poisson"
    kernel = two(amplitude) if counts else RBF(0.7, amplitude)
    options = {"weights": [1, 3], "mean": 2.0} if counts else {}
    model = construct.latent_gp(kernel, likelihood, 2, 32, dtype=prompt.dtype, **options)
    return icl.predict(model, prompt), reference.latent_gp(kernel, likelihood, prompt, **options)


@pytest.mark.parametrize("amplitude", [1.0, 100.0])
@pytest.mark.parametrize("name", ["noisy", "separable"])
def test_classes_equal_scikit_learn(name, amplitude, x64):
    kernel = amplitude**2 * gaussian_process.kernels.RBF(0.7)
    fitted = gaussian_process.GaussianProcessClassifier(kernel, optimizer=None).fit(
        X, CLASSES[name]
    )
    if not hasattr(fitted, "latent_mean_and_variance"):
        pytest.skip("This scikit-learn does not give the latent moments.")
    for out in both("bernoulli", amplitude, prompt(CLASSES[name])):
        assert isinstance(out, icl.Categorical)
        assert out.ok.all()
        close((out.latent.mean, out.latent.variance), fitted.latent_mean_and_variance(QUERY), 1e-5)
        close(out.log_evidence, fitted.log_marginal_likelihood_value_, 1e-7)
        close(out.probabilities, fitted.predict_proba(QUERY), 2e-3)  # which it only approximates


def test_a_single_class(x64):
    out, exact = both("bernoulli", 100.0, prompt(CLASSES["one class"]))
    close(out.logits, exact.logits, 1e-8)
    assert (out.ok & (out.mode == 1)).all()


@pytest.mark.parametrize("amplitude", [1.0, 10.0])
@pytest.mark.parametrize("name", COUNTS)
def test_counts_equal_newtons_method(name, amplitude, x64):
    kernels = oracles.rbf(0.7, amplitude), oracles.matern(1.5, 1.0, amplitude)
    each = [oracles.poisson_laplace(kernel, 2.0, X, COUNTS[name], QUERY) for kernel in kernels]
    means, variances, evidence = (np.array(part).T for part in zip(*each, strict=True))
    logits = evidence + np.log([0.25, 0.75])
    for out in both("poisson", amplitude, prompt(COUNTS[name])):
        assert out.ok.all()
        close((out.latent.means, out.latent.variances), (means, variances), 1e-7)
        close(out.weights[0], special.softmax(logits), 1e-7)
        close(out.log_evidence, special.logsumexp(logits), 1e-8)


@pytest.mark.slow
def test_counts_through_the_plain_pass(x64):
    x, y = X[:6], np.array([0.0, 3, 1, 40, 0, 10_000])
    model = icl.construct.latent_gp(icl.kernels.RBF(0.7, 2.0), "poisson", 2, 8, mean=2.0)
    out = icl.predict(model, icl.Prompt(x, y, QUERY), fast=False)
    means, variances, evidence = oracles.poisson_laplace(oracles.rbf(0.7, 2.0), 2.0, x, y, QUERY)
    close(
        (out.latent.mean, out.latent.variance, out.log_evidence), (means, variances, evidence), 1e-7
    )


def test_a_spike_on_which_whole_newton_steps_overshoot(x64):
    x, y = X * [1, 0], COUNTS["spike"]
    means = oracles.poisson_laplace(oracles.rbf(0.7, 30), 2.0, x, y, x[:3])[0]
    for out in both("poisson", 30.0, prompt(y).replace(x=x, query=x[:3])):
        close(out.latent.means[:, 0], means, 1e-6)


@pytest.mark.slow
def test_float32_is_within_its_bounds_or_flagged(x64):
    flagged = set()
    for name, amplitude in itertools.product(COUNTS, (2.0, 30.0)):
        exact = both("poisson", amplitude, prompt(COUNTS[name]))[1]
        for out in both("poisson", np.float32(amplitude), prompt(COUNTS[name], np.float32)):
            assert out.mean.dtype == np.float32
            assert not (abs(out.mean - exact.mean) > out.diagnostics.error_bound).any()
            near = abs(out.latent.variance / exact.latent.variance - 1) < 0.05
            assert (near & (abs(out.log_evidence - exact.log_evidence) < 0.5))[out.ok].all()
            flagged |= set() if out.ok.all() else {(name, amplitude)}
    assert ("cliff", 30) in flagged
    assert {amplitude for _, amplitude in flagged} == {30}


def test_bad_labels_are_flagged_under_jit(x64):
    for likelihood, wrong in (("poisson", 0.5), ("poisson", -1), ("bernoulli", 2)):
        for out in both(likelihood, 1.0, prompt(np.r_[wrong, np.ones(23)])):
            assert out.diagnostics.out_of_range.all()
            assert np.isnan(out.mean).all()


@pytest.mark.slow
def test_it_trains_and_is_scored_and_an_edit_is_noticed():
    prior = icl.priors.Poisson(icl.priors.GP(RBF(), 0.0, 1), mean=2.0)
    model = construct.latent_gp(RBF(), "poisson", 1, 4, mean=2.0, steps=6, condition=1e3)
    wrong = model.replace(tied=model.tied | {"mean": jnp.float32(-1)})
    right = icl.evaluate(KEY, model, prior, context=4, tasks=64)
    with pytest.warns(RuntimeWarning, match="not ok"):
        far = icl.evaluate(KEY, wrong, prior, context=4, tasks=64)
    assert right["ok"].mean == 1
    assert right["log_loss"].mean < far["log_loss"].mean
    run = icl.pretrain(KEY, wrong, prior, 3, 8, context=4, trainable="mean")
    assert run.model.tied["mean"] > -1


@pytest.mark.slow
def test_gradients_equal_the_references_and_finite_differences(x64, strict):
    y, direction = COUNTS["smooth"][:8], RNG.normal(size=(8, 2))

    def results(s, exact):
        kernel, given = RBF(s[0], 2 * s[1]), icl.Prompt(X[:8] + s[2] * direction, y, QUERY)
        if exact:
            out = reference.latent_gp(kernel, "poisson", given, mean=s[3])
        else:
            out = icl.predict(construct.latent_gp(kernel, "poisson", 2, 8, mean=s[3]), given)
        return out.log_prob(50)[0] + out.log_evidence[0]

    s = np.array([1.0, 1.0, 0.0, 1.0])
    run = jax.jit(jax.value_and_grad(results), static_argnums=1)
    differences = [(run(s + h, True)[0] - run(s - h, True)[0]) / 2e-5 for h in 1e-5 * np.eye(4)]
    close(run(s, True)[1], np.array(differences), 1e-5)
    close(run(s, False), run(s, True), 1e-7)


def test_the_program_does_not_grow_with_the_steps():
    def size(steps):
        model = construct.latent_gp(RBF(), "bernoulli", 2, 32, steps=steps, condition=2.0**steps)
        return str(jax.make_jaxpr(icl.predict)(model, helpers.classes())).count("\n")

    assert size(4) == size(20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: construct.latent_gp(RBF(), "probit", 2, 8), "likelihood"),
        (lambda: construct.latent_gp([], "poisson", 2, 8), "at least one kernel"),
        (lambda: construct.latent_gp(1.0, "poisson", 2, 8), "a list of kernels"),
        (lambda: construct.latent_gp(two(1.0), "poisson", 2, 8, [1, 2, 3]), "weights"),
        (lambda: construct.latent_gp(RBF(), "poisson", 2, 8, steps=10**6), "Newton steps"),
        (lambda: icl.predict(helpers.LATENT["poisson"](), helpers.prompt()), "is not a count"),
        (lambda: icl.predict(helpers.LATENT["bernoulli"](), helpers.classes(3)), "classes 0 to 1"),
        (lambda: icl.predict(helpers.LATENT["poisson"](), helpers.classes(n=17)), "room for 16"),
        (lambda: reference.latent_gp(RBF(), "poisson", helpers.prompt()), "is not a count"),
        (lambda: reference.latent_gp(RBF(), "bernoulli", helpers.classes(3)), "classes 0 to 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

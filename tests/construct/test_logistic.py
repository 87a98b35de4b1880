import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import close
from scipy import special

import icljax as icl
from icljax.construct import logistic, logistic_depth, relu
from icljax.kernels import RBF, Linear

KERNELS = {
    "rbf": (RBF(0.75, 1.25), oracles.rbf(0.75, 1.25), 1.25**2),
    "linear": (Linear([1.0, 0.5]), oracles.linear([1.0, 0.5]), 1.5),
    "intercept": (Linear() + 1, lambda a, b: a @ b.T + 1, 3.0),
}
each_count = pytest.mark.parametrize("classes", [2, 3])


@pytest.mark.parametrize(("name", "classes"), [("rbf", 3), ("linear", 2), ("intercept", 3)])
def test_each_layer_is_a_step_of_nesterovs_method(name, classes, x64, strict):
    (kernel, exact, largest), prompt = KERNELS[name], helpers.classes(classes)
    found = icl.trace(logistic(kernel, 0.05, 2, 6, classes), prompt)["f"][1:, 0]
    steps = oracles.logistic_steps(exact, 0.05, largest, classes, *oracles.arrays(prompt), 6)
    close(found, np.array(list(steps)), 1e-12)


@pytest.mark.parametrize(
    ("name", "classes", "dtype"),
    [("rbf", 2, "float32"), ("linear", 3, "float32"), ("intercept", 2, "float64")],
    indirect=["dtype"],
)
def test_it_and_the_reference_equal_scikit_learn(name, classes, dtype):
    kernel, exact, _ = KERNELS[name]
    prompt = helpers.classes(classes, n=128, m=16, dtype=dtype)
    expected = oracles.logistic(exact, 0.01, *oracles.arrays(prompt))
    out = icl.predict(logistic(kernel, 0.01, 2, 200, classes, dtype=dtype), prompt)
    reference = icl.reference.logistic(kernel, 0.01, prompt, classes)
    assert out.logits.dtype == reference.logits.dtype == dtype
    assert (out.ok & reference.ok).all()
    assert np.abs(out.probabilities - expected).max() < 1e-5
    assert np.abs(reference.probabilities - expected).max() < (1e-5 if dtype == "float32" else 1e-8)
    assert out.diagnostics.error_bound.max() < (2e-3 if dtype == "float32" else 1e-5)


@pytest.mark.slow
def test_paths_padding_order_and_gradients(x64, strict):
    model, bare = helpers.perturbed(logistic(RBF(), 0.05, 2, 5, 3)), helpers.classes(3)

    def slopes(prompt, fast=True):
        def first(model, query):
            return icl.predict(model, prompt.replace(query=query), fast=fast).log_prob(1)[0]

        return jax.jit(jax.value_and_grad(first, (0, 1)))(model, prompt.query)

    expected = slopes(bare, fast=False)
    close(slopes(helpers.padded(bare.replace(x=bare.x[::-1], y=bare.y[::-1]))), expected, 1e-10)
    assert expected[1][1][0].any()
    assert not expected[1][1][1:].any()
    close(
        icl.encode(model, bare).predict(bare.query).logits, icl.predict(model, bare).logits, 1e-12
    )


@each_count
def test_jit_vmap_and_grad_reach_the_arguments_of_both(classes, x64):
    prompt = helpers.padded(helpers.classes(classes))

    def built(s):
        return icl.predict(logistic(RBF(s), 0.1 * s, 2, 120, classes), prompt).log_prob(1).sum()

    def exact(s):
        return icl.reference.logistic(RBF(s), 0.1 * s, prompt, classes).log_prob(1).sum()

    at = jnp.array([1 - 1e-5, 1, 1 + 1e-5])
    ours, theirs = (jax.jit(jax.vmap(jax.value_and_grad(f)))(at) for f in (built, exact))
    close(ours, theirs, 1e-8)
    close(theirs[1][1], (theirs[0][2] - theirs[0][0]) / 2e-5, 1e-6)


@pytest.mark.parametrize(("classes", "depth"), [(2, 1), (3, 8), (2, 40)])
def test_the_bound_holds_whatever_the_weights(classes, depth, x64):
    model = logistic(RBF(), 0.02, 2, depth, classes)
    spoilt = helpers.perturbed(model.replace(target=None), 0.01, 0).replace(target=model.target)
    for seed in range(4):
        prompt = helpers.classes(classes, n=40, seed=seed)
        expected = oracles.logistic(oracles.rbf(), 0.02, *oracles.arrays(prompt))
        for out in (icl.predict(m, helpers.padded(prompt)) for m in (model, spoilt)):
            assert (
                np.abs(out.probabilities - expected).max(1) <= out.diagnostics.error_bound
            ).all()
    if depth == 40:
        assert icl.predict(model, prompt).diagnostics.error_bound.max() < 1e-3


@each_count
def test_the_depth_meets_its_tolerance_on_hard_labels(classes, x64):
    depth, prompt = logistic_depth(RBF(), 1e-3, 2, 1e-5, classes), helpers.classes(classes, n=40)
    for y in (prompt.y, 0 * prompt.y, np.arange(40.0) % classes):
        exact = icl.reference.logistic(RBF(), 1e-3, prompt.replace(y=y), classes).probabilities
        out = icl.predict(logistic(RBF(), 1e-3, 2, depth, classes), prompt.replace(y=y))
        assert np.abs(out.probabilities - exact).max() < 1e-5
    assert 2.9 < logistic_depth(RBF(), 1e-4, 2, 1e-5, classes) / depth < 3.6  # like 1/√ridge


def test_years_and_prices(x64):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(1990, 2025, 70), 3e5 * rng.lognormal(size=70)])
    y = (x[:, 0] - 2007) / 10 + np.log(x[:, 1] / 3e5) > rng.logistic(size=70)
    prompt, scales = icl.Prompt(x[:60], y[:60], x[60:]), [10.0, 2e5]
    expected = oracles.logistic(oracles.rbf(scales), 0.01, *oracles.arrays(prompt))
    close(icl.predict(logistic(RBF(scales), 0.01, 2, 200), prompt).probabilities, expected, 1e-7)
    close(icl.reference.logistic(RBF(scales), 0.01, prompt).probabilities, expected, 1e-7)
    unscaled = icl.predict(logistic(Linear(), 0.01, 2, 200), prompt)  # its steps are far too long
    assert not unscaled.ok.any()


@pytest.mark.parametrize("units", [3, 16, 200])
def test_the_sigmoid_of_relus(units, x64):
    r, a = icl.Registers(x=1, y=1, one=1, p=1), np.linspace(-30, 30, 6001)
    made = relu.sigmoid(r.x, r.p, r.one, units)
    block = icl.model.Block(feed_forward=icl.model.FeedForward(made.hidden, made.output))
    model = icl.Transformer(r, icl.model.Embedding(1), [block], r.p, shared=True)
    error = np.abs(icl.predict(model, icl.Prompt([0.0], [0.0], a)).mean - special.expit(a)).max()
    assert 0.8 < error * units**2 < 1.1


def test_a_network_of_relus_counts_its_error(x64):
    prompt = helpers.classes(n=40)
    expected = oracles.logistic(oracles.linear(), 0.02, *oracles.arrays(prompt))
    for units, most in ((8, 0.03), (128, 2e-4)):
        model = logistic(Linear(), 0.02, 2, 150, relus=units)
        out = icl.predict(model, prompt)
        error = np.abs(out.probabilities - expected).max(axis=1)
        assert model.blocks[0].block.feed_forward.activation == "relu"
        assert ((error > 1e-8) & (error < most) & (error <= out.diagnostics.error_bound)).all()
    with pytest.raises(ValueError, match="not for a softmax"):
        logistic(Linear(), 0.02, 2, 5, classes=3, relus=8)


@pytest.mark.parametrize("label", [-1, 0.5, 2])
def test_a_label_that_is_no_class_is_refused_or_flagged(label):
    prompt = helpers.classes()
    prompt = prompt.replace(y=prompt.y.at[3].set(label))
    models = logistic(RBF(), 0.1, 2, 5), helpers.standard(head=icl.heads.Categorical(2))
    for model in (*models, lambda prompt: icl.reference.logistic(RBF(), 0.1, prompt)):
        with pytest.raises(ValueError, match=f"label {label:.1f} is not one of the classes 0 to 1"):
            icl.predict(model, prompt)
        out = jax.jit(lambda prompt, model=model: icl.predict(model, prompt))(prompt)
        assert out.diagnostics.out_of_range.all()
        assert (out.mode == -1).all()
        assert icl.predict(model, prompt.replace(mask=np.arange(12) != 3)).ok.all()


def test_an_empty_context_gives_even_odds():
    prompt = helpers.classes(3).replace(mask=np.zeros(12, bool))
    close(icl.predict(logistic(RBF(), 0.1, 2, 5, 3), prompt).probabilities, 1 / 3, 1e-6)
    close(icl.reference.logistic(RBF(), 0.1, prompt, 3).probabilities, 1 / 3, 1e-6)

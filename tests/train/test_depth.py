"""Like layers are compiled once, and nothing else shows it."""

import helpers
import jax
import optax
import pytest
from helpers import KEY, close

import icljax as icl
from icljax.model import rolling
from icljax.train import _driver, _pretrain

pytestmark = pytest.mark.slow

PRIOR = icl.priors.Linear(2, noise=0.1)
MODELS = {
    "standard": lambda depth: helpers.standard(depth=depth),
    "untied": lambda depth: icl.untie(icl.construct.gp(icl.kernels.RBF(), 0.5, 2, depth, 8)),
    "cycles": lambda depth: icl.untie(icl.construct.least_squares(2, depth, solver="cg")),
}
SHALLOW = {
    "standard": lambda: helpers.standard(depth=3, hidden=0),
    "untied": lambda: icl.untie(icl.construct.least_squares(2, 3)),
}
OPTIMIZERS = {"standard": icl.train.muon, "untied": icl.train.relative_adam}
DEEP = {"standard": 4, "untied": 7, "cycles": 9}  # at least two turns of each one's period


def train(model, steps=4, **options):
    return icl.pretrain(KEY, model, PRIOR, steps, 2, 6, 2, devices=jax.devices()[:1], **options)


@pytest.mark.parametrize("name", MODELS)
def test_rolling_changes_no_prediction(name, x64, monkeypatch):
    monkeypatch.setattr(rolling, "LEAST_TURNS", 2)
    model, prompt = helpers.perturbed(MODELS[name](DEEP[name]), 1e-3, 0), helpers.prompt(6)
    runs = rolling.runs(model)
    rolled = rolling.roll(model, runs)
    assert len(rolled.blocks) < len(model.blocks) - 1
    close(rolling.unroll(rolled, runs), model, 0)
    assert jax.tree.structure(rolling.unroll(rolled, runs)) == jax.tree.structure(model)
    expected = icl.predict(model, prompt, fast=False)
    close(helpers.moments(icl.predict(model, prompt)), helpers.moments(expected), 1e-8)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_step_is_no_longer_for_a_far_deeper_model(name, monkeypatch):
    def measure(job, traced, *_, **__):
        raise InterruptedError(len(str(traced.jaxpr).splitlines()))

    def lines(depth):
        with pytest.raises(InterruptedError) as stop:
            train(MODELS[name](depth))
        return stop.value.args[0]

    monkeypatch.setattr(_driver.sizes, "check_program", measure)
    assert lines(36) < 1.1 * lines(9 if name == "standard" else 12)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stacked_layers_train_and_resume_as_separate_ones(name, x64, monkeypatch):
    """Ours are run on stacks as they are. A function of them is shown the layers apart."""
    monkeypatch.setattr(rolling, "LEAST_TURNS", 2)
    model, ours = helpers.perturbed(SHALLOW[name](), 1e-3), OPTIMIZERS[name](6)
    wrapped = optax.GradientTransformation(ours.init, lambda g, s, p: ours.update(g, s, p))
    assert rolling.runs(model)
    first, second = (wrapped, ours) if name == "standard" else (ours, wrapped)
    seen, saving = [], {"checkpoint_dir": "run"}
    stacked = train(model, 2, optimizer=first, callback=lambda _, m: seen.append(m), **saving)
    assert len({jax.tree.structure(each) for each in (*seen, stacked.model, model)}) == 1
    train(model, 4, optimizer=second, **saving)
    monkeypatch.setattr(_pretrain, "_runs", lambda *_: ())
    close(train(model, 6, optimizer=ours, **saving), train(model, 6, optimizer=ours), 1e-7)

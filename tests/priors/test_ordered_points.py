"""A context whose points come in an order, such as a time series, is never shortened."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY

import icljax as icl
from icljax import priors
from icljax.train import Curriculum, Recipe

LINES, RANGE = priors.Linear(2, 0.1), (4, 16)


def start(model, prior=LINES, context=RANGE, **options):
    return icl.train.start(KEY, model, Recipe(prior, optax.sgd(0.1), 2, context, 2, **options))


def sampler(points):
    def sample(key, n, m):
        x, y = points(*jax.random.normal(key, (2, n + m)))
        return icl.Task(icl.Prompt(x[:n], y[:n], x[n:]), y[n:])

    return sample


def timed(a, b):
    return 1.7e9 + 3600 * jnp.arange(len(a)), b


def fixed_design(a, b):
    x = jnp.asarray(np.random.default_rng(3).normal(size=len(a)))
    return x, a[0] * x + 0.1 * b


SEQUENCES = {
    "time": timed,
    "walk": lambda a, b: (0 * a, jnp.cumsum(b)),
    "last label": lambda a, b: (jnp.roll(b, 1), b),
    "weak memory": lambda a, b: (a, b + 0.3 * jnp.roll(b, 1)),
}
EXCHANGEABLE = {
    "heavy tails": lambda a, b: (a / b, a[0] + jnp.exp(3 * b)),
    "rare ones": lambda a, b: (0 * a + 2015, 1.0 * (b > 2)),
    "fixed design": fixed_design,
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_is_never_shortened(name):
    model, prior = icl.construct.least_squares(1, 1), sampler(SEQUENCES[name])
    with pytest.raises(ValueError, match="come in an order"):
        start(model, prior, (8, 32))
    assert start(model, prior, 32).step == 0


def test_a_short_sequence_is_found_with_jit_off():
    with jax.disable_jit(), pytest.raises(ValueError, match="come in an order"):
        start(icl.construct.least_squares(1, 1), sampler(SEQUENCES["walk"]), (2, 4))


@pytest.mark.parametrize("name", EXCHANGEABLE)
def test_points_in_no_order_are_shortened(name):
    assert start(icl.construct.least_squares(1, 1), sampler(EXCHANGEABLE[name]), (8, 32)).step == 0


@pytest.mark.slow
def test_a_sequence_is_found_inside_other_priors_and_on_every_path():
    model, prior = icl.construct.least_squares(1, 1), sampler(timed)
    grid = priors.Linear(1, inputs=lambda key, shape, dtype: jnp.arange(shape[0])[:, None])
    fixed = priors.FixedPrompts(KEY, prior, 3)
    for call in (
        lambda: start(model, priors.Mixture([fixed, priors.Linear(1)], [1, 99])),
        lambda: start(model, grid),
        lambda: start(model, prior, 16, curriculum=Curriculum(9, context=4)),
        lambda: icl.evaluate(KEY, model, prior, 2, RANGE),
        lambda: icl.analysis.probe(KEY, model, prior, context=RANGE),
    ):
        with pytest.raises(ValueError, match="come in an order"):
            call()

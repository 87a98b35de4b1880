"""The prior, the models and the training that the adaptivity experiments share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import icljax as icl
from icljax import priors
from icljax.analysis import function_variance
from icljax.experiments._report import Budget, Report

NOISE, SMOOTHNESS = 1.0, (0.5, 1, 2, 3)
# A softmax average cannot tell how many points it has. A constant in its denominator can.
_SELF_WEIGHT = 16.0


class Training(Budget):
    """A softmax model and its budget. A task holds a prompt from each band of context lengths."""

    bands: tuple[tuple[int, int], ...]
    width: int = 64
    depth: int = 4
    heads: int = 4
    hidden: int = 128
    queries: int = 32
    learning_rate: float = 0.012


TINY = Training(200, 16, ((4, 8),), width=16, depth=1, heads=2, hidden=16, queries=8)


def besov_mixture(levels: int = 9) -> priors.Mixture:
    return priors.Mixture([priors.Besov(1, NOISE, float(alpha), levels) for alpha in SMOOTHNESS])


def start(
    key: Array, plan: Training, prior: priors.Prior, cycles: int = 0, period: float = 1
) -> icl.Transformer:
    """Random weights. The Fourier features start at 1, 2, ... `cycles` a period on each axis."""
    dim = prior._leaves()[0].dim
    shape: dict = {name: getattr(plan, name) for name in ("width", "depth", "heads", "hidden")}
    model = icl.init(key, dim, fourier_features=dim * cycles, **shape)
    model = icl.pretrain(key, model, prior, steps=0, context=8).model  # stores the prior's scales
    if cycles:
        old, counts = model.embedding, jnp.arange(1.0, cycles + 1)
        frequencies = jnp.kron(jnp.diag(old.x_scale), 2 * math.pi / period * counts[None])
        weights = counts**-0.75  # the low frequencies carry most of f
        weights = jnp.tile(2 * weights / jnp.sqrt(jnp.mean(weights**2)), 2 * dim)
        projection = old.projection.at[dim + 3 :].multiply(weights[:, None])
        model = model.replace(embedding=old.replace(frequencies=frequencies, projection=projection))
    layers = (b.attention[0].replace(self_weight=jnp.array(_SELF_WEIGHT)) for b in model.blocks)
    blocks = [b.replace(attention=layer) for b, layer in zip(model.blocks, layers, strict=True)]
    return model.replace(blocks=blocks)


def distil(
    key: Array, model: icl.Transformer, prior: priors.Prior, plan: Training, report: Report
) -> tuple[icl.Transformer, int]:
    """Minimises the risk above the mixture oracle's, relative to it. Also returns the seconds.

    The weight 1/variance depends on the prompt alone, so the best model is still the oracle.
    """

    def sampler(key: Array, _: int, queries: int) -> list[tuple[icl.Prompt, Array, Array]]:
        keys, found = jax.random.split(key, len(plan.bands)), []
        for key, band in zip(keys, plan.bands, strict=True):
            prompt = priors.draw(key, prior, band, queries).prompt
            oracle = prior.posterior(prompt)
            found.append((prompt, oracle.mean, function_variance(oracle, prior).mean()))
        return found

    def loss(model: icl.Transformer, task: list) -> Array:
        gaps = [(icl.predict(model, prompt).mean - mean) ** 2 / risk for prompt, mean, risk in task]
        return jnp.stack(gaps).mean()

    return train(key, model, sampler, plan, report, loss=loss)


def train(
    key: Array,
    model: icl.Transformer,
    prior: priors.PriorLike,
    plan: Training,
    report: Report,
    **options: Any,  # noqa: ANN401 (any keywords of `Report.train`)
) -> tuple[icl.Transformer, int]:
    """Trains every weight but the self weights, by Muon. Also returns the seconds taken."""
    names = icl.train.weight_names(model)
    options["trainable"] = [name for name in names if not name.endswith("self_weight")]
    muon = icl.train.muon(plan.steps, plan.learning_rate)
    options["optimizer"] = optax.chain(optax.clip_by_global_norm(1.0), muon)
    options |= {"context": plan.bands[0][1], "queries": plan.queries}
    return report.train(key, model, prior, plan, **options)

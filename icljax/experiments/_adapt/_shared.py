"""The prior, the models and the training that the adaptivity experiments share."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax import priors
from icljax.analysis import function_variance
from icljax.model import Transformer, init, predict
from icljax.priors import PriorLike, draw
from icljax.prompt import Prompt
from icljax.train import muon, pretrain, weight_names

NOISE, SMOOTHNESS = 1.0, (0.5, 1, 2, 3)
# A softmax average cannot tell how many points it has. A constant in its denominator can.
_SELF_WEIGHT = 16.0


@dataclasses.dataclass(frozen=True)
class Training:
    """A softmax model and its budget. A task holds a prompt from each band of context lengths."""

    steps: int
    batch_size: int
    bands: tuple[tuple[int, int], ...]
    width: int = 64
    depth: int = 4
    heads: int = 4
    hidden: int = 128
    queries: int = 32
    learning_rate: float = 0.012
    checkpoints: bool = False


TINY = Training(200, 16, ((4, 8),), width=16, depth=1, heads=2, hidden=16, queries=8)


def besov_mixture(levels: int = 9) -> priors.Mixture:
    return priors.Mixture([priors.Besov(1, NOISE, float(alpha), levels) for alpha in SMOOTHNESS])


def start(
    key: PRNGKeyArray, plan: Training, prior: priors.Prior, cycles: int = 0, period: float = 1
) -> Transformer:
    """Random weights. The Fourier features start at 1, 2, ... `cycles` a period on each axis."""
    dim = prior._leaves()[0].dim
    model = init(
        key,
        dim,
        width=plan.width,
        depth=plan.depth,
        heads=plan.heads,
        hidden=plan.hidden,
        fourier_features=dim * cycles,
    )
    model = pretrain(key, model, prior, steps=0, context=8).model  # stores the prior's scales
    if cycles:
        old, counts = model.embedding, jnp.arange(1.0, cycles + 1)
        frequencies = jnp.kron(jnp.diag(old.x_scale), 2 * math.pi / period * counts[None])
        weights = counts**-0.75  # the low frequencies carry most of f
        weights = jnp.tile(2 * weights / jnp.sqrt(jnp.mean(weights**2)), 2 * dim)
        projection = old.projection.at[dim + 3 :].multiply(weights[:, None])
        model = model.replace(embedding=old.replace(frequencies=frequencies, projection=projection))
    heads = [
        block.attention[0].replace(self_weight=jnp.array(_SELF_WEIGHT)) for block in model.blocks
    ]
    return model.replace(
        blocks=[b.replace(attention=h) for b, h in zip(model.blocks, heads, strict=True)]
    )


def distil(
    key: PRNGKeyArray, model: Transformer, prior: priors.Prior, plan: Training, out: Path
) -> tuple[Transformer, int]:
    """Minimises the risk above the mixture oracle's, relative to it. Also returns the seconds.

    The weight 1/variance depends on the prompt alone, so the best model is still the oracle.
    """

    def sampler(key: PRNGKeyArray, _: int, queries: int) -> list[tuple[Prompt, Array, Array]]:
        keys, found = jax.random.split(key, len(plan.bands)), []
        for key, band in zip(keys, plan.bands, strict=True):
            prompt = draw(key, prior, band, queries).prompt
            oracle = prior.posterior(prompt)
            found.append((prompt, oracle.mean, function_variance(oracle, prior).mean()))
        return found

    def loss(model: Transformer, task: list) -> Array:
        gaps = [(predict(model, prompt).mean - mean) ** 2 / risk for prompt, mean, risk in task]
        return jnp.stack(gaps).mean()

    return train(key, model, sampler, plan, out, loss=loss)


def train(
    key: PRNGKeyArray,
    model: Transformer,
    prior: PriorLike,
    plan: Training,
    out: Path,
    **options: Any,  # noqa: ANN401 (any keywords of `pretrain`)
) -> tuple[Transformer, int]:
    import optax

    began = time.monotonic()
    run = pretrain(
        key,
        model,
        prior,
        steps=plan.steps,
        batch_size=plan.batch_size,
        context=plan.bands[0][1],
        queries=plan.queries,
        optimizer=optax.chain(optax.clip_by_global_norm(1.0), muon(plan.steps, plan.learning_rate)),
        trainable=[name for name in weight_names(model) if not name.endswith("self_weight")],
        checkpoint_dir=out / "checkpoints" if plan.checkpoints else None,
        **options,
    )
    return run.model, round(time.monotonic() - began)

"""Where a model's risk comes from, when the test tasks differ from the training tasks."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax import priors
from icljax._core import checks
from icljax._core.numerics import epsilon
from icljax.analysis._estimate import Estimate
from icljax.analysis._tasks import Estimator, task_count
from icljax.model import as_pytree, predict
from icljax.priors import Posterior, alike


class Decomposition(NamedTuple):
    risk: Estimate
    distance: Estimate
    posterior_risk: Estimate
    bayes_risk: Estimate
    distance_bound: Estimate
    risk_bound: Estimate
    chi_square: Array
    ok: Estimate


def risk_decomposition(
    key: PRNGKeyArray,
    model: Estimator,
    *,
    train: priors.Prior,
    test: priors.Prior,
    tasks: int = 256,
    context: int = 64,
    queries: int = 16,
) -> Decomposition:
    """Splits the risk as in Ma, Wang and Samworth (arXiv 2510.23254).

    Each risk is measured as the test posterior's variance plus the squared distance from its mean,
    which has the same mean as the squared error and far less noise. Both priors must be made of
    `Besov` or `MultiIndex` priors, since those have an exact `posterior` and a `chi_square`.

    Args:
        key: Decides the tasks.
        model: A `Transformer`, or a function from a prompt to a prediction.
        train: The prior that the model was pretrained on.
        test: The prior that it meets, such as one from `priors.shifted`.
        tasks: The number of tasks drawn from each prior.
        context: The number of points in each context.
        queries: The number of queries in each task.

    Returns:
        A named tuple, in which all but `chi_square` are an `Estimate` over the test tasks. With f̂
        the model and m the pretraining prior's posterior mean:

        - `risk` is E(f̂ − f)², `distance` is E(f̂ − m)², and `posterior_risk` is E(m − f)².
        - `bayes_risk` is the risk of the test prior's own posterior mean, which nothing can beat.
        - `chi_square` is the size of the shift. If it is infinite, so are the bounds.
        - `distance_bound` is E D + √(χ²·Var D), where D is a *pretraining* task's mean (f̂ − m)².
          It bounds `distance` under every shift of that size.
        - `risk_bound` is (√distance_bound + √posterior_risk)², which bounds `risk`.
        - `ok` is the share of the model's and the posteriors' predictions that were ok. One also
          fails if the noise is so large that the variance of f is lost to rounding.
    """
    checks.key(key)
    chi_square = priors.chi_square(test, train)
    same = alike([part.noise for prior in (train, test) for part in prior._leaves()])
    if checks.known(same) is not None and not same:
        raise ValueError("Every part of both priors must have the same noise.")
    keys = jax.random.split(key, (2, task_count(tasks)))
    sizes = checks.integer("context", context, 0), checks.integer("queries", queries)
    measure = functools.partial(_measure, as_pytree(model), train, sizes=sizes)
    found, home = measure(test, keys[0]), measure(train, keys[1])["distance"]

    def distance_bound(mean: Array, variance: Array, _: Array) -> Array:
        return mean + jnp.sqrt(chi_square) * jnp.sqrt(jnp.maximum(variance, 1e-30))

    def risk_bound(mean: Array, variance: Array, posterior: Array) -> Array:
        return (jnp.sqrt(distance_bound(mean, variance, posterior)) + jnp.sqrt(posterior)) ** 2

    moments = jnp.stack([home, (home - home.mean()) ** 2, found["posterior_risk"]])
    return Decomposition(
        **{name: Estimate(values) for name, values in found.items()},
        distance_bound=_of_means(distance_bound, moments),
        risk_bound=_of_means(risk_bound, moments),
        chi_square=chi_square,
    )


def function_variance(posterior: Posterior, prior: priors.Prior) -> Array:
    """The posterior variance of f, which is that of y without the noise."""
    noises = [part.noise for part in prior._leaves()]
    variance = posterior.variance - noises[0].astype(posterior.mean.dtype) ** 2
    return jnp.where(alike(noises), variance, jnp.nan)


@functools.partial(jax.jit, static_argnames="sizes")
def _measure(
    model: Estimator, train: priors.Prior, test: priors.Prior, keys: Array, sizes: tuple
) -> dict:
    def one(key: PRNGKeyArray) -> dict:
        prompt = test.sample(key, *sizes).prompt
        out, ours, best = predict(model, prompt), train.posterior(prompt), test.posterior(prompt)
        least = function_variance(best, test)
        resolved = least > 100 * epsilon(least) * best.variance
        found = {
            "risk": least + (out.mean - best.mean) ** 2,
            "distance": (out.mean - ours.mean) ** 2,
            "posterior_risk": least + (ours.mean - best.mean) ** 2,
            "bayes_risk": least,
            "ok": (out.ok & ours.ok & best.ok & resolved).astype(least.dtype),
        }
        return jax.tree.map(jnp.mean, found)

    return jax.lax.map(one, keys)


def _of_means(function: Callable, columns: Array) -> Estimate:
    """A function of the means of several scores, with its standard error by the delta method."""
    means = columns.mean(axis=1)
    value, slopes = jax.value_and_grad(lambda m: function(*m))(means)
    effects = jnp.sum(slopes[:, None] * (columns - means[:, None]), axis=0)
    return Estimate(value + jnp.where(jnp.isfinite(value), effects, 0))

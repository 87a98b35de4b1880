"""Constructed layers that forget, beside the Kalman filter, on regressions whose weights drift."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize, special

import icljax as icl
from icljax.analysis import Estimate
from icljax.experiments._report import Report, Settings, rounded
from icljax.experiments._tasks import each, sample
from icljax.model import predict_along
from icljax.prompt import along

_METHODS = {"online ridge": icl.construct.online_ridge, "online SGD": icl.construct.online_sgd}
_FIRST = [[-2.5, 2.0], [-3.5, 2.0], [-2.5, 4.0]]  # the log of one argument, and the decay's logit


class Forgetting(Settings):
    """Nelder–Mead chooses each construction's two arguments, in at most `trials` trials."""

    tasks: int
    tuning_tasks: int
    context: int = 256
    rates: tuple[float, ...] = (0.03, 0.1, 0.3)
    trials: int = 60


def compare(key: Array, prior: icl.priors.Drift, config: Forgetting, report: Report) -> None:
    """Tunes and scores on the second half of each sequence, where the filter has settled."""
    (tuning_key, test_key), n = jax.random.split(key), config.context
    tuning = sample(prior, jax.random.split(tuning_key, config.tuning_tasks), n)
    tasks = sample(prior, jax.random.split(test_key, config.tasks), n)

    def settled(risks: Array) -> Estimate:
        return Estimate(np.asarray(risks, float)[:, n // 2 + 1 :].mean(axis=1))

    def tuned(build: Callable) -> tuple[float, float]:
        """The penalty or the step size, and the decay."""

        def setting(point: np.ndarray) -> tuple[float, float]:
            return rounded(np.exp(point[0]), 3), rounded(special.expit(point[1]), 4)

        def risk(point: np.ndarray) -> float:
            found = settled(_risks(build(prior.dim, *setting(point)), tuning)).mean
            return float(np.nan_to_num(found, nan=np.inf))

        options = {"initial_simplex": _FIRST, "maxfev": config.trials}
        return setting(optimize.minimize(risk, _FIRST[0], method="Nelder-Mead", options=options).x)

    least = _least_risks(prior, tasks)
    for method, build in _METHODS.items():
        value, decay = tuned(build)
        risks = _risks(build(prior.dim, value, decay), tasks)
        scores = {"risk": settled(risks), "least": settled(least)}
        scores["ratio"] = settled(risks) / settled(least)
        scores["overall"] = Estimate(risks.mean(axis=1)) / Estimate(least.mean(axis=1))
        labels = {"rate": round(float(prior.rate), 6), "method": method}
        report.add("constructed", labels | {"value": value, "decay": decay}, scores)


def _at_each_position(model: icl.Transformer | Callable, task: icl.Task) -> Array:
    return jnp.square(predict_along(model, task).mean - along(task).truth)  # type: ignore[operator]


@jax.jit
def _risks(model: icl.Transformer, tasks: icl.Task) -> Array:
    return each(functools.partial(_at_each_position, model), tasks)


@jax.jit
def _least_risks(prior: icl.priors.Drift, tasks: icl.Task) -> Array:
    return jax.vmap(functools.partial(_at_each_position, prior.posterior))(tasks)

"""Scores of a prediction, by name. They serve as training losses and as evaluation metrics."""

from collections.abc import Callable
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array

from icljax import analysis
from icljax._core.types import PyTree
from icljax.distributions import (
    Binned,
    Categorical,
    Counts,
    Gaussian,
    GaussianMixture,
    JointGaussian,
    Point,
    Prediction,
)
from icljax.model import (
    Transformer,
    bind,
    is_causal,
    predict,
    predict_along,
    predict_prefixes,
    takes_prefixes,
)
from icljax.priors import ClassPrior, FunctionPrior, Prior
from icljax.prompt import Task, along, keep

# One of `NAMES`, or a function of (model, task).
Loss: TypeAlias = str | Callable[[PyTree, PyTree], Array]

# Each gives one number per query, from the prediction and the labels.
_BY_LABEL: dict[str, Callable[[Any, Array], Array]] = {
    "log_loss": lambda out, y: -out.log_prob(y),
    "clamped_log_loss": lambda out, y: -out.log_prob(y, clamp=True),
    "crps": lambda out, y: out.crps(y),
    "squared_error": lambda out, y: (out.mean - y) ** 2,
    "brier": lambda out, y: out.brier(y),
}
OF_POSTERIORS = ("kl", "total_variation", "posterior_mean")
NAMES = (*_BY_LABEL, "risk", *OF_POSTERIORS)
ONLY_METRICS = ("accuracy", "calibration_error")
_OF_CLASSES = ("brier", *ONLY_METRICS)
_OF_NUMBERS = (Point, Gaussian, GaussianMixture, Binned, Counts)
_METHODS = {"crps": "crps", "total_variation": "cdf"}
SQUARED = ("squared_error", "risk", "posterior_mean")


def default(model: Transformer, prior: Prior) -> str:
    return bind(model).head.default_loss if _predicts_labels(prior) else "risk"


def _predicts_labels(prior: Prior) -> bool:
    return all(part._predicts_labels for part in prior._leaves())


def applicable(out: Prediction, task: Task, prior: Prior) -> list[str]:
    """The scores that `evaluate` gives by default."""
    if not _predicts_labels(prior):
        return ["risk"]
    if isinstance(out, Categorical):
        return ["log_loss", *["risk"] * _has_probabilities(task), *_OF_CLASSES]
    more = [n for n in ("log_loss", "crps") if hasattr(_marginal(out), _METHODS.get(n, "log_prob"))]
    return ["squared_error", *["risk"] * (task.truth is not None), *more]


def of_task(name: str, out: Prediction, task: Task, prior: Prior) -> Array:
    """One task's mean score, or for the calibration error its gap in each bin of confidence."""
    if name == "calibration_error":
        _check_kind(name, out, task, prior)
        return analysis.calibration_gaps(cast(Categorical, out), task.target)
    return score(name, out, task, prior).mean()


def at_each_position(
    name: str, out: Prediction, steps: Task, prior: Prior, exact: Prediction | None = None
) -> Array:
    """The score at each position, given `steps = along(task)` and the predictions of its points."""
    if name == "calibration_error":

        def gaps(logits: Array, label: Array) -> Array:
            return of_task(name, Categorical(logits[None]), Task(one, label[None]), prior)

        _check_kind(name, out, steps, prior)
        one = steps.prompt.replace(query=steps.prompt.x[:1])
        return jax.vmap(gaps)(cast(Categorical, out).logits, steps.target)
    if name == "risk" and steps.truth is None:
        raise ValueError(
            "'risk' needs noise-free values at every position. Give them to Task.sequence as "
            "truth, or to Task as truth and context_truth."
        )
    if exact is None and name in OF_POSTERIORS:
        exact = predict_prefixes(prior.posterior, steps.prompt)
    return _over_outputs(score(name, out, steps, prior, exact))


def _over_outputs(scores: Array) -> Array:
    return scores.reshape(len(scores), -1).mean(axis=1)


def _has_probabilities(task: Task) -> bool:
    return task.truth is not None and task.truth.ndim > task.target.ndim


def estimate(metric: Loss, values: Array) -> analysis.Estimate:
    """The mean of `of_task` over tasks, with its standard error.

    The calibration error is the size of the gaps after all the tasks are pooled. Each task
    contributes its own gaps, with the signs of the pooled ones.
    """
    if metric == "calibration_error":
        values = jnp.sum(values * jnp.sign(values.mean(axis=0, keepdims=True)), axis=-1)
    return analysis.Estimate(values.T)


def score(name: str, out: Any, task: Task, prior: Prior, exact: Any = None) -> Array:  # noqa: ANN401
    """One number per label. `out` is any prediction that has the method which the score needs.

    `exact` is the prior's posterior, if it is already known.
    """
    out = _marginal(out)
    _check_kind(name, out, task, prior)
    if name == "accuracy":
        return out.correct(task.target)
    if name not in SQUARED and not hasattr(out, method := _METHODS.get(name, "log_prob")):
        lack = "predicts only a mean" if type(out) is Point else f"predicts one with no {method}"
        raise ValueError(f"{name!r} needs a distribution, but the model {lack}.")
    if name == "clamped_log_loss" and not isinstance(out, Binned):
        raise ValueError("'clamped_log_loss' is for a head with bins. Use 'log_loss'.")
    if name in _BY_LABEL:
        return _BY_LABEL[name](out, task.target)
    if name == "risk":
        if task.truth is None:
            raise ValueError("'risk' needs noise-free values, but the prior's tasks have no truth.")
        if isinstance(out, Categorical):
            unused = jnp.zeros_like(out.logits[..., task.truth.shape[-1] :])
            return Categorical(jnp.log(jnp.concatenate([task.truth, unused], axis=-1))).kl(out)
        return (out.mean - task.truth) ** 2
    exact = prior.posterior(task.prompt) if exact is None else exact
    if name == "posterior_mean":
        return jnp.where(exact.ok, (out.mean - exact.mean) ** 2, jnp.nan)
    if name == "total_variation":
        return jnp.where(exact.ok, analysis.total_variation(exact, out), jnp.nan)
    if isinstance(out, Binned) and not out.tails:
        raise ValueError("The KL to bins without tails is infinite. Use heads.Bins(tails=True).")
    return jnp.where(exact.ok, exact.kl(out), jnp.nan)


def _check_kind(name: str, out: Prediction, task: Task, prior: Prior) -> None:
    """The prediction, the score and the prior must agree on whether a label is a class."""
    if name in _BY_LABEL and not _predicts_labels(prior):
        raise ValueError(
            f"{name!r} scores against the labels, but this prior's are rewards, and a model "
            "should predict their value. Use 'risk'."
        )
    if not isinstance(out, Categorical) and name in _OF_CLASSES:
        raise ValueError(f"{name!r} is for classes. Give the model a heads.Categorical.")
    if name == "risk" and _has_probabilities(task) and not isinstance(out, Categorical):
        raise ValueError(
            "The tasks' truth has several numbers for each label, as the probabilities of classes "
            "do, but the model predicts a number. Give it a heads.Categorical."
        )
    if isinstance(out, Categorical) and name not in ("kl", *applicable(out, task, prior)):
        raise ValueError(
            f"{name!r} is for numbers, but the model predicts a class. Use 'log_loss'."
        )
    parts = prior._leaves()
    if isinstance(out, _OF_NUMBERS) and all(isinstance(part, ClassPrior) for part in parts):
        raise ValueError(
            "The prior's labels are classes, but the model predicts a number. Give it "
            f"head=heads.Categorical({max(part.classes for part in parts)}). A function of your "
            "own should return icljax.Categorical(logits)."
        )
    if isinstance(out, Categorical) and any(isinstance(part, FunctionPrior) for part in parts):
        raise ValueError(
            "The prior's labels are numbers, but the model predicts a class. Give it another head "
            "than heads.Categorical, or make classes with priors.Cut or priors.Linked."
        )


def _marginal(out: Prediction) -> Prediction:
    """Drops the covariance between queries, because each query is scored on its own."""
    if isinstance(out, JointGaussian):
        return Gaussian(out.mean, out.variance, out.diagnostics)
    return out


def training_loss(name: str | None, model: PyTree, task: Task, prior: Prior) -> Array:
    """The mean score. A causal model is scored at every position, in one pass."""
    if not isinstance(model, Transformer) and not callable(model):
        raise ValueError(
            "The built-in losses need a Transformer or a function of a prompt, but the model is a "
            f"{type(model).__name__}. Pass build= to make one from it, or loss= as a function of "
            "(model, task)."
        )
    check_task(task)
    name = name or (None if _predicts_labels(prior) else "risk")
    steps, ordered = along(task), task.prompt.ordered
    causal = ordered and takes_prefixes(model) if callable(model) else is_causal(bind(model))
    causal &= not has_noises(model)
    causal &= ordered or name != "risk" or steps.truth is not None
    out = predict_along(model, task) if causal else predict(model, task.prompt)
    usual = "log_loss" if hasattr(out, "log_prob") else "squared_error"
    name = name or (usual if callable(model) else default(model, prior))
    if not causal:
        return score(name, out, task, prior).mean()
    counted, exact = keep(steps.prompt), None
    if name in OF_POSTERIORS:
        exact = predict_prefixes(prior.posterior, steps.prompt)
        counted &= (jnp.cumsum(counted) > 1) | (_over_outputs(exact.ok) == 1)  # it may need a point
        rows = jnp.where(counted, jnp.arange(len(counted)), -1)  # so that no NaN reaches a gradient
        exact = jax.tree.map(lambda a: a[rows] if a.shape[:1] == rows.shape else a, exact)
    scores = at_each_position(name, out, steps, prior, exact)
    return jnp.where(counted, scores, 0).sum() / counted.sum().astype(scores.dtype)


def has_noises(model: PyTree) -> bool:
    """Whether it has a noise for each point, and so no room for the first query as one more."""
    return isinstance(model, Transformer) and model.embedding.shares is not None


def check_task(task: object) -> None:
    if not isinstance(task, Task):
        raise ValueError(
            f"The prior drew a {type(task).__name__}. Return an icljax.Task, or score it with a "
            "function of (model, task)."
        )

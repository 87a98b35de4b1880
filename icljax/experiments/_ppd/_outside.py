"""Constructed mixtures of GPs, with no training, on three benchmarks of other papers.

Each stands beside the exact mixture of the same components, and an oracle that is told the task's
hyperparameters. Given those and the context, a label's law is the oracle's prediction. So every
score is averaged over that law, which keeps its mean and removes the labels' noise.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import construct, kernels, priors, reference
from icljax.experiments._figures import plot
from icljax.experiments._ppd import _published as published
from icljax.experiments._ppd._cost import cost
from icljax.experiments._report import Report, Row, Settings, where
from icljax.experiments._tasks import each

METHODS = ("constructed", "exact mixture", "oracle")
TNP_CONTEXT, TNP_NOISE, TNP_LENGTHSCALES, TNP_AMPLITUDES = (3, 46), 0.02, (0.1, 0.6), (0.1, 1.0)
LINEAR_DIM, LINEAR_CONTEXT = 10, 20
QUERIES = 16

Scores = dict[str, dict[str, np.ndarray]]  # by method and name, with a value for each task


class Config(Settings):
    tnp_tasks: int  # for each context length
    mixture_tasks: int  # for each component and size
    linear_tasks: int
    tnp_grid: tuple[int, int] = (6, 3)  # lengthscales and amplitudes
    sizes: tuple[int, ...] = tuple(published.MIXTURE_CRPS)
    lengthscales: tuple[float, ...] = (0.4, 0.8, 1.2)
    noises: tuple[float, ...] = (0.1, 0.2, 0.3)
    mixture_queries: int = 128
    noise_levels: int = 8  # that stand for U(0, 5)


PRESETS = {
    "smoke": Config(4, 2, 1024, (3, 2), (16,), (0.4, 1.2), (0.2,), 4, 3),
    "cpu": Config(256, 4, 32768),
    "paper": Config(4096, 512, 2**20),
}


def run(key: Array, config: Config, report: Report) -> None:
    tnp_key, mixture_key, linear_key = jax.random.split(key, 3)
    neural_process(tnp_key, config, report)
    hyperparameters(mixture_key, config, report)
    mixed_noise(linear_key, config, report)


def neural_process(key: Array, config: Config, report: Report) -> None:
    """The log density on the RBF tasks of Nguyen and Grover, with each length equally often."""
    (shortest, longest), inputs = TNP_CONTEXT, priors.Uniform(-2.0, 2.0)

    def gp(lengthscale: Array | float, amplitude: Array | float) -> priors.GP:
        return priors.GP(kernels.RBF(lengthscale, amplitude), TNP_NOISE, 1, inputs=inputs)

    def task(key: Array, n: Array) -> tuple[icl.Prompt, icl.Gaussian]:
        task_key, key = jax.random.split(key)
        low, high = jnp.array([TNP_LENGTHSCALES, TNP_AMPLITUDES]).T
        known = gp(*jax.random.uniform(key, (2,), minval=low, maxval=high))
        prompt = known.sample(task_key, longest, QUERIES).prompt
        prompt = prompt.replace(mask=jnp.arange(longest) < n)
        return prompt, known.posterior(prompt)

    def score(out: icl.Gaussian | icl.GaussianMixture, oracle: icl.Gaussian) -> dict[str, Array]:
        return {"log_density": expected(out.log_prob, oracle)}

    axes = map(_cells, (TNP_LENGTHSCALES, TNP_AMPLITUDES), config.tnp_grid)
    grid = list(itertools.product(*axes))
    prior = priors.Mixture(
        [gp(a, b) for (a, _), (b, _) in grid], [a * b for (_, a), (_, b) in grid]
    )
    model, lengths = construct.from_prior(prior, longest), np.arange(shortest, longest + 1)
    scores = _scores(key, model, prior, task, score, lengths, config.tnp_tasks)
    _add(report, "tnp", {"published": published.TNP_D}, model, longest, scores)


def hyperparameters(key: Array, config: Config, report: Report) -> None:
    """The CRPS under the prior of Kang, Lee and Cheng, with each component equally often."""
    pairs = list(itertools.product(config.lengthscales, config.noises))

    def gp(lengthscale: Array | float, noise: Array | float) -> priors.GP:
        return priors.GP(kernels.RBF(lengthscale), noise, 16)

    def task(n: int, key: Array, pair: Array) -> tuple[icl.Prompt, icl.Gaussian]:
        prompt = gp(*pair).sample(key, n, config.mixture_queries).prompt
        return prompt, gp(*pair).posterior(prompt)

    def score(out: icl.Gaussian | icl.GaussianMixture, oracle: icl.Gaussian) -> dict[str, Array]:
        covered = oracle.cdf(out.quantile(0.75)) - oracle.cdf(out.quantile(0.25))
        return {"crps": expected(out.crps, oracle), "coverage": covered}

    prior = priors.Mixture([gp(*pair) for pair in pairs])
    for n in config.sizes:
        model, draw = construct.from_prior(prior, n), functools.partial(task, n)
        size_key = jax.random.fold_in(key, n)
        scores = _scores(size_key, model, prior, draw, score, pairs, config.mixture_tasks)
        _add(report, "mixture", {"published": published.MIXTURE_CRPS.get(n)}, model, n, scores)


def mixed_noise(key: Array, config: Config, report: Report) -> None:
    """Half the squared error above ridge with the true noise, on the tasks of Vladymyrov et al."""

    def task(levels: Array | None, key: Array, _: Array) -> tuple[icl.Prompt, icl.Point]:
        task_key, key = jax.random.split(key)
        noise = 5 * jax.random.uniform(key) if levels is None else jax.random.choice(key, levels)
        prompt = priors.Linear(LINEAR_DIM, noise).sample(task_key, LINEAR_CONTEXT, QUERIES).prompt
        return prompt, reference.ridge(noise**2 / LINEAR_CONTEXT, prompt)

    def score(out: icl.Point | icl.GaussianMixture, oracle: icl.Point) -> dict[str, Array]:
        return {"loss": (out.mean - oracle.mean) ** 2 / 2}

    laws = None, jnp.array([1.0, 3.0]), jnp.array([1.0, 3.0, 5.0])
    midpoints = 5 * (jnp.arange(config.noise_levels) + 0.5) / config.noise_levels
    for (name, theirs), levels, law_key in zip(
        published.MIXED_NOISE.items(), laws, jax.random.split(key, 3), strict=True
    ):
        noises = midpoints if levels is None else levels
        prior = priors.Mixture([priors.Linear(LINEAR_DIM, noise) for noise in noises])
        # A context's mean of |x|² is 10 ± 1.
        model = construct.from_prior(prior, LINEAR_CONTEXT, max_variance=2 * LINEAR_DIM)
        draw = functools.partial(task, levels)
        scores = _scores(law_key, model, prior, draw, score, [0], config.linear_tasks)
        del scores["oracle"]  # its loss is 0 by definition
        _add(report, "linear", {"noise": name, "published": theirs}, model, LINEAR_CONTEXT, scores)


def expected(score: Callable[[Array], Array], law: icl.Gaussian) -> Array:
    """The mean score of a label with this law, by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    labels = law.mean + jnp.sqrt(law.variance) * jnp.asarray(nodes, law.mean.dtype)[:, None]
    return jnp.asarray(weights / weights.sum(), labels.dtype) @ score(labels)


def stratified(values: np.ndarray) -> np.ndarray:
    """Takes a row of scores for each stratum, and removes the gaps between the strata's means.

    The usual standard error of the result is then the stratified one.
    """
    within = (values - values.mean(axis=1, keepdims=True)).ravel()
    return values.mean() + within * math.sqrt((values.size - 1) / (values.size - len(values)))


def _cells(ends: tuple[float, float], count: int) -> list[tuple[float, float]]:
    """The middle and the length of each piece of an interval that is cut geometrically."""
    edges = np.geomspace(*ends, count + 1).tolist()
    return [((a + b) / 2, b - a) for a, b in itertools.pairwise(edges)]


def _scores(
    key: Array,
    model: icl.Transformer,
    prior: priors.Mixture,
    task: Callable,
    score: Callable,
    strata: Sequence | np.ndarray,
    tasks: int,
) -> Scores:
    """Scores `tasks` tasks in each stratum. `task(key, stratum)` gives a prompt and the oracle."""

    def one(key: Array, stratum: Array) -> dict:
        prompt, oracle = task(key, stratum)
        outs = icl.predict(model, prompt), prior.posterior(prompt), oracle
        found = [score(out, oracle) | {"ok": out.ok} for out in outs]
        return jax.tree.map(jnp.mean, dict(zip(METHODS, found, strict=True)))

    of_task = jnp.repeat(jnp.asarray(strata), tasks, axis=0)
    found = each(one, jax.random.split(key, len(of_task)), of_task)
    return jax.tree.map(lambda a: stratified(np.asarray(a, float).reshape(-1, tasks)), found)


def _add(
    report: Report, table: str, labels: Row, model: icl.Transformer, n: int, scores: Scores
) -> None:
    ours, exact = (scores[name] for name in METHODS[:2])
    ours |= {f"{name}_above_exact": ours[name] - exact[name] for name in ours if name != "ok"}
    shape = {"components": model.head.width // 3, "depth": model.depth} | cost(model, n)
    for name, found in scores.items():
        report.add(
            table, {"method": name, "n": n} | labels | (shape if found is ours else {}), found
        )


def draw(tables: dict, figure: Figure) -> None:
    tnp, crps, coverage, linear = figure.subplots(1, 4)
    for axes, rows, x, y in (
        (tnp, tables["tnp"], "method", "log_density"),
        (linear, where(tables["linear"], method="constructed"), "noise", "loss"),
    ):
        names, theirs = ([row[field] for row in rows] for field in (x, "published"))
        mean, stderr = ([row[y][part] for row in rows] for part in ("mean", "stderr"))
        axes.errorbar(names, mean, stderr, fmt="o", markersize=3, label="ours")
        axes.plot(names, theirs, "k--" if axes is tnp else "kx", label="published")
        axes.set(ylabel=y, xmargin=0.2)
        axes.legend(fontsize=7)
    crps.plot(*zip(*published.MIXTURE_CRPS.items(), strict=True), "k--", label="published")
    plot(crps, tables["mixture"], "n", "crps", "method", log=False)
    plot(coverage, tables["mixture"], "n", "coverage", "method", log=False)
    coverage.axhspan(0.48, 0.52, color="k", alpha=0.08)
    tnp.tick_params("x", labelsize=8)
    tnp.set_title("Neural processes")
    crps.set_title("Mixed hyperparameters")
    coverage.set_title("The same, 50% intervals")
    linear.set(title="Mixed noise", xlabel="noise", ylim=(0, None))

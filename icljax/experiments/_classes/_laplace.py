"""How far the constructed latent GP is from the true posterior, which a long MCMC run finds."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax._core.linalg import cholesky, solve_lower
from icljax.distributions import log_bernoulli, log_poisson
from icljax.experiments._figures import panels
from icljax.experiments._report import Report, Settings
from icljax.experiments._tasks import each, predictions, sample

_THINNING, _LABELS = 5, 512  # larger counts are scored together, as one outcome


class Config(Settings):
    """Each of `cases` is a likelihood, the amplitude of an RBF kernel, and the prior mean."""

    tasks: int
    sweeps: int
    chains: int = 8
    context: int = 24
    queries: int = 8
    cases: tuple[tuple[str, float, float], ...] = (
        *(("bernoulli", amplitude, 0.0) for amplitude in (1.0, 3.0, 10.0)),
        *(("poisson", 1.0, mean) for mean in (-1.0, 1.0, 3.0)),
    )


PRESETS = {
    "smoke": Config(2, 500, 4, 6, 2, (("poisson", 1.0, 3.0),)),
    "cpu": Config(32, 2500),
    "paper": Config(256, 100_000),
}


def run(key: Array, config: Config, report: Report) -> None:
    with jax.enable_x64(True):
        for case, case_key in zip(
            config.cases, jax.random.split(key, len(config.cases)), strict=True
        ):
            likelihood, amplitude, mean = case
            kernel = icl.kernels.RBF(1.0, amplitude)
            gp = icl.priors.GP(kernel, 0.0, dim=2)
            prior = (
                icl.priors.Poisson(gp, mean) if likelihood == "poisson" else icl.priors.Linked(gp)
            )
            task_keys, chain_keys = jax.random.split(case_key, (2, config.tasks))
            prompts = sample(prior, task_keys, config.context, config.queries).prompt
            model = icl.construct.latent_gp(kernel, likelihood, 2, config.context, mean=mean)
            out = predictions(model, prompts)
            labels = {"likelihood": likelihood, "amplitude": amplitude, "mean": mean}
            scores = _compare(config, likelihood, kernel, mean, chain_keys, prompts, out)
            report.add("distances", labels | {"ok": bool(out.ok.all())}, scores)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compare(
    config: Config, likelihood: str, kernel: icl.kernels.Kernel, mean: Array, *batches: object
) -> dict[str, Array]:
    """Each task's scores. Those that end in `_error` are their Monte Carlo standard errors."""
    counts = likelihood == "poisson"
    log, labels = (log_poisson, _LABELS) if counts else (log_bernoulli, 2)
    grid = jnp.arange(labels, dtype=float)[:, None]

    def with_rest(masses: Array) -> Array:
        return jnp.concatenate([masses, 1 - masses.sum(0, keepdims=True)])

    def error(each_chain: Array) -> Array:
        return each_chain.std(0, ddof=1) / config.chains**0.5

    def scores(key: Array, prompt: icl.Prompt, out: icl.Counts) -> dict[str, Array]:
        f = draws(key, likelihood, kernel, mean, prompt, config.chains, config.sweeps)
        masses = each(lambda f: with_rest(jnp.exp(log(grid, f[:, None])).mean(0)), f)
        center, sd = f.mean((0, 1)), f.std((0, 1))
        found = {
            "shift": jnp.abs(out.latent.mean - center) / sd,
            "shift_error": error(f.mean(1)) / sd,
            "width": jnp.sqrt(out.latent.variance) / sd,
            "distance": jnp.abs(with_rest(jnp.exp(out.log_prob(grid))) - masses.mean(0)).sum(0) / 2,
            "distance_error": error(masses).sum(0) / 2,
        }
        return jax.tree.map(jnp.mean, found)

    return each(scores, *batches)


def draws(
    key: Array,
    likelihood: str,
    kernel: icl.kernels.Kernel,
    mean: Array,
    prompt: icl.Prompt,
    chains: int,
    sweeps: int,
) -> Array:
    """Draws of f at the queries from the true posterior, of shape (chains, draws, queries).

    Each sweep makes two moves of elliptical slice sampling, on the z for which f = mean + L·z. One
    ellipse is drawn from the prior. The other is from a widened Laplace approximation, which mixes
    faster when the data are informative. Both moves leave the true posterior unchanged.
    """
    n, points, counts = len(prompt.x), jnp.vstack([prompt.x, prompt.query]), likelihood == "poisson"
    identity, log = jnp.eye(len(points)), log_poisson if counts else log_bernoulli
    root = cholesky(kernel(points) + 1e-8 * identity)

    def log_posterior(z: Array) -> Array:
        f = mean + root[:n] @ z
        return jnp.sum(prompt.y * f - jnp.exp(f) if counts else log(prompt.y, f)) - z @ z / 2

    mode = icl.reference.latent_gp(kernel, likelihood, prompt.replace(query=points), mean=mean)
    center = solve_lower(root, mode.latent.mean[:, None] - mean)[:, 0]
    precision = cholesky((identity - jax.hessian(log_posterior)(center)) / 2)
    spread = solve_lower(precision, identity, transpose=True)

    def sweep(z: Array, key: Array) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        u = precision.T @ (_slice(first, log_posterior, z) - center)
        z = center + spread @ _slice(second, lambda u: log_posterior(center + spread @ u), u)
        return z, mean + root[n:] @ z

    def chain(key: Array) -> Array:
        keys = jax.random.split(key, 1 + sweeps + sweeps // 10)
        start = jax.random.normal(keys[0], center.shape)
        return jax.lax.scan(sweep, start, keys[1:])[1][-sweeps::_THINNING]

    return each(chain, jax.random.split(key, chains))


def _slice(key: Array, log_density: Callable[[Array], Array], z: Array) -> Array:
    """One move of elliptical slice sampling (Murray, Adams and MacKay, 2010)."""
    other_key, key = jax.random.split(key)
    other, uniform = jax.random.normal(other_key, z.shape), jax.random.uniform(key, (64,))

    def moved(angle: Array) -> Array:
        return z * jnp.cos(angle) + other * jnp.sin(angle)

    def excess(z: Array) -> Array:
        return log_density(z) + z @ z / 2

    def shrink(state: tuple) -> tuple:
        angle, low, high, i = state
        low, high = jnp.where(angle < 0, angle, low), jnp.where(angle < 0, high, angle)
        return low + (high - low) * uniform[i % 64], low, high, i + 1

    level, angle = excess(z) + jnp.log(uniform[0]), 2 * jnp.pi * uniform[1]
    start = angle, angle - 2 * jnp.pi, angle, 2
    return moved(jax.lax.while_loop(lambda s: excess(moved(s[0])) < level, shrink, start)[0])


def draw(tables: dict, figure: Figure) -> None:
    rows = tables["distances"]
    names = ["{likelihood}, amplitude {amplitude:g}, mean {mean:g}".format(**row) for row in rows]
    titles = {"shift": "error of f's mean, in deviations", "distance": "total variation of labels"}
    for axes, score in panels(figure, list(titles)):
        values, errors = ([row[score][part] for row in rows] for part in ("mean", "stderr"))
        axes.barh(names, values, xerr=errors, label="Laplace against MCMC")
        noise = [row[f"{score}_error"]["mean"] for row in rows]
        axes.plot(noise, names, "k|", markersize=12, label="Monte Carlo standard error")
        axes.set(xlabel=titles[score])
        axes.legend(fontsize=7)

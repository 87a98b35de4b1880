"""The spectrum against n, with and without normalisation, and the depth that it demands."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from icljax import construct, priors
from icljax.experiments._ppd import _shared
from icljax.experiments._rows import Row, plot, row
from icljax.model import Transformer, predict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DIM, SHALLOWEST, DEEPEST = 2, 4, 2**20


@dataclasses.dataclass(frozen=True)
class Config:
    sizes: tuple[int, ...]
    tasks: int
    tolerance: float = 1e-3


PRESETS = {
    "smoke": Config((2, 4), 2, 0.05),
    "cpu": Config((32, 64, 128, 256, 512), 24),
    "paper": Config((32, 64, 128, 256, 512, 1024, 2048), 256),
}


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    prior = _shared.rbf_prior(DIM)
    tables: dict[str, list[Row]] = {"spectrum": [], "depth": [], "exponent": []}
    logs: dict[str, list] = {}

    def record(table: str, labels: Row, kind: str, values: dict[str, np.ndarray]) -> None:
        tables[table].append(row(labels, values))
        for name, per_task in values.items():
            logs.setdefault(f"{name}, {kind}", []).append(np.log(per_task))

    guesses = {"richardson": 8, "chebyshev": 8}
    for n in config.sizes:
        exam = _shared.exam(jax.random.fold_in(key, n), prior, (n, n), config.tasks, 8)
        for kind in ("unnormalised", "normalised"):
            ends = np.array([extremes(x, kind == "normalised") for x in exam.tasks.prompt.x])
            values = {"top": ends[:, 1], "condition": ends[:, 1] / ends[:, 0]}
            record("spectrum", {"attention": kind, "n": n}, kind, values)
        for solver, guess in guesses.items():
            depths = needed(prior, exam, solver, config.tolerance, guess)
            guesses[solver] = 2 ** int(np.log2(np.median(depths)))
            record("depth", {"solver": solver, "n": n}, solver, {"depth": depths})
    for name, by_size in logs.items():  # tasks are independent, and so are their slopes
        slopes = np.polyfit(np.log(config.sizes), by_size, 1)[0]
        tables["exponent"].append(row({"quantity": name}, {"exponent": slopes}))
    return tables


def extremes(points: jax.Array, normalised: bool) -> np.ndarray:
    """The least and greatest eigenvalues of A or D⁻¹A. The least needs float64."""
    x = np.asarray(points, np.float64) / _shared.LENGTHSCALE
    matrix = np.exp(-np.sum((x[:, None] - x) ** 2, axis=-1) / 2) + _shared.NOISE**2 * np.eye(len(x))
    if normalised:
        matrix /= np.sqrt(np.outer(matrix.sum(1), matrix.sum(1)))
    return np.linalg.eigvalsh(matrix)[[0, -1]]


def needed(
    prior: priors.GP, exam: _shared.Exam, solver: str, tolerance: float, guess: int
) -> np.ndarray:
    """Each task's depth for the tolerance, between constructions whose depths double."""
    errors: dict[int, np.ndarray] = {}

    def measure(depth: int) -> None:
        if depth > DEEPEST:
            raise FloatingPointError(f"Rounding keeps {solver} above {tolerance}. Use float64.")
        n = exam.tasks.prompt.y.shape[1]
        model = construct.gp(prior.kernel, prior.noise, DIM, depth, n, solver=solver)
        errors[depth] = np.log(np.asarray(_error(model, exam)) / tolerance)

    measure(guess)
    while min(errors) > SHALLOWEST and (errors[min(errors)] <= 0).any():
        measure(min(errors) // 2)
    while len(errors) < 2 or not (errors[max(errors)] <= 0).all():
        measure(2 * max(errors))
    depths = np.array(sorted(errors))
    # A task counts as solved once no deeper model is worse. The log error falls about linearly.
    worst = np.maximum.accumulate([errors[depth] for depth in depths[::-1]])
    return np.array([np.interp(0, curve, depths[::-1]) for curve in worst.T])


@jax.jit
def _error(model: Transformer, exam: _shared.Exam) -> jax.Array:
    """The root mean square error of each task's means and variances."""

    def one(item: _shared.Exam) -> jax.Array:
        out, exact = predict(model, item.tasks.prompt), item.exact
        return jnp.sqrt(
            jnp.mean(jnp.append(out.mean - exact.mean, out.variance - exact.variance) ** 2)
        )

    return jax.lax.map(one, exam)


def draw(tables: dict, figure: "Figure") -> None:
    top, condition, depth = figure.subplots(1, 3)
    plot(top, tables["spectrum"], "n", "top", "attention")
    plot(condition, tables["spectrum"], "n", "condition", "attention")
    plot(depth, tables["depth"], "n", "depth", "solver")
    top.set_ylabel("top eigenvalue")
    condition.set_ylabel("condition number")

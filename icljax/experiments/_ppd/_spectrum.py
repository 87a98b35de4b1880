"""The spectrum against n, with and without normalisation, and the depth that it demands."""

import functools

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import construct, priors
from icljax.experiments._figures import plot
from icljax.experiments._ppd import _shared
from icljax.experiments._ppd._cost import cost
from icljax.experiments._ppd._shared import Exam
from icljax.experiments._report import Report, Row, Settings, where
from icljax.experiments._tasks import each

DIM, SHALLOWEST, DEEPEST = 2, 4, 2**20
WIDE, WIDE_DEEPEST = "newton_schulz", 64


class Config(Settings):
    """Newton–Schulz has `wide_sizes` of its own, since a logarithm shows only over a long range."""

    sizes: tuple[int, ...]
    wide_sizes: tuple[int, ...]
    tasks: int
    tolerance: float = 1e-3


PRESETS = {
    "smoke": Config((2, 4), (2, 4, 32), 2, 0.05),
    "cpu": Config((32, 64, 128, 256, 512), (8, 16, 32, 64, 128, 256, 512, 1024, 2048), 24),
    "paper": Config((32, 64, 128, 256, 512, 1024, 2048), tuple(2**i for i in range(3, 13)), 256),
}


def run(key: Array, config: Config, report: Report) -> None:
    prior = _shared.rbf_prior(DIM)
    logs: dict[str, list] = {}

    def record(table: str, labels: Row, kind: str, values: dict[str, np.ndarray]) -> None:
        report.add(table, labels, values)
        for name, per_task in values.items():
            logs.setdefault(f"{name}, {kind}", []).append(np.log(per_task))

    def labels(solver: str, n: int, depths: np.ndarray) -> Row:
        model = construct.gp(prior.kernel, prior.noise, DIM, round(depths.mean()), n, solver=solver)
        return {"solver": solver, "n": n} | cost(model, n)

    guesses = {"richardson": 8, "chebyshev": 8}
    for n in config.sizes:
        exam = _shared.exam_at(key, prior, n, config.tasks, 8)
        for kind in ("unnormalised", "normalised"):
            ends = np.array([extremes(x, kind == "normalised") for x in exam.tasks.prompt.x])
            values = {"top": ends[:, 1], "condition": ends[:, 1] / ends[:, 0]}
            record("spectrum", {"attention": kind, "n": n}, kind, values)
        for solver, guess in guesses.items():
            depths = needed(prior, exam, solver, config.tolerance, guess)
            guesses[solver] = 2 ** int(np.log2(np.median(depths)))
            record("depth", labels(solver, n, depths), solver, {"depth": depths})
    for name, by_size in logs.items():  # tasks are independent, and so are their slopes
        slopes = np.polyfit(np.log(config.sizes), by_size, 1)[0]
        report.add("exponent", {"quantity": name}, {"exponent": slopes})

    means: list[float] = []
    for n in config.wide_sizes:
        guess = round(means[-1]) if means else SHALLOWEST
        exam = _shared.exam_at(key, prior, n, config.tasks, 8)
        depths = needed_exactly(prior, exam, config.tolerance, guess)
        report.add("depth", labels(WIDE, n, depths), {"depth": depths})
        means.append(depths.mean())
    report.add("line", _line(config.wide_sizes, means))


def _line(sizes: tuple[int, ...], depths: list[float]) -> Row:
    """Depth against log₂ n. The slope's error comes from the sizes' scatter about the line.

    Tasks of one size round to whole layers alike, so their own scatter would understate it.
    """
    line, covariance = np.polyfit(np.log2(sizes), depths, 1, cov=True)
    misses = np.polyval(line, np.log2(sizes)) - depths
    slope, stderr, intercept, miss = (
        round(float(v), 4) for v in (line[0], covariance[0, 0] ** 0.5, line[1], abs(misses).max())
    )
    fit = {"per_doubling": {"mean": slope, "stderr": stderr}, "intercept": intercept}
    return {"solver": WIDE} | fit | {"largest_miss": miss}


def extremes(points: Array, normalised: bool) -> np.ndarray:
    """The least and greatest eigenvalues of A or D⁻¹A. The least needs float64."""
    x = np.asarray(points, np.float64) / _shared.LENGTHSCALE
    matrix = np.exp(-np.sum((x[:, None] - x) ** 2, axis=-1) / 2) + _shared.NOISE**2 * np.eye(len(x))
    if normalised:
        matrix /= np.sqrt(np.outer(matrix.sum(1), matrix.sum(1)))
    return np.linalg.eigvalsh(matrix)[[0, -1]]


def needed(prior: priors.GP, exam: Exam, solver: str, tolerance: float, guess: int) -> np.ndarray:
    """The depth that each task needs, interpolated between constructions whose depths double."""
    errors: dict[int, np.ndarray] = {}

    def measure(depth: int) -> None:
        if depth > DEEPEST:
            raise FloatingPointError(f"Rounding keeps {solver} above {tolerance}. Use float64.")
        errors[depth] = np.log(_errors(prior, exam, solver, depth) / tolerance)

    measure(guess)
    while min(errors) > SHALLOWEST and (errors[min(errors)] <= 0).any():
        measure(min(errors) // 2)
    while len(errors) < 2 or not (errors[max(errors)] <= 0).all():
        measure(2 * max(errors))
    depths = np.array(sorted(errors))
    # A task counts as solved once no deeper model is worse. The log error falls about linearly.
    worst = np.maximum.accumulate([errors[depth] for depth in depths[::-1]])
    return np.array([np.interp(0, curve, depths[::-1]) for curve in worst.T])


def needed_exactly(prior: priors.GP, exam: Exam, tolerance: float, guess: int) -> np.ndarray:
    """The depth that Newton–Schulz needs. Each is tried, since one layer squares its error."""
    for deepest in range(guess + 2, WIDE_DEEPEST, 2):
        solved = _errors(prior, exam, WIDE, deepest, every=True) <= tolerance
        if solved[:, -1].all():
            return deepest + 1 - np.logical_and.accumulate(solved[:, ::-1], axis=1).sum(axis=1)
    raise FloatingPointError(f"Rounding keeps {WIDE} above {tolerance}. Use float64.")


def _errors(
    prior: priors.GP, exam: Exam, solver: str, depth: int, every: bool = False
) -> np.ndarray:
    """The root mean square error of each task's means and variances, at this depth or `every`."""
    n = exam.tasks.prompt.y.shape[1]
    model = construct.gp(prior.kernel, prior.noise, DIM, depth, n, solver=solver)
    return np.asarray(_distances(model, exam, every))


@functools.partial(jax.jit, static_argnames="every")
def _distances(model: icl.Transformer, exam: Exam, every: bool) -> Array:
    """Reads only the moments, so that the diagnostics are never computed."""

    def one(prompt: icl.Prompt, exact: icl.Gaussian) -> Array:
        out = icl.predict_depths(model, prompt)[1] if every else icl.predict(model, prompt)
        squares = (out.mean - exact.mean) ** 2 + (out.variance - exact.variance) ** 2
        return (squares.mean(axis=-1) / 2) ** 0.5

    return each(one, exam.tasks.prompt, exam.exact)


def draw(tables: dict, figure: Figure) -> None:
    top, condition, depth, wide = figure.subplots(1, 4)
    plot(top, tables["spectrum"], "n", "top", "attention")
    plot(condition, tables["spectrum"], "n", "condition", "attention")
    plot(depth, tables["depth"], "n", "depth", "solver")
    rows, (line,) = where(tables["depth"], solver=WIDE), tables["line"]
    sizes, slope = [row["n"] for row in rows], line["per_doubling"]["mean"]
    fitted = line["intercept"] + slope * np.log2(sizes)
    wide.plot(sizes, fitted, "k--", linewidth=0.8, label=f"{slope:.2f} layers for each doubling")
    plot(wide, rows, "n", "depth", "solver", log=False, color="C2", linestyle="")
    for axes in (depth, wide):
        axes.tick_params("x", labelsize=7)
    top.set_ylabel("top eigenvalue")
    condition.set_ylabel("condition number")

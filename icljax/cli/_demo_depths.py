"""The demo's depth curves: a model of each solver at each depth, against the exact GP."""

from typing import NamedTuple

import jax
import numpy as np

import icljax as icl
from icljax.cli._sunspots import YEARS

# Each depth compiles a program. CG's are multiples of its three blocks a step, so none is idle.
SOLVERS = {
    "newton_schulz": ("Newton–Schulz", (4, 6, 7, 8, 9, 10)),
    "chebyshev": ("Chebyshev", (6, 12, 24, 48, 72, 96)),
    "cg": ("CG", (6, 12, 24, 48, 96, 192)),
    "richardson": ("Richardson", (6, 48, 192, 768, 1536, 3072)),
}


class Curve(NamedTuple):
    name: str
    width: int
    distances: dict[int, float]  # by the number of layers


def curves(kernel: icl.kernels.RBF, noise: float, prompt: icl.Prompt) -> list[Curve]:
    exact, found = icl.reference.gp(kernel, noise, prompt), []
    for solver, (name, depths) in SOLVERS.items():
        bounds = spectrum(kernel, noise, solver)
        models = [
            icl.construct.gp(kernel, noise, 1, depth, len(prompt.y), solver=solver, spectrum=bounds)
            for depth in depths
        ]
        distances = {model.depth: distance(model, prompt, exact) for model in models}
        found.append(Curve(name, models[0].registers.width, distances))
    return found


def spectrum(kernel: icl.kernels.RBF, noise: float, solver: str) -> tuple[float, float]:
    """Bounds for any context of distinct years: no eigenvalue exceeds the largest row sum.

    The default allows for every point being the same, which would slow all the solvers but CG.
    """
    lo, hi = noise**2, noise**2 + float(kernel(YEARS[:, None]).sum(axis=1).max())
    return (lo / hi, 1.0) if solver in ("richardson", "chebyshev") else (lo, hi)  # those normalise


def distance(model: icl.Transformer, prompt: icl.Prompt, exact: icl.Gaussian) -> float:
    """The root mean square error of the means and variances."""
    errors = np.subtract(_moments(model, prompt), (exact.mean, exact.variance))
    if not np.isfinite(errors).all():
        raise FloatingPointError(f"A model of {model.depth} layers gave no finite prediction.")
    return float(np.sqrt(np.mean(errors**2)))


@jax.jit
def _moments(model: icl.Transformer, prompt: icl.Prompt) -> tuple[jax.Array, jax.Array]:
    """Returns no diagnostics, so that they are not compiled. The demo measures the true error."""
    out = icl.predict(model, prompt)
    return out.mean, out.variance

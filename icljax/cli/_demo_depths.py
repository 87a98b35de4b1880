"""The demo's depth curves: each solver at several depths, against the exact GP."""

import functools
from typing import NamedTuple

import jax
import numpy as np

import icljax as icl
from icljax.cli._sunspots import YEARS

# CG's depths are multiples of its three blocks a step, so none is idle.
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
    """Given a spectrum, no solver's steps depend on its depth, so the deepest model serves all."""
    exact, found = icl.reference.gp(kernel, noise, prompt), []
    for solver, (name, depths) in SOLVERS.items():
        bounds, n = spectrum(kernel, noise, solver), len(prompt.y)
        model = icl.construct.gp(kernel, noise, 1, depths[-1], n, solver=solver, spectrum=bounds)
        errors = distances(model, prompt, exact, depths)
        found.append(Curve(name, model.registers.width, dict(zip(depths, errors, strict=True))))
    return found


def spectrum(kernel: icl.kernels.RBF, noise: float, solver: str) -> tuple[float, float]:
    """Bounds for any context of distinct years: no eigenvalue exceeds the largest row sum.

    The default allows for every point being the same, which would slow all the solvers but CG.
    """
    lo, hi = noise**2, noise**2 + float(kernel(YEARS[:, None]).sum(axis=1).max())
    return (lo / hi, 1.0) if solver in ("richardson", "chebyshev") else (lo, hi)  # those normalise


def distances(
    model: icl.Transformer, prompt: icl.Prompt, exact: icl.Gaussian, depths: tuple[int, ...]
) -> list[float]:
    """The root mean square error of the means and variances, at each depth."""
    mean, variance = _moments(model, prompt, depths)
    errors = np.hstack([mean - exact.mean[None], variance - exact.variance[None]])
    if not np.isfinite(errors).all():
        raise FloatingPointError(f"A model of {model.depth} layers gave no finite prediction.")
    return np.sqrt(np.mean(errors**2, axis=1)).tolist()


@functools.partial(jax.jit, static_argnames="depths")
def _moments(model: icl.Transformer, prompt: icl.Prompt, depths: tuple[int, ...]) -> tuple:
    """Returns no diagnostics, so that they are not compiled. The demo measures the true error."""
    _, out = icl.predict_depths(model, prompt, depths)
    return out.mean, out.variance

"""`icljax demo`: constructed GPs on three centuries of sunspot counts."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np

import icljax as icl
from icljax._core import outputs
from icljax.cli import _demo_depths, _demo_figures, _sunspots

LENGTHSCALES, NOISES = np.linspace(1, 3, 9), (0.075, 0.15, 0.3)
SHALLOW_DEPTH, STEPS = 4, 60


def run(out: Path) -> None:
    # In float64, so that the errors shown are the solvers', and not rounding.
    with outputs.writing(out, ["demo.png", "depth.png"]), jax.enable_x64(True):
        series = _sunspots.load()
        prompt = series.task.prompt
        sizes = f"{len(prompt.y)} years of context, {len(prompt.query)} held out"
        print(f"Yearly sunspot counts, 1700-2008 (NOAA): {sizes}.")
        lengthscale, noise = _pick(series, out / "demo.png")
        _compare(icl.kernels.RBF(lengthscale), noise, prompt, out / "depth.png")
    _pretrain(icl.kernels.RBF(lengthscale), noise, _sunspots.load().task.prompt)
    print(f"\n4. Saved {out / 'demo.png'} and {out / 'depth.png'}")


def _pick(series: _sunspots.Series, picture: Path) -> tuple[float, float]:
    """The lengthscale and noise to which the transformer gives most weight."""
    print("\n1. One forward pass picks the lengthscale and the noise, with no training")
    task, grid = series.task, list(itertools.product(LENGTHSCALES.tolist(), NOISES))
    kernels, noises = [icl.kernels.RBF(scale) for scale, _ in grid], [noise for _, noise in grid]
    model = icl.construct.gp_mixture(kernels, noises, dim=1, max_context=len(task.prompt.y))
    print(f"   {len(grid)} GPs side by side: {model.depth} layers, width {model.registers.width:,}")
    out = icl.predict(model, task.prompt)
    if not out.ok.all():
        raise FloatingPointError(f"A prediction was not ok: {out.diagnostics}")
    exact = icl.reference.gp_mixture(kernels, noises, task.prompt)
    weights = np.stack([out.weights[0], exact.weights[0]])  # every query has the same
    summed = weights.reshape(2, len(LENGTHSCALES), len(NOISES)).sum(axis=2)
    rows = zip(LENGTHSCALES, *summed, strict=True)
    _table(
        ("lengthscale, years", "transformer's weight", "exact weight"),
        ((f"{scale:.2f}", f"{ours:.6f}", f"{true:.6f}") for scale, ours, true in rows),
    )
    lengthscale, noise = grid[weights[0].argmax()]
    print(f"   The weights differ by at most {np.ptp(weights, axis=0).max():.1e}.")
    print(f"   Most goes to lengthscale {lengthscale:g} with noise {noise:g}.")
    print("   On the held-out years, in standardised units (± one standard error):")
    _table(
        ("", "squared error", "90% coverage"),
        [("transformer", *_scores(out, task)), ("exact", *_scores(exact, task))],
    )
    _demo_figures.mixture(picture, series, model, LENGTHSCALES, *summed)
    return lengthscale, noise


def _compare(kernel: icl.kernels.RBF, noise: float, prompt: icl.Prompt, picture: Path) -> None:
    print("\n2. That GP by four solvers: the RMS error of the held-out means and variances")
    print(
        "   Each column is one model, read out at several depths. A step of CG takes three layers."
    )
    print("   CG needs no bounds on the spectrum, and the other three get the same ones.")
    curves = _demo_depths.curves(kernel, noise, prompt)
    cells = [{depth: f"{value:.1e}" for depth, value in c.distances.items()} for c in curves]
    _table(
        ("layers", *(f"{curve.name}\nwidth {curve.width}" for curve in curves)),
        ((str(d), *(column.get(d, "") for column in cells)) for d in sorted(set().union(*cells))),
    )
    _demo_figures.depths(picture, curves, len(prompt.y))


def _pretrain(kernel: icl.kernels.RBF, noise: float, prompt: icl.Prompt) -> None:
    print(f"\n3. The weights also train: {SHALLOW_DEPTH} Chebyshev layers, on draws from that GP")
    n, prior = len(prompt.y), icl.priors.GP(kernel, noise, 1, inputs=_sunspots.distinct_years)
    shallow = icl.construct.gp(kernel, noise, 1, SHALLOW_DEPTH, n)
    before = icl.construct.learnable(shallow, scores=False)
    after = icl.pretrain(
        jax.random.key(0),
        before,
        prior,
        steps=STEPS,
        batch_size=4,
        context=n,
        queries=8,
        loss="kl",
        optimizer=icl.train.relative_adam(STEPS, 0.03),
        progress=True,
    ).model
    exact = icl.reference.gp(kernel, noise, prompt)
    errors = [_demo_depths.distances(m, prompt, exact, (m.depth,))[0] for m in (before, after)]
    print(f"   RMS error on the real years: {errors[0]:.1e} before, {errors[1]:.1e} after")


def _scores(out: icl.GaussianMixture, task: icl.Task) -> list[str]:
    covered = icl.analysis.coverage(out, task.target)
    estimates = map(icl.analysis.Estimate, ((out.mean - task.target) ** 2, covered))
    return [f"{estimate.mean:.3f} ± {estimate.stderr:.3f}" for estimate in estimates]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    import rich
    from rich.padding import Padding
    from rich.table import Table

    table = Table(*header, box=None)
    for row in rows:
        table.add_row(*row)
    rich.print(Padding.indent(table, 2))

"""The local polynomial construction: error against depth, and size against n."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from icljax import construct, priors, reference
from icljax.experiments._rows import Row, row, where
from icljax.model import Transformer, bind, distinct_blocks, predict, width

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BOUND, SMOOTHNESS = 3.0, 2.0
CASES = ((1, 1, 256, 0.3), (1, 3, 256, 0.5), (2, 2, 512, 0.7), (3, 3, 1024, 1.0))  # d, degree, n, h
VARIANTS: dict[str, dict] = {
    "default": {},
    "float32": {"dtype": "float32"},
    "gated products": {"products": "gated"},
    "relu attention": {"attention": "relu"},
    "softmax attention": {"attention": "softmax"},
}
SOLVERS = ("whitening", "chebyshev", "gd")


@dataclasses.dataclass(frozen=True)
class Config:
    tasks: int
    deepest: int  # a deeper model is built, but not run
    cases: tuple = CASES
    tolerances: tuple[float, ...] = (1e-2, 1e-4, 1e-6)
    solvers: tuple[str, ...] = SOLVERS
    variants: tuple[str, ...] = tuple(VARIANTS)
    sizes: tuple[int, ...] = (2**6, 2**8, 2**10, 2**12, 2**14)
    dims: tuple[int, ...] = (1, 2, 3)


PRESETS = {
    "smoke": Config(2, 0, CASES[:1], (1e-2,), ("gd",), ("gated products",), (256,), (2,)),
    "cpu": Config(16, 5000),
    "paper": Config(256, 10**7),
}


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    tables: dict[str, list[Row]] = {"variants": [], "solvers": [], "sizes": []}
    with jax.enable_x64(True):
        for dim, degree, n, bandwidth in config.cases:
            case = {"dim": dim, "degree": degree}
            build = functools.partial(
                construct.local_polynomial,
                dim=dim,
                degree=degree,
                bandwidth=bandwidth,
                max_context=n,
                bound=BOUND,
            )
            for name in config.variants:
                model = build(**VARIANTS[name])
                tables["variants"].append(
                    measured(case | {"variant": name}, model, key, config.tasks)
                )
            for solver, tolerance in itertools.product(config.solvers, config.tolerances):
                model = build(solver=solver, tolerance=tolerance)
                labels = case | {"solver": solver, "tolerance": tolerance}
                tasks = config.tasks if model.depth <= config.deepest else 0
                tables["solvers"].append(measured(labels, model, key, tasks))
        for dim, n in itertools.product(config.dims, config.sizes):
            bandwidth, error = reference.rate_bandwidth(n, SMOOTHNESS, dim, scale=1.5), 1 / n
            model = construct.local_polynomial(
                dim, 2, bandwidth, n, BOUND, tolerance=error / BOUND, derivatives=False
            )
            labels = {"dim": dim, "n": n, "parameters": parameters(model)}
            labels["earlier"] = round(n ** (dim / (2 * SMOOTHNESS + dim)), 1)
            tables["sizes"].append(measured(labels, model, key, config.tasks))
    return tables


def measured(labels: Row, model: Transformer, key: PRNGKeyArray, tasks: int) -> Row:
    """Adds the distance from the direct float64 fit, at one interior query in each task."""
    labels = labels | {"blocks": model.depth}
    if not tasks:
        return row(labels)
    errors, ok = _errors(model, jax.random.split(key, tasks))
    return row(labels | {"worst": float(f"{errors.max():.2g}")}, {"error": errors, "ok": ok})


@jax.jit
def _errors(model: Transformer, keys: PRNGKeyArray) -> tuple[jax.Array, jax.Array]:
    target = model.target
    assert isinstance(target, construct.LocalPolynomialTarget)

    def one(key: PRNGKeyArray) -> tuple[jax.Array, jax.Array]:
        prompt = priors.Holder(model.dim, 0.3, SMOOTHNESS).sample(key, target.max_context).prompt
        prompt = prompt.replace(y=jnp.clip(prompt.y, -BOUND, BOUND), query=prompt.query / 4)
        prompt = jax.tree.map(lambda a: a.astype(target.bound.dtype), prompt)
        exact = jax.tree.map(lambda a: a.astype(float), (target.bandwidth, prompt))
        out = predict(model, prompt)
        return jnp.abs(out.mean - reference.local_polynomial(target.degree, *exact).mean)[
            0
        ], out.ok[0]

    return jax.lax.map(one, keys)


def parameters(model: Transformer) -> int:
    """As the paper's class counts them: every block has dense Q, K and V and a ReLU layer."""
    side = model.registers.width
    hidden = max(
        width(b.feed_forward.hidden) for b in distinct_blocks(bind(model)) if b.feed_forward
    )
    return model.depth * (3 * side**2 + 2 * side * hidden)


def draw(tables: dict, figure: "Figure") -> None:
    depth, size = figure.subplots(1, 2)
    for color, (dim, degree, *_) in enumerate(CASES):
        for solver, marker in zip(SOLVERS, "os^", strict=True):
            found = where(tables["solvers"], dim=dim, degree=degree, solver=solver)
            if points := [(row["blocks"], row["error"]["mean"]) for row in found if "error" in row]:
                style = {"marker": marker, "color": f"C{color}", "markersize": 4}
                depth.loglog(*np.transpose(points), label=f"{dim, degree}, {solver}", **style)
    depth.set(xlabel="blocks", ylabel="distance from the direct fit", title="(d, degree), solver")
    if depth.lines:
        depth.legend(fontsize=7, ncols=2)
    for color, dim in enumerate(dict.fromkeys(r["dim"] for r in tables["sizes"])):
        found = where(tables["sizes"], dim=dim)
        for name, text, line in (("blocks", "blocks", "o-"), ("earlier", "n^(d/(2α+d))", ":")):
            sizes, values = np.transpose([(row["n"], row[name]) for row in found])
            size.loglog(sizes, values / values[0], f"C{color}{line}", label=f"d = {dim}, {text}")
    size.set(xlabel="n", ylabel="growth", title="Size at error 1/n")
    size.legend(fontsize=7)

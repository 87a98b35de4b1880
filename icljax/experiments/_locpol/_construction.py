"""The local polynomial construction: error against depth, and size against n."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import construct, priors, reference
from icljax.experiments._report import Report, Row, Settings, distinct, rounded, where
from icljax.model import bind, distinct_blocks, width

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
_built = functools.partial(construct.local_polynomial, derivatives=False)  # as the paper's claim is


class Config(Settings):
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


def run(key: Array, config: Config, report: Report) -> None:
    def add(table: str, labels: Row, model: icl.Transformer, run: bool = True) -> None:
        labels = labels | {"blocks": model.depth}
        if not run:
            return report.add(table, labels)
        errors, ok = _errors(model, jax.random.split(key, config.tasks))
        report.add(table, labels | {"worst": rounded(errors.max(), 2)}, {"error": errors, "ok": ok})

    with jax.enable_x64(True):
        for dim, degree, n, bandwidth in config.cases:
            case = {"dim": dim, "degree": degree}
            build = functools.partial(_built, dim, degree, bandwidth, n, BOUND)
            for name in config.variants:
                add("variants", case | {"variant": name}, build(**VARIANTS[name]))
            for solver, tolerance in itertools.product(config.solvers, config.tolerances):
                model = build(solver=solver, tolerance=tolerance)
                labels = case | {"solver": solver, "tolerance": tolerance}
                add("solvers", labels, model, run=model.depth <= config.deepest)
        for dim, n in itertools.product(config.dims, config.sizes):
            bandwidth, error = reference.rate_bandwidth(n, SMOOTHNESS, dim, scale=1.5), 1 / n
            model = _built(dim, 2, bandwidth, n, BOUND, tolerance=error / BOUND)
            labels = {"dim": dim, "n": n, "parameters": parameters(model)}
            labels["earlier"] = round(n ** (dim / (2 * SMOOTHNESS + dim)), 1)
            add("sizes", labels, model)


@jax.jit
def _errors(model: icl.Transformer, keys: Array) -> tuple[Array, Array]:
    """The distance from the direct float64 fit at one interior query in each task, and `ok`."""
    target = model.target
    assert isinstance(target, construct.LocalPolynomialTarget)

    def one(key: Array) -> tuple[Array, Array]:
        prompt = priors.Holder(model.dim, 0.3, SMOOTHNESS).sample(key, target.max_context).prompt
        prompt = prompt.replace(y=jnp.clip(prompt.y, -BOUND, BOUND), query=prompt.query / 4)
        prompt = jax.tree.map(lambda a: a.astype(target.bound.dtype), prompt)
        exact = jax.tree.map(lambda a: a.astype(float), (target.bandwidth, prompt))
        out, direct = icl.predict(model, prompt), reference.local_polynomial(target.degree, *exact)
        return jnp.abs(out.mean - direct.mean)[0], out.ok[0]

    return jax.lax.map(one, keys)


def parameters(model: icl.Transformer) -> int:
    """As the paper's class counts them: every block has dense Q, K and V and a ReLU layer."""
    side, blocks = model.registers.width, distinct_blocks(bind(model))
    hidden = max(width(block.feed_forward.output) for block in blocks if block.feed_forward)
    return model.depth * (3 * side**2 + 2 * side * hidden)


def draw(tables: dict, figure: Figure) -> None:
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
    for color, dim in enumerate(distinct(tables["sizes"], "dim")):
        found = where(tables["sizes"], dim=dim)
        for name, text, line in (("blocks", "blocks", "o-"), ("earlier", "n^(d/(2α+d))", ":")):
            sizes, values = np.transpose([(row["n"], row[name]) for row in found])
            size.loglog(sizes, values / values[0], f"C{color}{line}", label=f"d = {dim}, {text}")
    size.set(xlabel="n", ylabel="growth", title="Size at error 1/n")
    size.legend(fontsize=7)

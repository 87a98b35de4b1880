"""The cost of a GP with eight outputs, beside that of one. Each prediction has its diagnostics."""

import functools

import _measure
import jax

import icljax as icl

POINTS, DIM, NOISE, OUTPUTS, TOLERANCE = 512, 2, 0.2, 8, 1e-3
QUERIES = (1, 64)
SOLVERS = ("chebyshev", "newton_schulz", "cg", "reference")
CG_DEPTH = 3 + 3 * 60  # `gp_depth` allows for the worst spectrum, and so gives far more


def estimator(solver: str, kernel: icl.kernels.Kernel, outputs: int) -> icl.analysis.Estimator:
    if solver == "reference":
        return functools.partial(icl.reference.gp, kernel, NOISE)
    depth = icl.construct.gp_depth(
        kernel, NOISE, POINTS, TOLERANCE, solver=solver, derivatives=False
    )
    depth = CG_DEPTH if solver == "cg" else depth
    return icl.construct.gp(kernel, NOISE, DIM, depth, POINTS, solver=solver, outputs=outputs)


def case(solver: str, queries: int) -> dict:
    kernel, calls = icl.kernels.RBF(0.8), {}
    prior = icl.priors.GP(kernel, NOISE, DIM, outputs=OUTPUTS)
    many = prior.sample(jax.random.key(0), POINTS, queries).prompt
    for name, prompt in {"one": many.replace(y=many.y[:, 0]), "many": many}.items():
        model = estimator(solver, kernel, prompt.outputs)
        calls[name] = functools.partial(icl.predict, model, prompt)
    times = _measure.race(calls)
    error = float(abs(calls["many"]().mean - prior.posterior(many).mean).max())
    depth = getattr(model, "depth", None)
    return {"solver": solver, "depth": depth, "queries": queries, "error": error, "times": times}


def main() -> None:
    cases = [case(solver, queries) for queries in QUERIES for solver in SOLVERS]
    _measure.report("vector_labels", {"cases": cases})


if __name__ == "__main__":
    main()

"""The cost of predicting at 64 depths, beside that of the deepest alone."""

import functools
import json
import sys
import time

import _measure
import jax

import icljax as icl

POINTS, QUERIES, DIM, NOISE, DEPTHS = 256, 16, 2, 0.2, 64
KERNEL = icl.kernels.RBF(0.8)
GP_DEPTHS = {"richardson": 65, "chebyshev": 67, "cg": 195, "newton_schulz": 66}  # for 64 steps
SWEEP = range(4, 29)


def gp(depth: int, solver: str = "chebyshev") -> icl.Transformer:
    return icl.construct.gp(KERNEL, NOISE, DIM, depth, POINTS, solver=solver)


def case(name: str, model: icl.Transformer) -> dict:
    def moments(out: icl.Prediction) -> tuple:
        return out.mean, getattr(out, "variance", None)

    functions = {
        "deepest": icl.predict,
        "every": icl.predict_depths,
        "deepest_moments": jax.jit(lambda *given: moments(icl.predict(*given))),
        "every_moments": jax.jit(lambda *given: moments(icl.predict_depths(*given)[1])),
    }
    calls = {way: functools.partial(f, model, task()) for way, f in functions.items()}
    times = _measure.race(calls, rounds=7)
    assert len(calls["every"]()[0]) == DEPTHS
    return {"model": name, "depth": model.depth, "times": times}


def sweep(way: str) -> dict:
    """The first call, with its building and compiling, of a model for each depth."""
    prompt, start = task(), time.perf_counter()
    if way == "together":
        jax.block_until_ready(icl.predict_depths(gp, prompt, SWEEP))
    else:
        jax.block_until_ready([icl.predict(gp(depth), prompt) for depth in SWEEP])
    return {"depths": len(SWEEP), "seconds": round(time.perf_counter() - start, 1)}


def task() -> icl.Prompt:
    return icl.priors.GP(KERNEL, NOISE, DIM).sample(jax.random.key(0), POINTS, QUERIES).prompt


def main() -> None:
    models = {solver: gp(depth, solver) for solver, depth in GP_DEPTHS.items()}
    models["least_squares"] = icl.construct.least_squares(DIM, DEPTHS)
    models["init"] = icl.init(jax.random.key(0), DIM, width=64, depth=DEPTHS, loop=True)
    cases = [case(name, model) for name, model in models.items()]
    sweeps = {way: _measure.in_fresh_process(__file__, way) for way in ("together", "apart")}
    _measure.report("depths", {"cases": cases, "sweeps": sweeps})


if __name__ == "__main__":
    print(json.dumps(sweep(sys.argv[1]))) if sys.argv[1:] else main()

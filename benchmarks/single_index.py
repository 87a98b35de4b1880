"""The time of `construct.single_index` on one prompt, beside the same search by factorisations."""

import functools

import _measure
import jax

import icljax as icl

DIM, POINTS, QUERIES = 5, 30, 16
SIZES = ((42, 10), (6, 3), (168, 40))  # heads and steps; the first are the defaults


def case(heads: int, steps: int) -> dict:
    prior = icl.priors.MultiIndex(DIM, 0.01, icl.priors.Besov(1, 0, 3.0, levels=4))
    prompt = prior.sample(jax.random.key(0), POINTS, QUERIES).prompt
    model = icl.construct.single_index(DIM, POINTS, heads=heads, steps=steps)
    mean = jax.jit(lambda model, prompt: icl.predict(model, prompt).mean)
    calls = {
        "predict": functools.partial(icl.predict, model, prompt),
        "mean": functools.partial(mean, model, prompt),
        "reference": functools.partial(
            icl.reference.single_index, prompt, heads=heads, steps=steps
        ),
    }
    return {"heads": heads, "steps": steps, "times": _measure.race(calls)}


if __name__ == "__main__":
    _measure.report("single_index", {"cases": [case(*size) for size in SIZES]})

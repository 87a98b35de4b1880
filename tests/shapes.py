"""A short tour of the library with its annotations enforced. `test_shapes.py` runs it.

The hook must be installed before icljax is imported, so this needs a process of its own.
"""

import dataclasses
import functools
import inspect
import typing

import beartype
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

check = beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True, is_random=False))
jaxtyped = jaxtyping.jaxtyped


def enforce(target=None, *, typechecker):
    """What the hook applies to each function and class, in the place of `jaxtyped`."""
    if target is None:
        return functools.partial(enforce, typechecker=typechecker)
    if inspect.isclass(target):
        return by_fields(target, typechecker) if dataclasses.is_dataclass(target) else target
    if target.__annotations__.get("return") is typing.Self:  # beartype cannot resolve it here
        return target
    checked = jaxtyped(target, typechecker=typechecker)

    @functools.wraps(target)
    def call(*arguments, **keywords):
        # `Tied` and `PerLayer` stand for a value of the annotated type, checked once it is bound.
        names = {type(value).__name__ for value in (*arguments, *keywords.values())}
        return (target if names & {"Tied", "PerLayer"} else checked)(*arguments, **keywords)

    return call


def by_fields(kind, typechecker):
    """A dataclass may convert what it is given, so it is judged by what it stores."""
    original, names = kind.__init__, [field.name for field in dataclasses.fields(kind)]
    stored = enforce(functools.wraps(original)(lambda *_, **__: None), typechecker=typechecker)

    @functools.wraps(original)
    def initialize(self, *arguments, **keywords):
        original(self, *arguments, **keywords)
        stored(self, **{name: getattr(self, name) for name in names})

    kind.__init__ = initialize
    return kind


def tour():
    import optax

    import icljax as icl
    from icljax import analysis, construct, kernels, priors, reference, symbols

    # The sizes all differ, so that no axis can pass for another.
    key, (n, m, d) = jax.random.key(0), (7, 3, 2)
    prompt = icl.Prompt(np.ones((n, d)), [0] * n, np.ones((m, d)), mask=[1] * n)
    batch = icl.Prompt(np.ones((5, n, d)), np.ones((5, n)), np.ones((5, m, d)))
    icl.Task(batch, np.ones((5, m))).prompt.size  # noqa: B018
    kernel = kernels.RBF([1.0, 2.0]) + kernels.Matern()

    def run(function, *arguments, **keywords):
        jax.eval_shape(lambda prompt: function(*arguments, prompt, **keywords), prompt)

    def scores(model, prompt):
        out, y = icl.predict(model, prompt), jnp.zeros(m)
        return out.ok, out.log_prob(y), out.crps(y), analysis.coverage(out, y), out.quantile(0.1)

    run(lambda prompt: (kernel * kernels.Linear())(prompt.query, prompt.x))
    for attend in (icl.attention.linear, icl.attention.normalized, icl.attention.softmax):
        run(lambda p, attend=attend: attend(p.query, p.x, p.y[:, None], mask=p.mask))
    run(scores, functools.partial(reference.gp, kernel, 0.2))
    run(reference.ridge, 0.1)
    run(reference.local_polynomial, 1, 0.5)

    gp = construct.gp(kernel, 0.2, d, depth=4, max_context=n)
    run(scores, gp)
    run(icl.trace, gp)
    run(scores, construct.binned(gp, np.linspace(-2, 2, 6)))
    run(icl.predict, construct.least_squares(d, depth=4), fast=False)
    standard = jax.eval_shape(lambda: icl.init(key, d, 8, 1, 2, head=icl.heads.Gaussian()))
    jax.eval_shape(scores, standard, prompt)

    linear = priors.Linear(d, 0.1)
    besov = priors.Besov(1, 0.1, levels=2)
    for prior in (
        priors.Mixture([linear, linear]),
        priors.MultiIndex(d, 0.1, besov, "coordinates"),
    ):
        jax.eval_shape(functools.partial(prior.sample, n=n, m=m), key)
        run(scores, prior.posterior)
    jax.eval_shape(lambda: icl.evaluate(key, linear.posterior, linear, tasks=5, context=(4, n)))
    recipe = icl.train.Recipe(linear, optax.sgd(0.1), batch_size=5, context=n, queries=m)
    state = jax.eval_shape(icl.train.start, key, standard, recipe)
    jax.eval_shape(icl.train.step, key, state, recipe)

    run(analysis.iterates, "cg", 4)
    run(analysis.equivalent_kernel, reference.least_squares)
    str(analysis.Estimate(np.ones((4, 5))) - 1)
    strings = symbols.tokenize({"AB>": "A"}, {"AB>": ["yx>", "xy>"]}, vocabulary="wxyz>")
    jax.eval_shape(lambda: symbols.init(key, 5, 3, width=8, copy=True).errors(strings))
    jax.eval_shape(lambda: symbols.logistic_regression(jnp.eye(2), [1, -1], 0.5))


def a_wrong_shape_is_caught():
    from icljax import attention

    attention._apply = lambda rule, q, k, v, *_: v  # a row for each key, and not for each query
    with pytest.raises(jaxtyping.TypeCheckError, match=r"return value of .*attention\.normalized"):
        attention.normalized(jnp.ones((3, 2)), jnp.ones((7, 2)), jnp.ones((7, 1)))


if __name__ == "__main__":
    jaxtyping.jaxtyped = enforce
    with jaxtyping.install_import_hook("icljax", "__main__.check"):
        tour()
        a_wrong_shape_is_caught()

"""A run under `vmap`, `jit` or `grad`, whose state the host does not hold."""

import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from icljax._core.types import PyTree
from icljax.model import module_of, rolling
from icljax.train._driver import Callback, Run, builder
from icljax.train._recipe import Recipe
from icljax.train._step import State, step


def mapped_run(
    key: PRNGKeyArray,
    state: State,
    recipe: Recipe,
    runs: tuple[rolling.Repeat, ...],
    steps: int,
    log_every: int,
    evaluate_every: int | None,
    evaluate: Callable[[PyTree], dict],
    report: Callback | None,
) -> Run:
    """Takes the steps in one scan, or in several if anything must be done between them."""
    periods = [log_every] * bool(report) + [evaluate_every] * bool(evaluate_every)
    count, build, began = math.gcd(steps, *periods) or 1, builder(recipe), time.monotonic()
    losses, evaluations = [jnp.zeros(0)], []

    @jax.jit
    def advance(state: State) -> tuple:
        def one(state: State, _: None) -> tuple:
            return step(jax.random.fold_in(key, state.step), state, recipe)

        state, infos = jax.lax.scan(one, state, length=count)
        return state, jnp.where(infos.ok, infos.loss, jnp.nan), infos.gradient_norm[-1]

    for done in range(count, steps + 1, count):
        state, latest, norm = advance(state)
        losses.append(latest)
        scores = {}
        if evaluate_every and (done % evaluate_every == 0 or done == steps):
            scores = {"evaluation": evaluate(state.params)}
            evaluations.append({"step": done} | scores["evaluation"])
        if report and (scores or done % log_every == 0 or done == steps):
            window = losses[-((done - 1) % log_every + 1) // count :]
            numbers = {"loss": jnp.concatenate(window).mean(), "gradient_norm": norm} | scores
            numbers, params = on_host((numbers, rolling.unroll(state.params, runs)))
            for index in np.ndindex(numbers["loss"].shape):
                record = {
                    "step": done,
                    "index": index,
                    "seconds": round(time.monotonic() - began, 3),
                }
                record |= jax.tree.map(lambda a, index=index: float(a[index]), numbers)
                own = jax.tree.map(lambda a, index=index: jnp.asarray(a[index]), params)
                report(record, module_of(build(own)))
    params = rolling.unroll(state.params, runs)
    return Run(
        module_of(recipe._model(params)), params, jnp.concatenate(losses), tuple(evaluations)
    )


def is_compiling() -> bool:
    """Whether this code is being traced into a program, as by `jit`, and so has no values yet."""
    return isinstance(jnp.add(0, 0), jax.core.Tracer)


def on_host(tree: PyTree) -> PyTree:
    """The tree's values as NumPy arrays, with an axis in front for each `vmap` around the call."""
    found: list[PyTree] = []

    @jax.custom_batching.custom_vmap
    def fetch(tree: PyTree) -> None:
        jax.debug.callback(found.append, tree)

    @fetch.def_vmap
    def _(size: int, batched: list, tree: PyTree) -> tuple[None, None]:
        def spread(leaf: jax.Array, has_axis: bool) -> jax.Array:
            return leaf if has_axis else jax.lax.broadcast(leaf, (size,))

        return fetch(jax.tree.map(spread, tree, batched[0])), None

    fetch(jax.lax.stop_gradient(tree))
    jax.effects_barrier()
    return jax.device_get(found[0])

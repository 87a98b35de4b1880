"""A run under `vmap`, `jit` or `grad`, whose state the host does not hold."""

import math
import operator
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
from icljax.train._step import Info, State, step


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
    count = math.gcd(steps, log_every if report else 0, evaluate_every or 0) or 1
    losses, evaluations, build, began = [jnp.zeros(0)], [], builder(recipe), time.monotonic()

    def one(state: State, _: None) -> tuple[State, Info]:
        return step(jax.random.fold_in(key, state.step), state, recipe)

    advance = jax.jit(lambda state: jax.lax.scan(one, state, length=count))
    for done in range(count, steps + 1, count):
        state, infos = advance(state)
        losses.append(jnp.where(infos.ok, infos.loss, jnp.nan))
        numbers = {"gradient_norm": infos.gradient_norm[-1]}
        if evaluate_every and (done % evaluate_every == 0 or done == steps):
            numbers["evaluation"] = evaluate(state.params)
            evaluations.append({"step": done} | numbers["evaluation"])
        if report and ("evaluation" in numbers or done % log_every == 0 or done == steps):
            since = (done - 1) % log_every + 1
            numbers["loss"] = jnp.concatenate(losses[-since // count :]).mean()
            numbers, params = _on_host((numbers, rolling.unroll(state.params, runs)))
            common = {"step": done, "seconds": round(time.monotonic() - began, 3)}
            for index in np.ndindex(numbers["loss"].shape):
                own, weights = jax.tree.map(operator.itemgetter(index), (numbers, params))
                model = module_of(build(jax.tree.map(jnp.asarray, weights)))
                report(common | {"index": index} | jax.tree.map(float, own), model)
    params = rolling.unroll(state.params, runs)
    model = module_of(recipe._model(params))
    return Run(model, params, jnp.concatenate(losses), tuple(evaluations))


def is_compiling() -> bool:
    """Whether this code is being traced into a program, as by `jit`, and so has no values yet."""
    return isinstance(jnp.add(0, 0), jax.core.Tracer)


def _on_host(tree: PyTree) -> PyTree:
    """The tree's values as NumPy arrays, with an axis in front for each `vmap` around the call.

    Each `vmap` applies the rule below once, and outside them all the callback gets plain arrays.
    """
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

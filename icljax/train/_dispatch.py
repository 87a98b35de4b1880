"""Many steps in one call to the device."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, PRNGKeyArray

from icljax._core import compiling
from icljax._core.types import PyTree
from icljax.train._recipe import Recipe
from icljax.train._step import Info, State, step


def compiled_steps(most: int, layout: PyTree, everywhere: NamedSharding) -> jax.stages.Wrapped:
    """Compiles `(key, state, recipe, count) -> (state, infos)`, for any count up to `most`.

    It reuses the memory of the state that it is given, and ends early at a step that is not ok.
    """

    def run(key: PRNGKeyArray, state: State, recipe: Recipe, count: Array) -> tuple[State, Info]:
        def advance(carry: tuple) -> tuple:
            index, state, infos, _ = carry
            state, info = step(jax.random.fold_in(key, state.step), state, recipe)
            infos = jax.tree.map(lambda a, b: a.at[index].set(b.astype(a.dtype)), infos, info)
            return index + 1, jax.lax.with_sharding_constraint(state, layout), infos, info.ok

        infos = Info(jnp.zeros(most), jnp.zeros(most), jnp.zeros(most, bool))
        first = (jnp.zeros_like(count), state, infos, jnp.array(True))
        _, state, infos, _ = jax.lax.while_loop(lambda c: (c[0] < count) & c[3], advance, first)
        return state, infos

    quickly = compiling.options(list(everywhere.device_set))
    return jax.jit(
        run, donate_argnums=1, out_shardings=(layout, everywhere), compiler_options=quickly
    )

"""A Flax or Equinox module, as its weights and the way to put it together again."""

import functools
import inspect
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray

from icljax._core.pytree import Pytree, static
from icljax._core.types import PyTree
from icljax.prompt import Prompt

_NO_STATISTICS = (
    "The module keeps batch statistics, but it sees one task at a time and only its weights are "
    "carried from step to step. Use LayerNorm in place of BatchNorm."
)


class Network(Pytree):
    """A pytree of arrays, whatever else the module holds.

    Attributes:
        assemble: Takes the weights and a key for dropout, or None to turn that off.
    """

    weights: PyTree
    assemble: Callable[[PyTree, PRNGKeyArray | None], Callable] = static()

    def __call__(self, prompt: Prompt) -> PyTree:
        return function_of(self)(prompt)


def module_of(model: PyTree, key: PRNGKeyArray | None = None) -> PyTree:
    """What a `Network` was made of, with its present weights. Anything else is left as it is."""
    return model.assemble(model.weights, key) if isinstance(model, Network) else model


def function_of(model: PyTree, key: PRNGKeyArray | None = None) -> PyTree:
    """The same, ready to be called with a prompt alone."""
    if isinstance(model, Network) and _is(module := module_of(model, key), "equinox"):
        wanted = inspect.signature(module.__call__).parameters.get("key")
        if wanted and (key is not None or wanted.default is wanted.empty):
            return functools.partial(module, key=key)
    return module_of(model, key)


def as_network(model: PyTree, start: Callable[[], tuple] | None = None) -> PyTree:
    """Takes a module apart. `start` gives a key and a prompt, for a linen one with no weights."""
    if _is(model, "flax.nnx"):
        return _nnx(model)
    if _is(model, "flax.linen"):
        return _linen(model, start)
    return _equinox(model) if _is(model, "equinox") else model


def is_plain(model: PyTree) -> bool:
    """Whether it is a tree of numbers, with no keys, switches or functions among its leaves."""
    return all(
        type(leaf) in (int, float) or jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.number)
        for leaf in jax.tree.leaves(model)
    )


def _is(model: PyTree, library: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(library), "Module", ()))


def _nnx(module: PyTree) -> Network:
    from flax import nnx

    training, evaluating = nnx.clone(module), nnx.clone(module)
    training.train()
    evaluating.eval()
    weights, keys, rest = nnx.state(evaluating, nnx.Param, nnx.RngKey, ...)
    leaves, structure = jax.tree.flatten(keys)

    def assemble(weights: PyTree, key: PRNGKeyArray | None) -> Callable:
        if key is None:
            return nnx.merge(nnx.graphdef(evaluating), weights, keys, rest, copy=True)
        if jax.tree.leaves(nnx.state(training, nnx.BatchStat)):
            raise ValueError(_NO_STATISTICS)
        fresh = [
            jax.random.split(jax.random.fold_in(key, i), a.shape) for i, a in enumerate(leaves)
        ]
        return nnx.merge(
            nnx.graphdef(training), weights, jax.tree.unflatten(structure, fresh), rest, copy=True
        )

    return Network(weights, assemble)


def _linen(module: PyTree, start: Callable[[], tuple] | None) -> Network:
    names = inspect.signature(module.__call__).parameters

    def switches(training: bool) -> dict[str, bool]:
        known = {"deterministic": not training, "train": training, "training": training}
        return {name: value for name, value in known.items() if name in names}

    if module.scope is not None:
        module, variables = module.unbind()
    elif start is None:
        raise ValueError("This linen module has no weights. Pass module.bind(variables).")
    else:
        variables = jax.jit(functools.partial(module.init, **switches(False)))(*start())
    rest = {name: value for name, value in variables.items() if name != "params"}

    def apply(weights: PyTree, key: PRNGKeyArray | None, prompt: Prompt, **more: bool) -> PyTree:
        if key is not None and "batch_stats" in rest:
            raise ValueError(_NO_STATISTICS)
        rngs = None if key is None else {"params": key}  # Flax takes it for every other stream too
        return module.apply(rest | weights, prompt, rngs=rngs, **switches(key is not None), **more)

    def causal(
        weights: PyTree, key: PRNGKeyArray | None, prompt: Prompt, prefixes: bool = False
    ) -> PyTree:
        return apply(weights, key, prompt, prefixes=prefixes)

    assemble = functools.partial(Partial, causal if "prefixes" in names else apply)
    return Network({"params": variables.get("params", {})}, assemble)


def _equinox(module: PyTree) -> Network:
    import equinox

    weights, rest = equinox.partition(module, equinox.is_inexact_array)

    def assemble(weights: PyTree, key: PRNGKeyArray | None) -> Callable:
        return equinox.nn.inference_mode(equinox.combine(weights, rest), key is None)

    return Network(weights, assemble)

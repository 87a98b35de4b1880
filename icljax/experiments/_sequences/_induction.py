"""Measures of how far a model of two symbols works as the constructed induction head does.

The model has two layers of one head. Each measure follows the tokens that hold the symbols, which
come one place later if the tokens are shifted.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

import icljax as icl
from icljax.analysis import Estimate
from icljax.experiments._tasks import each


def compare(
    key: Array, model: icl.Transformer, constructed: icl.Transformer, prompts: icl.Prompt
) -> dict[str, Estimate]:
    """The model's attention, a probe of its first layer, and the effect of patching that layer."""
    (previous, keys, effect), (_, matches, wanted) = (
        _look(m, prompts) for m in (model, constructed)
    )
    size, symbol = Estimate(wanted**2), prompts.y[:, -2]
    tasks, n = prompts.y.shape
    probes = icl.analysis.probe(key, Partial(_last_symbol, model), _recall, 8 * tasks, n, queries=1)
    guess = _probed(probes, prompts)[:, 1, 0]
    return {
        "previous": Estimate(previous),
        "probe": Estimate((guess > 0.5) == symbol),
        "matching": Estimate(jnp.sum(keys * (matches > 0), axis=1)) / Estimate(keys.sum(axis=1)),
        "slope": Estimate(effect * wanted) / size,
        "missed": Estimate((effect - wanted) ** 2) / size,
    }


def _token(model: icl.Transformer, step: int | Array) -> int | Array:
    """The token that holds the symbol of this step."""
    return step + int(model.embedding.tokens == "shifted")


@jax.jit
def _look(model: icl.Transformer, prompts: icl.Prompt) -> tuple[Array, Array, Array]:
    """Layer 1's weight on the token before, layer 2's on each symbol, and the patch's effect."""

    def one(prompt: icl.Prompt) -> tuple[Array, Array, Array]:
        trace, n = icl.trace(model, prompt), len(prompt.y)
        first, second = (weights[0, 0, -1] for weights in trace.attention)
        return first[-2], second[_token(model, jnp.arange(n))], _effect(model, prompt, trace)

    return each(one, prompts)


def _effect(model: icl.Transformer, prompt: icl.Prompt, trace: icl.model.Trace) -> Array:
    """The change in P(next = 1) when each earlier token is misled about the symbol before its own.

    Its stream after layer 1 is taken from a sequence in which just that symbol is flipped. An
    induction head then counts what followed the other symbol.
    """

    def misled(step: Array) -> Array:
        y = prompt.y.at[step - 1].set(1 - prompt.y[step - 1])
        return icl.trace(model, prompt.replace(y=y)).stream[1, 0, _token(model, step)]

    steps = jnp.arange(1, len(prompt.y) - 1)
    stream = trace.stream.at[1, 0, _token(model, steps)].set(each(misled, steps))
    edit = icl.intervene.patch(trace.replace(stream=stream), layer=1)
    return (icl.predict(model, prompt, edit=edit).mean - icl.predict(model, prompt).mean)[0]


def _last_symbol(model: icl.Transformer, prompt: icl.Prompt) -> Array:
    """Each layer's stream at the token that holds the last symbol."""
    return icl.trace(model, prompt).stream[:, :, _token(model, len(prompt.y) - 1)]


def _recall(key: Array, n: int, m: int) -> icl.Task:
    """A chain, whose answer is the symbol before its last."""
    prompt = icl.priors.Markov().sample(key, n).prompt
    return icl.Task(prompt, prompt.y[-2:-1])


@jax.jit
def _probed(probes: Partial, prompts: icl.Prompt) -> Array:
    return each(probes, prompts)

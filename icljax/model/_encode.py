"""Reading a context once, and answering later queries from what each layer remembers of it."""

from typing import Any

import jax

from icljax._core import checks, limits
from icljax._core.pytree import Pytree
from icljax._core.types import Numbers
from icljax.distributions import Prediction
from icljax.model import _arithmetic, _optimise
from icljax.model._conclude import (
    checked_prediction,
    diagnose_each,
    read_out,
    target_reads_stream,
)
from icljax.model._maps import State
from icljax.model._optimise import Fast
from icljax.model._predict import rerunning
from icljax.model._prepare import check_arguments, embed, prepare
from icljax.model._run import Pass
from icljax.model._transformer import Transformer
from icljax.model._view import unpacked
from icljax.prompt import Prompt, sanitize


class Encoded(Pytree):
    """A context that a model has read, as every layer's memory of it. `encode` makes one."""

    model: Transformer
    prompt: Prompt
    memory: tuple
    context: State | None = None

    def predict(self, query: Numbers) -> Any:  # noqa: ANN401
        """What `icljax.predict` gives for these queries, without reading the context again."""
        query = checks.real("query", query).astype(self.prompt.dtype)
        prompt = self.prompt.replace(query=query)
        return limits.call_often(
            lambda: _arithmetic.job(self.model, prompt), _answer, (self, prompt)
        )


def encode(model: Transformer, prompt: Prompt) -> Encoded:
    """Reads a prompt's context once, for many later queries. The prompt's own are ignored.

    >>> model = icl.init(jax.random.key(0), dim=1, width=16, depth=2)
    >>> encoded = icl.encode(model, icl.Prompt([0, 1, 2], [1, 0, 1], query=[]))
    >>> encoded.predict(jnp.linspace(0, 2, 50)).mean.shape
    (50,)
    """
    check_arguments(model, prompt)
    if not model.shared:
        raise ValueError(
            "This model gives each query a sequence of its own, so there is no context to keep. "
            "Pass all the queries to predict, which shares what work it can."
        )
    return Encoded(model, *_arithmetic.call(_encode, model, prompt))


def paths_for_one_side() -> Fast:
    """The fast paths that work on the context and the queries in separate passes."""
    return _optimise.chosen({"scores": False, "liveness": False})


@jax.jit
def _encode(model: Transformer, prompt: Prompt) -> tuple[Prompt, tuple, State]:
    prompt, _ = sanitize(prompt.replace(query=prompt.query[:0]))
    model = prepare(model, prompt, fast := paths_for_one_side())
    stream = {"context": embed(model, prompt)["context"]}
    with _arithmetic.scope(model, fast):
        run = Pass.of(model, prompt, fast)
        stream, memory = run.fold(model.blocks, stream, record=lambda _, __, memories: memories)
    return (
        prompt,
        memory,
        unpacked(stream["context"], run.mask) if target_reads_stream(model) else {},
    )


@jax.jit
def _answer(encoded: Encoded, prompt: Prompt) -> Prediction:
    prompt, finite = sanitize(prompt)
    model = prepare(encoded.model, prompt, fast := paths_for_one_side())
    stream = {"query": embed(model, prompt)["query"]}
    with _arithmetic.scope(model, fast):
        stream, _ = Pass.of(model, prompt, fast).fold(model.blocks, stream, memories=encoded.memory)
    readouts = read_out(model, stream["query"], prompt)
    found = diagnose_each(model, prompt, encoded.context or {}, stream["query"], readouts)
    return checked_prediction(model, prompt, readouts, finite, found, rerunning(_optimise.chosen()))

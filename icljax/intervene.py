"""Changing a model's activations or weights, to test a claim about how it works.

Layers are numbered as in `Trace`: 0 is the embedding. The tokens are the context's n points, with
their padding, and then the queries. So `slice(n)` picks the context, and `slice(n, None)` the rest.
With `tokens="alternate"`, each point is two tokens.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core import checks
from icljax._core.types import Count, Numbers
from icljax.distributions import Prediction
from icljax.model import (
    Block,
    Edit,
    Stream,
    Trace,
    Transformer,
    bind,
    fitting,
    layers,
    predict,
    trace,
)
from icljax.prompt import Prompt

__all__ = ["ablate", "effects", "patch", "run_from", "up_to"]

Source: TypeAlias = Trace | Mapping[str, Numbers]
Names: TypeAlias = str | Sequence[str] | None
Tokens: TypeAlias = slice | int | Sequence[int] | Array | np.ndarray


def patch(
    source: Source, layer: Count, registers: Names = None, tokens: Tokens = slice(None)
) -> Edit:
    """An `edit` for `predict` or `trace` that overwrites some of the stream after one layer.

    Args:
        source: The `trace` of another prompt of the same shape, or a dict from registers to values.
        layer: It may be traced.
        registers: Those to take from the source. The default is all that it has.
        tokens: Any index of the tokens.

    >>> model = icl.construct.least_squares(dim=1, depth=3, step_size=0.5)
    >>> prompt, edit = icl.Prompt([1, -1], [2, -2], query=[1]), icl.intervene.patch({"fit": 0}, 2)
    >>> print(icl.predict(model, prompt).mean, icl.predict(model, prompt, edit=edit).mean)
    [1.75] [1.]
    """
    checks.instance("source", source, Trace | Mapping, "a trace, or a dict of registers")
    if checks.known(layer) is not None:
        layer = checks.integer("layer", layer, 0)
    if isinstance(source, Trace):
        _Patch({}, layer, tokens)._check_depth(len(source.stream) - 1)
        source = {name: source[name][layer] for name in source.registers.names}
    return _Patch({name: source[name] for name in _names(registers, source)}, layer, tokens)


def run_from(model: Transformer, prompt: Prompt, layer: Count, source: Source) -> Any:  # noqa: ANN401
    """The prediction when the layers after `layer` start from `source`, which sets every register.

    The prompt gives the shapes and the mask, and the diagnostics judge the result against it.
    """
    if isinstance(source, Mapping) and (missing := set(model.registers.names) - source.keys()):
        raise ValueError(f"The source lacks {sorted(missing)}. To set only some, use patch.")
    return predict(model, prompt, edit=patch(source, layer))


def up_to(model: Transformer, layer: int) -> Transformer:
    """The model's first `layer` layers, followed by its own read-out. No weight is tied."""
    return _with_layers(model, _layers(model, layer, 0)[:layer])


def ablate(model: Transformer, layer: int, part: int | str | None = None) -> Transformer:
    """The model in which one part of one layer writes nothing. No weight is tied.

    Args:
        model: Any model.
        layer: From 1. The other layers keep their numbers.
        part: A head, numbered as in `Trace.attention`; "attention"; "feed_forward"; or by default
            the whole block.

    >>> model = icl.construct.least_squares(dim=1, depth=3, step_size=0.5)
    >>> prompt = icl.Prompt([1, -1], [2, -2], query=[1])
    >>> print(icl.predict(icl.intervene.ablate(model, layer=2, part=0), prompt).mean)
    [1.5]
    """
    blocks = _layers(model, layer, 1)
    block = blocks[layer - 1]
    heads = [(i, j) for i, head in enumerate(block.attention) for j in range(head._heads)]
    named = [name for name in ("attention", "feed_forward") if getattr(block, name)]
    checks.one_of(f"A part of layer {layer}", part, (None, *named, *range(len(heads))))
    if part is None:
        block = Block()
    elif isinstance(part, str):
        block = block.replace(**{part: () if part == "attention" else None})
    else:
        (index, silent), attention = heads[part], list(block.attention)
        head = attention[index]
        kept = (np.arange(head._heads)[:, None] != silent).astype(np.float32)
        attention[index] = head.replace(output=head.output * kept)
        block = block.replace(attention=attention)
    return _with_layers(model, [*blocks[: layer - 1], block, *blocks[layer:]])


def effects(
    model: Transformer,
    prompt: Prompt,
    other: Prompt,
    measure: Callable[[Prediction], Array] = lambda out: out.mean,
    registers: Names = None,
    tokens: Tokens = slice(None),
) -> dict[str, Array]:
    """How much `measure` changes when one register, after one layer, is patched from `other`.

    Each register's array has the layers on its first axis, and then the measure's axes. It takes a
    forward pass for each layer and register, in one compiled program. `plot.effects` draws it.

    >>> model = icl.construct.least_squares(dim=1, depth=3, step_size=0.5)
    >>> prompt = icl.Prompt([1, -1], [2, -2], query=[1])
    >>> found = icl.intervene.effects(model, prompt, prompt.replace(y=[0, 0]))
    >>> print(found["y"][:, 0], found["fit"][:, 0])
    [-1.75 -1.5  -1.    0.  ] [ 0.   -0.25 -0.75 -1.75]
    """
    source = trace(model, other)
    names, count = _names(registers, source.registers.names), len(source.stream)
    if other.x.shape != prompt.x.shape or other.query.shape != prompt.query.shape:
        raise ValueError("The two prompts must have the same shapes. Pad the shorter one.")

    def measured(model: Transformer, prompt: Prompt, stream: Array, case: Array) -> Array:
        """The case after the last patches nothing, so an idle patch has an effect of exactly 0."""
        source = Trace(stream, (), model.registers)
        places = (jnp.where(case // count == i, case % count, -1) for i in range(len(names)))
        patches = [patch(source, at, name, tokens) for name, at in zip(names, places, strict=True)]

        def edit(layer: int, stream: Stream) -> dict:
            return {name: a for each in patches for name, a in each(layer, stream).items()}

        return jnp.asarray(measure(predict(model, prompt, edit=edit)))

    @jax.jit
    def run(model: Transformer, prompt: Prompt, stream: Array) -> Array:
        cases = jnp.arange(len(names) * count + 1)
        return jax.lax.map(lambda case: measured(model, prompt, stream, case), cases)

    found = run(model, prompt, source.stream)
    return dict(zip(names, jnp.split(found[:-1] - found[-1:], len(names)), strict=True))


@dataclasses.dataclass(frozen=True)
class _Patch:
    values: dict[str, Numbers]
    layer: Count
    tokens: Tokens

    def _check_depth(self, depth: int) -> None:
        if checks.known(self.layer) is not None and self.layer > depth:
            raise ValueError(f"There is no layer {self.layer}: the last is {depth}.")

    def __call__(self, layer: int, stream: Stream) -> dict[str, Array]:
        if isinstance(self.layer, int) and layer != self.layer:
            return {}
        for name in self.values:
            checks.one_of("A patched register", name, stream)
        chosen = self._chosen(next(iter(stream.values())).shape[1]) & (layer == self.layer)
        return {
            name: jnp.where(
                chosen, fitting(f"The source's {name!r}", a, stream[name]), stream[name]
            )
            for name, a in self.values.items()
        }

    def _chosen(self, count: int) -> Array:
        index = self.tokens if isinstance(self.tokens, slice) else checks.known(self.tokens)
        if index is None:
            return jnp.zeros((1, count, 1), bool).at[:, self.tokens].set(True)
        chosen = np.zeros(count, bool)
        with contextlib.suppress(IndexError):
            chosen[index] = True
        if not chosen.any():
            raise ValueError(f"tokens={self.tokens} does not pick from the {count} tokens.")
        return jnp.asarray(chosen[None, :, None])


def _names(registers: Names, known: Sequence[str] | Mapping) -> list[str]:
    names = [registers] if isinstance(registers, str) else known if registers is None else registers
    for name in names:
        checks.one_of("The register", name, known)
    return list(names)


def _layers(model: Transformer, layer: int, least: int) -> list[Block]:
    checks.instance("model", model, Transformer, "an icljax.Transformer")
    if checks.integer("layer", layer, least) > model.depth:
        raise ValueError(f"There is no layer {layer}: the last is {model.depth}.")
    return list(layers(bind(model)))


def _with_layers(model: Transformer, blocks: list[Block]) -> Transformer:
    return bind(model).replace(blocks=blocks, tied={})

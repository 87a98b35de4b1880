"""A model as text that a person can read."""

import collections
import itertools
import textwrap
from collections.abc import Hashable, Iterable, Iterator

import jax
import jax.numpy as jnp

from icljax._core import checks, text
from icljax._core.types import PyTree
from icljax.model import _loops
from icljax.model._equations import assignment, expression
from icljax.model._layers import Block, Layer, Loop
from icljax.model._maps import Reference, Tied, touched, width
from icljax.model._optimise.loops import is_matrix
from icljax.model._transformer import Transformer, bind, distinct_blocks, parameters

_LINE = 100


class _Text(str):
    """Shows as it prints, in a notebook too."""

    __repr__ = str.__str__


def summary(model: Transformer) -> str:
    """A table of the layers, with like ones in one row, and a construction's equations.

    In the equations, each token updates its own registers, i runs over the keys, and t counts a
    loop's turns. Attention and skips all read the layer's input, and the feed-forward step comes
    after "then". A very long equation ends in "…".

    >>> icl.summary(icl.construct.least_squares(dim=2, depth=8))
    Transformer(dim=2, depth=8, width=4, head=Point, parameters=9)
    registers: x[2] y fit
    tied: ridge=0 step_size=float32[8]
    Each query has a sequence of its own.
    <BLANKLINE>
    layers  heads     feed-forward  own parameters
    1–8     1 linear                0
    <BLANKLINE>
    layers 1–8
      fit += step_size[t]·Σᵢ ⟨x, xᵢ⟩·(y − fit)ᵢ/n
      fit += step_size[t]·(−ridge·fit)
    read-out: fit
    """
    checks.instance("model", model, Transformer, "an icljax.Transformer")
    rows, formulas = [["layers", "heads", "feed-forward", "own parameters"]], []
    names = set(model.registers.names)
    pairs = zip(_blocks(model.blocks, model.tied, [1]), distinct_blocks(bind(model)), strict=True)
    found = ((places, written, ready) for (places, written), ready in pairs)
    for _, group in itertools.groupby(found, lambda entry: _form(entry[1], entry[2], names)):
        places, blocks, (ready, *_) = zip(*group, strict=True)
        name = _numbers(sorted(itertools.chain(*places)))
        rows.append([name, *_columns(ready), f"{parameters(blocks):,}"])
        if lines := [_wrapped(line, "  ") for line in _equations(blocks[0], ready, names)]:
            formulas += [f"layer{'s' * (not name.isdecimal())} {name}", *lines]
    sizes = {name: width(model.registers[name]) for name in model.registers.names}
    registers = " ".join(name + f"[{size}]" * (size > 1) for name, size in sizes.items())
    tied = " ".join(f"{name}={_weights(value)}" for name, value in sorted(model.tied.items()))
    lines = [repr(model), _wrapped(f"registers: {registers}")]
    lines += [_wrapped(f"tied: {tied}")] * bool(tied)
    own = "Each query has a sequence of its own."
    lines += ["The queries share one sequence." if model.shared else own]
    lines += ["", text.table(rows)]
    if formulas:
        lines += ["", *formulas, _wrapped(f"read-out: {expression(model.readout)}")]
    return _Text("\n".join(lines))


def _blocks(part: PyTree, tied: dict, starts: list[int]) -> Iterator[tuple[list[int], PyTree]]:
    """Each distinct block as it was written, with the numbers of the layers that run it."""
    if isinstance(part, Tied):
        yield from _blocks(tied[part.name], tied, starts)
    elif isinstance(part, Loop):
        size = _loops.depth(part.block, tied)
        turns = [start + turn * size for start in starts for turn in range(part.length)]
        yield from _blocks(part.block, tied, turns)
    elif isinstance(part, tuple | list):
        for each in part:
            yield from _blocks(each, tied, starts)
            starts = [start + _loops.depth(each, tied) for start in starts]
    elif isinstance(part, Reference) and not isinstance(tied[part.name], Block):
        yield from ((places, part) for places, _ in _blocks(tied[part.name], tied, starts))
    else:
        yield starts, part


def _form(written: PyTree, ready: Block, names: set[str]) -> Hashable:
    """What like blocks share. Those that are written out must have the same equations too."""
    shapes = tuple(jnp.shape(leaf) for leaf in jax.tree.leaves(ready))
    return jax.tree.structure(ready), shapes, tuple(_equations(written, ready, names))


def _equations(written: PyTree, ready: Block, names: set[str]) -> Iterator[str]:
    """One for each layer, in which references keep their names. Dense matrices get none."""
    maps = [map_ for layer in ready._layers() for map_ in layer._maps().values()]
    if not isinstance(written, Block) or all(is_matrix(m) and touched([m]) == names for m in maps):
        return
    for stage, (_, layers) in enumerate(written._stages()):
        for layer in layers:
            if isinstance(layer, Reference):
                yield "then " * stage + expression(layer)
            else:
                yield "then " * stage + assignment(layer.output, layer._formula())


def _columns(block: Block) -> tuple[str, str]:
    """The table's entries under "heads" and "feed-forward". Our skips are too small to list."""

    def entry(layers: Iterable[Layer], usual: str) -> str:
        counts = collections.Counter[str]()
        for layer in layers:
            count, kind = layer._label()
            counts[kind + f" ({layer.keys})" * (layer.keys != usual)] += count
        return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())

    first = [*block.attention, *(layer for layer in block.skips if layer._has_users_code)]
    return entry(first, "context"), entry(filter(None, [block.feed_forward]), "self")


def _numbers(layers: list[int]) -> str:
    if len(layers) > 1 and layers[-1] - layers[0] == len(layers) - 1:
        return f"{layers[0]}–{layers[-1]}"
    return ", ".join(map(str, layers if len(layers) < 4 else [*layers[:2], "…", layers[-1]]))


def _weights(value: PyTree) -> str:
    shown = text.brief(value)
    return shown if len(shown) < 50 else f"{type(value).__name__}[{parameters(value):,}]"


def _wrapped(line: str, indent: str = "") -> str:
    options = {"initial_indent": indent, "subsequent_indent": indent + "    ", "placeholder": " …"}
    return textwrap.fill(line, _LINE, max_lines=5, **options)  # type: ignore[arg-type]

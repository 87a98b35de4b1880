"""The summary of a model."""

import jax
import jax.numpy as jnp
import parts
import pytest
from helpers import CONSTRUCTIONS, KEY

import icljax as icl
from icljax.model import Attention, Block, Embedding, FeedForward, Loop, Skip, Tied, concat


def test_a_standard_model_takes_a_few_lines():
    for loop in (False, True):
        model = icl.init(KEY, 2, width=16, depth=6, loop=loop)
        bare = model.replace(embedding=model.embedding.replace(ranges=None))
        count, text = sum(a.size for a in jax.tree.leaves(bare)), icl.summary(model)
        assert (
            repr(model)
            == f"Transformer(dim=2, depth=6, width=16, head=Point, parameters={count:,})"
        )
        assert text.splitlines()[-1].split()[:5] == ["1–6", "4", "softmax", "32", "gelu"]
        assert repr(text) == text
        assert len(text.splitlines()) < 8


def test_equations_say_what_the_maps_do():
    r = icl.Registers(x=2, y=1, one=1, a=1, b=2)
    head = Attention(r.x @ Tied("P"), r.x, r.y - r.a, r.a - 2 * r.b[0], "softmax", "causal")
    ff = FeedForward(concat(r.a + 1, -r.y), r.b, "gelu", gate=r.x[::-1])
    blocks = [Block(head, Skip(-(r.a - r.y), r.a), ff), Loop([Tied("step"), Block()], 3)]
    tied = {"P": jnp.eye(2), "step": Block(Attention(1, r.y, r.x, r.b, mean=True))}
    text = icl.summary(icl.Transformer(r, Embedding(2), blocks, r.a, tied=tied))
    assert text.splitlines()[-8:] == [
        "",
        "layer 1",
        "  Δ = (Σᵢ≤ⱼ exp⟨x·P, xᵢ⟩·(y − a)ᵢ)/(Σᵢ≤ⱼ exp⟨x·P, xᵢ⟩);  a += Δ, b[0] += −2·Δ",
        "  a += −(a − y)",
        "  then b += gelu([a + 1, −y])⊙x[1,0]",
        "layers 2, 4, 6",
        "  b += Σᵢ ⟨1, yᵢ⟩·xᵢ/n",
        "read-out: a",
    ]


@pytest.mark.parametrize(
    "make", [*CONSTRUCTIONS.values(), parts.nested], ids=[*CONSTRUCTIONS, "loops"]
)
def test_every_construction_has_a_short_summary_down_to_its_last_layer(make):
    model = make()
    lines = icl.summary(model).splitlines()
    assert len(lines) < 80
    assert max(map(len, lines)) <= 100
    assert [line for line in lines if line.startswith("layer")][-1].endswith(str(model.depth))
    assert "Tied(" not in "".join(lines)

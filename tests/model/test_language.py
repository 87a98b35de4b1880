"""Loops, activations, positions, slices and constants, against NumPy."""

import helpers
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import oracles
import parts
import pytest
from helpers import close
from scipy import special

import icljax as icl
from icljax.model import (
    Attention,
    Block,
    Embedding,
    FeedForward,
    Loop,
    PerLayer,
    Skip,
    Tied,
    concat,
)

pytestmark = pytest.mark.usefixtures("x64", "strict")
R = icl.Registers(x=3, y=1, one=1, s=1, out=3)
X = np.array([0.5, -2.0, 0.0])


def run(*blocks, **tied):
    """The query's `out`, which every pass must agree on."""
    model = icl.Transformer(
        R, Embedding(3), blocks, R.out @ np.array([[1.0], [7], [50]]), tied=tied
    )
    prompt = icl.Prompt([X + 1, X - 3], [2, 5], X)
    out = icl.trace(model, prompt)["out"][-1, 0, -1]
    for same in (model, icl.untie(model)):
        close(icl.predict(same, prompt).mean[0], out @ np.array([1.0, 7, 50]), 1e-12)
    return out


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("sigmoid", special.expit(X)),
        ("softmax", special.softmax(X)),
        ("softplus", np.log1p(np.exp(X))),
        ("exp", np.exp(X)),
        ("reciprocal", [2, -0.5, 0]),
        ("stop_gradient", X),
        (jnp.cumsum, np.cumsum(X)),
    ],
)
def test_activations(activation, expected):
    close(run(Block(feed_forward=FeedForward(R.x, R.out, activation))), np.array(expected), 1e-12)


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (lambda: Skip(R.x[::-1], R.out), X[::-1]),
        (lambda: Skip(R.x[[1, 1]], R.out[1:]), [0, -2, -2]),
        (lambda: Skip(R.x[:2], R.out[[2, 2]]), [0, 0, -1.5]),
        (lambda: Skip(R.x[-2], R.out), [-2, -2, -2]),
        (lambda: Skip(2 - R.x + R.x[0], R.out), 2.5 - X),
        (lambda: Skip(R.x + np.arange(3.0), R.out), X + np.arange(3)),
        (lambda: Skip(concat(R.x[1], 4, Tied("c")), R.out), [-2, 4, 9]),
        (lambda: Skip(sum([R.x, R.x]) - Tied("c"), R.out), 2 * X - 9),
        (lambda: Skip(R.x - Tied("v"), R.out), X - [1, 2, 3]),
        (lambda: Attention(1, R.y, 1, R.out), [7, 7, 7]),
        (lambda: Attention(1, 1, R.y, R.out, self_value=R.x), X + 7),
        (lambda: FeedForward(R.x[0], R.out, "reciprocal", gate=R.x), 2 * X),
        (lambda: FeedForward(R.x, R.out, gate=R.x[1], bias=jnp.array(1.0)), [-3, 0, -2]),
    ],
)
def test_slices_constants_and_scalars_that_broadcast(part, expected):
    field = {Skip: "skips", Attention: "attention", FeedForward: "feed_forward"}[type(part())]
    close(
        run(Block(**{field: part()}), c=9.0, v=np.array([1.0, 2, 3])),
        np.array(expected, float),
        1e-12,
    )


def test_nested_loops_take_their_weights_in_order():
    def affine(gain, offset):
        return Block(skips=[Skip(gain * R.out[0], R.out[0]), Skip(offset * R.one, R.out[0])])

    a, b, c = np.array([0.5, 2, 3]), np.array([1.0, -4]), np.arange(6.0).reshape(3, 2)
    inner = Loop([affine(PerLayer("b"), PerLayer("c", loops=2)), Block()], 2)
    value = 0
    for i in range(3):
        value += a[i] * value + 1
        for j in range(2):
            value += b[j] * value + c[i, j]
    assert run(Loop([affine(PerLayer("a"), 1.0), inner], 3), a=a, b=b, c=c)[0] == value
    assert parts.nested().depth == 3 + 3 * (1 + 2 * 2)


def operations(model):
    """The name and the results' shapes of each one in the model's gradient."""

    def walk(program):
        for step in program.eqns:
            yield step.primitive.name, [v.aval.shape for v in step.outvars]
            for inner in jax.extend.core.jaxprs_in_params(step.params):
                yield from walk(inner)

    gradient = jax.grad(lambda model: icl.predict(model, helpers.prompt(37)).mean.sum())
    return list(walk(jax.make_jaxpr(gradient)(model).jaxpr))


def test_nested_loops_compile_once_and_share_their_scores():
    r = icl.Registers(x=2, y=1, fit=1)
    smooth = Block(Attention(r.x, r.x, r.y - r.fit, r.fit, "normalized", kernel=Tied("kernel")))

    def model(blocks):
        tied = {"kernel": icl.kernels.RBF()}
        return icl.Transformer(r, Embedding(2), blocks, r.fit, tied=tied)

    small, large = (model([smooth, Loop([smooth, Loop([smooth, smooth], n)], n)]) for n in (2, 50))
    found = operations(large)
    assert len(operations(small)) == len(found)
    matrices = [name for name, shapes in found if any(s[-2:] == (37, 37) for s in shapes)]
    assert matrices.count("exp") == 1
    assert "scan" not in matrices  # their gradient is not added up turn by turn


def test_a_nested_model_can_be_made_learnable():
    model, prompt = parts.nested(), helpers.prompt()
    freed = icl.construct.learnable(model)
    assert freed.tied["block1_1_0_head0_kernel"].lengthscale.shape == (3, 2)
    close(icl.predict(freed, prompt).mean, icl.predict(model, prompt).mean, 1e-12)


@pytest.mark.parametrize("position", ["index", "one_hot"])
def test_positions_skip_the_padding(position):
    r = icl.Registers(x=1, y=1, position=1 if position == "index" else 3)
    model = icl.Transformer(r, Embedding(1, position=position), [], r.position[0])
    prompt = icl.Prompt([5, 6, 7, 8], [0, 0, 0, 0], [9], mask=[1, 0, 1, 1])
    expected = np.arange(4)[:, None] if position == "index" else np.eye(4, 3)
    close(icl.trace(model, prompt)["position"][0, 0, np.array([0, 2, 3, 4])], expected, 0)
    assert icl.predict(model, prompt).ok[0]
    longer = prompt.replace(mask=np.ones(4, bool))
    assert jax.jit(icl.predict)(model, longer).ok[0] == (position == "index")


def test_positions_at_every_prefix_and_from_an_encoded_context():
    r = icl.Registers(x=2, y=1, position=1, fit=1)
    block = Block(Attention(r.position, r.position, r.y, r.fit, keys="causal"))
    model = icl.Transformer(r, Embedding(2, position="index"), [block], r.fit, shared=True)
    _, y, _ = oracles.arrays(prompt := helpers.prompt(5))
    expected = np.array([n * np.arange(n) @ y[:n] for n in range(6)])
    close(icl.predict_prefixes(model, helpers.padded(prompt)).mean[1:6], expected[:5], 1e-12)
    close(icl.encode(model, prompt).predict(prompt.query).mean, expected[5], 1e-12)


def test_a_register_that_nothing_writes_is_named():
    r = icl.Registers(x=1, y=1, ones=1, fit=1)
    model = icl.Transformer(r, Embedding(1), [Block(Attention(r.ones, r.ones, r.y, r.fit))], r.fit)
    with pytest.warns(RuntimeWarning, match="'ones' is read, but nothing writes it.*mean one"):
        icl.predict(model, icl.Prompt([1], [1], [1]))


def loop(weight, **tied):
    return run(Loop(Block(skips=Skip(weight * R.x, R.out)), 2), **tied)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: R.x[3], r"\[3\] takes none of a map's 3"),
        (lambda: R.x[2:2], "takes none"),
        (lambda: run(Block(skips=Skip(R.x + R.x[:2], R.out))), r"widths \[3, 2\]"),
        (lambda: run(Block(skips=Skip(R.x, R.s))), "equally wide"),
        (lambda: Attention(R.x, R.x, R.y, R.s, "softmax", self_weight=R.s), "not a register"),
        (lambda: FeedForward(R.x, R.out, bias=R.s), "not registers"),
        (lambda: run(Block(feed_forward=FeedForward(R.x, R.out, bias=[1, 2]))), "are 3 units"),
        (lambda: Skip(R.x, 1.0), "output must be an expression"),
        (lambda: Block(R.x), "attention must be a layer; got Slot"),
        (lambda: Loop([Skip(R.x, R.out)], 2), "must be blocks or loops; got Skip"),
        (lambda: run(Skip(R.x, R.out)), "must be a Block or a Loop"),
        (lambda: loop(PerLayer("a", loops=2), a=np.ones((2, 2))), "inside only 1 loop"),
        (lambda: loop(PerLayer("a"), a=np.ones(3)), "its loop has 2 turns"),
        (lambda: R.matrix(Tied("a") * R.x), r"Put model.tied\['a'\] in its place"),
        (lambda: R.matrix(R.x @ Tied("a")), r"Put model.tied\['a'\] in its place"),
        (lambda: run(Block(feed_forward=FeedForward(R.x, R.out, jnp.sum))), "took 3 units"),
        (lambda: Embedding(1, position=True), "position must be one of"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_constant_needs_the_register_one():
    r = icl.Registers(x=1, y=1)
    with pytest.raises(ValueError, match="A constant is a multiple of that register"):
        icl.predict(icl.Transformer(r, Embedding(1), [], r.x + 1), icl.Prompt([1], [1], [1]))

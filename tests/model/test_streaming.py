"""A context that is read in pieces gives what it gives all at once."""

import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import parts
import pytest
from helpers import KEY, close

import icljax as icl
from icljax._core import cost
from icljax.model import Block, Loop, _encode

pytestmark = pytest.mark.usefixtures("x64", "strict")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def standard(dim=2, depth=2, **options):
    return helpers.made_up(dim, 4, depth, 2, hidden=0, norm=False, **options)


def own():
    """A user's layers of both kinds and an attention function, in a loop."""

    def mean(q, k, v, mask, positions):
        return mask.astype(v.dtype) @ v / (1 + positions[:, None].astype(v.dtype))

    model = standard(depth=1, attention=mean, causal=True)
    (block,), z = model.blocks, model.registers.stream
    layers = [*block.attention, parts.Decaying(z, z), parts.Elman(z, z, 0.3 * jnp.eye(4)[::-1])]
    return model.replace(blocks=Loop(block.replace(attention=layers), 2))


def earlier(**options):
    model = standard(**options)
    blocks = [b.replace(attention=b.attention[0].replace(keys="earlier")) for b in model.blocks]
    return model.replace(blocks=blocks)


MODELS = {
    "symbols": lambda: standard(0, attention=["gated_linear", "softmax"], symbols=3),
    "unordered": lambda: standard(depth=1, head=icl.heads.Bins(np.arange(-6.0, 7))),
    "alternate": lambda: standard(
        attention=["softmax", "delta"], tokens="alternate", positions="learned", max_context=12
    ),
    "earlier": lambda: earlier(attention=["delta", "softmax"], positions="relative", outputs=2),
    "own": own,
    "gp": lambda: icl.construct.gp(icl.kernels.RBF(), 0.5, 2, 6, 12, solver="gram_schmidt"),
    "markov": lambda: icl.construct.markov(3, 1, 0.4),
}


def sequence(model, n=12, padding=(0, 4, 5, 6, 7, 10)):
    """In pieces of four, the second is all padding."""
    rng, shape = np.random.default_rng(0), (n, model.outputs)
    symbols = isinstance(model.head, icl.heads.Categorical)
    y = rng.integers(3, size=shape).astype(float) if symbols else rng.normal(size=shape)
    x, mask = rng.normal(size=(n + 1, model.dim)), ~np.isin(np.arange(n), padding)
    x[:n][~mask], y[~mask] = np.nan, np.nan
    return icl.Prompt.sequence(y, x, mask=mask)


def piece(prompt, start, end):
    x, y, mask = (rows[start:end] for rows in (prompt.x, prompt.y, prompt.mask))
    return prompt.replace(x=x, y=y, mask=mask)


def flags(out):
    names = ("empty", "out_of_range", "diverged")
    found = {name: getattr(out.diagnostics, name) for name in names}
    return {
        name: np.zeros(out.ok.shape, bool) | np.asarray(False if a is None else a)
        for name, a in found.items()
    } | {"ok": np.asarray(out.ok)}


def same(found, expected, rows=slice(None), real=slice(None)):
    """Compares two predictions, in the `real` ones of some `rows` of the second."""
    for name in {"mean", "variance", "logits"} & vars(expected).keys():
        close(getattr(found, name)[real], getattr(expected, name)[rows][real], 1e-8)
    for name, flag in flags(expected).items():
        assert flags(found)[name][real].tolist() == flag[rows][real].tolist(), name
    if (bound := expected.diagnostics.error_bound) is not None:
        close(found.diagnostics.error_bound[real], bound[rows][real], 1e-8)


@pytest.mark.parametrize("name", [name if name == "symbols" else slow(name) for name in MODELS])
def test_pieces_with_padding_anywhere_equal_the_whole(name):
    model = MODELS[name]()
    prompt = sequence(model)
    first, nothing, last = (piece(prompt, start, start + 4) for start in (0, 4, 8))
    encoded = icl.encode(model, first).extend(nothing)
    whole = icl.predict_prefixes(model, prompt)
    same(encoded.predict_prefixes(last), whole, slice(8, None), last.mask)
    same(encoded.extend(last).predict(prompt.query), icl.predict(model, prompt))


@pytest.mark.slow
def test_a_stream_can_start_from_nothing_and_take_empty_pieces():
    model = MODELS["symbols"]()
    prompt = sequence(model)
    empty, rest = icl.Prompt.sequence([]), piece(prompt, 8, 12)
    encoded = icl.encode(model, empty).extend(empty)
    assert encoded.predict().diagnostics.empty.all()
    assert encoded.predict_prefixes(empty).logits.shape == (0, 3)
    alone = prompt.replace(mask=prompt.mask & (np.arange(12) >= 8))
    same(encoded.extend(rest).predict(), icl.predict(model, alone))


@pytest.mark.slow
def test_each_new_point_gets_its_own_bins_when_the_old_points_are_read_again():
    head = icl.heads.ScaledBins(np.arange(-2.0, 3))
    model = standard(depth=1, causal=True, outputs=2, head=head).replace(target=icl.model.Target())
    prompt = sequence(model)
    out = jax.eval_shape(lambda: in_pieces(model, prompt))
    assert (out.edges.shape, out.logits.shape) == ((4, 2, 5), (4, 2, 4))


def stream(model, prompt):
    """The predictions of a scan that takes one point at a time."""

    def step(encoded, point):
        point = prompt.replace(x=point[0][None], y=point[1][None], mask=point[2][None])
        return encoded.extend(point), encoded.predict_prefixes(point)

    start = icl.encode(model, piece(prompt, 0, 0))
    out = jax.lax.scan(step, start, (prompt.x, prompt.y, prompt.mask))[1]
    return jax.tree.map(lambda rows: rows[:, 0], out)


def in_pieces(model, prompt):
    encoded = icl.encode(model, piece(prompt, 0, 4)).extend(piece(prompt, 4, 8))
    return encoded.predict_prefixes(piece(prompt, 8, 12))


@pytest.mark.slow
def test_gradients_pass_through_the_memory():
    model = MODELS["symbols"]()
    prompt = sequence(model, padding=(0, 4, 5, 10))

    def slopes(run):
        return jax.jit(jax.grad(lambda model: run(model, prompt).probabilities[-1, 0]))(model)

    expected = slopes(icl.predict_prefixes)
    assert np.all(expected.blocks[0].attention[0].taps)
    close(slopes(in_pieces), expected, 1e-9)


@pytest.mark.slow
def test_the_flags_of_a_stream_are_those_of_the_whole():
    """A model with a measured range and a limit on its length, in a scan under vmap."""
    model = icl.init(KEY, 1, 4, 1, 1, attention="gated_linear", hidden=0, max_context=10)
    rng = np.random.default_rng(0)
    tasks = icl.Prompt(*(rng.normal(size=(400, 12, 1)) for _ in range(3)))
    ranges = jax.jit(jax.vmap(lambda task: model.embedding._range_of(model.head, task)))(tasks)
    model = model.replace(embedding=model.embedding._widened(ranges))
    x, y = rng.normal(size=(2, 6, 12))
    x[1, 3], y[2, 4], y[3], y[4, 5], x[5, 2] = 40, 1e3, 3.5, np.nan, np.inf
    prompts = icl.Prompt(x[..., None], y, x[:, :0, None], np.ones((6, 12), bool))
    both = jax.vmap(lambda prompt: (stream(model, prompt), icl.predict_prefixes(model, prompt)))
    found, expected = jax.jit(both)(prompts)
    same(found, expected, real=slice(4))
    assert found.ok.tolist() == expected.ok.tolist()
    assert found.ok.sum(axis=1)[np.array([0, 1, 2, 4, 5])].tolist() == [10, 2, 4, 5, 1]
    assert found.diagnostics.out_of_range[3, 8:].all()  # no label is far, but their mean is


def latest(head=None, gain=1.0, **options):
    """Predicts a multiple of the last label, and so forgets all the others."""
    size = 1 if head is None else head.classes
    r = icl.Registers(x=1, y=size, fit=size)
    block = Block(parts.Latest(r.y, gain * r.fit))
    embedding = icl.model.Embedding(1, **options)
    return icl.Transformer(r, embedding, block, r.fit, head or icl.heads.Point(), shared=True)


@pytest.mark.parametrize(
    ("model", "x", "y", "flag", "expected"),
    [
        (lambda: latest(x_limit=5), [1, 9, 1, 1], [1, 1, 1, 1], "out_of_range", [0, 1, 1, 1]),
        (lambda: latest(y_limit=5), [1, 2, 1, 1], [1, 9, 1, 1], "out_of_range", [0, 0, 1, 1]),
        (
            lambda: latest(icl.heads.Categorical(2)),
            [1, 2, 1, 1],
            [1, 7, 0, 1],
            "out_of_range",
            [0, 0, 1, 1],
        ),
        (lambda: latest(gain=200.0), [0, 1, 1, 1], [1, 9, 1, 9], "diverged", [0, 1, 1, 0]),
    ],
)
def test_a_flag_outlasts_the_point_that_raised_it(model, x, y, flag, expected):
    prompt, model = icl.Prompt(x, y, [], np.ones(4, bool)), model()
    found = jax.jit(stream)(model, prompt)
    assert getattr(found.diagnostics, flag).tolist() == expected


def test_padding_that_is_not_finite_inside_the_model_stays_hidden():
    """A piece with no real point is padded with x = 0, whose logarithm is infinite."""
    r = icl.Registers(x=1, y=1, log=1, fit=1)
    first = Block(feed_forward=icl.model.FeedForward(r.x, r.log, jnp.log))
    second = Block(icl.model.Attention(r.x, r.x, r.log, r.fit, "softmax", keys="causal"))
    model = icl.Transformer(r, icl.model.Embedding(1), [first, second], r.fit, shared=True)
    nothing, point = icl.Prompt([1, 1, 1], [0, 0, 0], [], [0, 0, 0]), icl.Prompt([3], [0], [])
    encoded = icl.encode(model, nothing).extend(point)
    close(encoded.predict([1]).mean, np.log(3), 1e-12)


def test_single_points_seldom_compile_and_the_room_is_bounded(monkeypatch):
    r = icl.Registers(x=1, y=1, fit=1)
    block = Block(icl.model.Attention(r.x, r.x, r.y, r.fit, keys="causal"))
    model = icl.Transformer(r, icl.model.Embedding(1), block, r.fit, shared=True)
    rooms, read = [], _encode._past.read
    monkeypatch.setattr(_encode._past, "read", lambda *a: rooms.append(a[-1]) or read(*a))
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    encoded = icl.encode(model, icl.Prompt(x[:5], y[:5], []))
    for i in range(5, 30):
        encoded = encoded.extend(icl.Prompt(x[i : i + 1], y[i : i + 1], []))
    close(encoded.predict([2.0]).mean[0], 2 * x @ y, 1e-12)
    assert rooms == [5, 8, 8, 16, 16, 32, 32]  # one program to grow, and one to fill


@pytest.mark.parametrize(("kind", "most"), [("delta", 1), ("softmax", 2)])
def test_old_points_are_not_read_again(kind, most, monkeypatch):
    monkeypatch.setattr(cost, "_FETCH", 0)  # count only the arithmetic
    point = icl.Prompt.sequence([1.0])
    model = jax.eval_shape(lambda: icl.init(KEY, 0, 1024, 1, attention=kind))

    def work(n):
        encoded = jax.eval_shape(icl.encode, model, icl.Prompt.sequence(np.zeros(n)))
        program = jax.jit(icl.model.Encoded.extend).trace(encoded, point)
        return cost.of(program.jaxpr.jaxpr).operations

    assert work(100) <= most * work(2)


def test_what_cannot_follow_a_context_is_refused():
    model = latest(icl.heads.Categorical(2), max_context=3)
    encoded = icl.encode(model, icl.Prompt([1, 2], [0, 1], []))
    batch = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), encoded)
    for call, message in (
        (lambda: encoded.extend([1.0]), "prompt must be an icljax.Prompt"),
        (lambda: encoded.extend(icl.Prompt.sequence([1])), "built with dim=1"),
        (lambda: encoded.extend(icl.Prompt([1], [[0, 1]], [])), "built with outputs=1"),
        (lambda: encoded.extend(icl.Prompt([1], [2], [])), "not one of the classes"),
        (lambda: encoded.predict_prefixes(icl.Prompt([1, 2], [0, 1], [])), "room for 3"),
        (lambda: encoded.extend(icl.Prompt([[[1]]], [[0]], [[[1]]])), "Use jax.vmap"),
        (lambda: batch.extend(icl.Prompt([1], [0], [])), "Use jax.vmap"),
        (lambda: batch.predict([1]), "Use jax.vmap"),
        (encoded.predict, "give those to predict at"),
    ):
        with pytest.raises(ValueError, match=message):
            call()

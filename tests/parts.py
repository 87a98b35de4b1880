"""Parts as a user would write them, from public names alone."""

import functools

import jax
import jax.numpy as jnp

import icljax as icl
from icljax.construct import solvers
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


def subclass(base, annotations=(), **attributes):
    return type("Mine", (base,), attributes | {"__annotations__": dict(annotations)})


class Cauchy(icl.kernels.Kernel):
    scale: float = 1.0

    def evaluate(self, a, b):
        return 1 / (1 + jnp.sum((a - b) ** 2) / self.scale**2)


class Polynomial(icl.kernels.Kernel):
    variance: float = 1.0
    degree: int = 2
    columns: tuple[int, ...] = (0, 1)

    def evaluate(self, a, b):
        columns = jnp.asarray(self.columns, int)
        return self.variance * (1 + jnp.sum(a[columns] * b[columns])) ** self.degree


class Laplace(icl.Prediction):
    mean: jax.Array
    spread: jax.Array
    diagnostics: icl.Diagnostics = icl.Diagnostics()

    @property
    def variance(self):
        return 2 * self.spread**2

    def log_prob(self, y):
        return -jnp.abs(y - self.mean) / self.spread - jnp.log(2 * self.spread)


class LaplaceHead(icl.heads.Head):
    gain: float = 1.0
    least: float = 0.01
    powers: tuple[int, ...] = icl.static(default=(1, 2))
    width, constants = 2, ("least",)

    def encode(self, y, shift, scale):
        return jnp.column_stack([((y - shift) / scale) ** p for p in self.powers])

    def predict(self, outputs, shift, scale):
        spread = self.least + jax.nn.softplus(self.gain * outputs[:, 1])
        return Laplace(shift + scale * outputs[:, 0], scale * spread)


class Damped(solvers.GPSolver):
    """Jacobi-like steps on the dual variables."""

    damping: float = 1.0
    name, least_depth = "damped", 4

    def build(self, problem, depth):
        r = problem.registers("a_y", "a_k", "r_y", "r_k", "mean", "variance")
        t, a = concat(r.y, r.k), concat(r.a_y, r.a_k)
        step = problem.preconditioned(r, -a, t - Tied("noise_variance") * a, Tied("eta") * a)
        blocks = [Block(problem.column(r, r.k)), Loop(Block(step), depth - 3), *problem.read_out(r)]
        eta = self.damping / problem.bounds()[1]
        return problem.model(r, blocks, concat(r.mean, r.variance), eta=eta)


class Decaying(icl.model.Layer):
    """Its memory is a recurrent state, so it cannot be made a row at a time."""

    value: icl.model.Map
    output: icl.model.Map
    keys = "causal"

    def remember(self, tokens):
        v = tokens.read(self.value)
        return jax.lax.scan(lambda s, row: (0.7 * s + row,) * 2, jnp.zeros_like(v[0]), v)[1]

    def update(self, tokens, memory, view):
        return jnp.tanh(view.last(memory))


class Latest(icl.model.Recurrent):
    """Copies the last value that a token sees."""

    value: icl.model.Map
    output: icl.model.Map

    def inputs(self, tokens):
        return tokens.read(self.value)

    def initial(self):
        return jnp.zeros(icl.model.width(self.value))

    def step(self, state, row):
        return row

    def read(self, state, row):
        return state


class Elman(Latest):
    """A recurrent network, whose state also counts its steps."""

    weight: jax.Array

    def initial(self):
        return {"units": super().initial() + 0.1, "steps": 0}

    def step(self, state, row):
        return {"units": jnp.tanh(self.weight @ state["units"] + row), "steps": state["steps"] + 1}

    def read(self, state, row):
        return state["units"] * jnp.cos(row + state["steps"].astype(row.dtype))


def descent(step_size, **options):
    r = icl.Registers(x=1, y=1, fit=1)
    block = Block(Attention(r.x, r.x, r.y - r.fit, Tied("eta") * r.fit, mean=True))
    return icl.Transformer(
        r, Embedding(1), [Loop(block, 3)], r.fit, tied={"eta": step_size}, **options
    )


def shrink(units):
    return units - jnp.clip(units, -1, 1)


def lasso(penalty, dim, steps, step_size=0.4):
    """Proximal gradient descent, with w on every token."""
    r = icl.Registers(x=dim, y=1, one=1, w=dim, fit=1)
    cut = Tied("threshold") * r.one
    descend = Attention(concat(1, -r.w), concat(r.y, r.x), r.x, Tied("eta") * r.w, mean=True)
    soften = FeedForward(concat(r.w - cut, -r.w - cut, r.w, -r.w), concat(r.w, -r.w, -r.w, r.w))
    last = Block(Attention(r.x, r.w, 1, r.fit, mean=True))
    return icl.Transformer(
        r,
        Embedding(dim),
        [Loop(Block(descend, feed_forward=soften), steps), last],
        r.fit,
        tied={"eta": jnp.asarray(step_size), "threshold": jnp.asarray(step_size * penalty / 2)},
        target=functools.partial(icl.reference.lasso, penalty),
    )


def nested(position=None, shared=False):
    """Every piece of the language at once. Its first inner head's scores never change."""
    r = icl.Registers(x=2, y=1, one=1, position=16 if position == "one_hot" else 1, u=2, s=1, fit=1)
    smooth = Attention(
        r.x,
        r.x,
        r.y - r.fit,
        PerLayer("inner") * r.fit,
        "normalized",
        kernel=Tied("kernel"),
        self_weight=jnp.array(0.5),
    )
    drift = Attention(r.u, r.u, r.fit, PerLayer("both", loops=2) * r.s, "softmax")
    soften = FeedForward(
        concat(r.s, r.x[1], 0.3), r.fit[[0, 0, 0]] * jnp.array([0.1, 0.2, -0.1]), "softmax"
    )
    move = FeedForward(r.x[::-1] + r.s, PerLayer("outer") * r.u, "sigmoid", gate=r.fit)
    mix = Attention(r.x, r.x, r.u, r.u.times(0.1), "kernel", kernel=Tied("kernel"), mean=True)
    inner = Loop([Block(smooth), Block(drift, feed_forward=soften)], 2)
    where = r.position[:3] if position == "one_hot" else r.position[[0, 0, 0]]
    blocks = [
        Block(feed_forward=FeedForward(r.x[0] - jnp.ones(1), r.u, "softplus")),
        *[Block(Attention(r.x[0], r.y, where, r.s[[0, 0, 0]].times(0.1), mean=True))]
        * bool(position),
        Loop([Block(mix, Skip(r.s, r.u.times(0.1)), move), inner], 3),
        Block(feed_forward=FeedForward(3 + r.u[0], r.fit, "reciprocal", gate=r.s)),
        Block(feed_forward=FeedForward(3 * r.u, r.fit[[0, 0]].times(0.1), shrink)),
    ]
    tied = {
        "kernel": icl.kernels.RBF(0.9),
        "inner": jnp.array([0.9, 0.5]),
        "outer": jnp.array([0.3, -0.2, 0.1]),
        "both": 0.1 * jnp.arange(6.0).reshape(3, 2),
    }
    return icl.Transformer(
        r, Embedding(2, position=position), blocks, r.fit, tied=tied, shared=shared
    )

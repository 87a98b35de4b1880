"""Tables drawn from random causal graphs, after Hollmann et al. (arXiv 2207.01848)."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.numerics import float_type, matmul
from icljax._core.pytree import field, static
from icljax._core.types import Count
from icljax.priors._classes import ClassPrior
from icljax.prompt import Prompt, Task

_LAYERS, _CLUSTERS, _SPARE, _BLOCK = 3, 2, 32, 2048
_REACH = 4.0  # standard deviations
_Numbers = TypeVar("_Numbers", Array, np.ndarray)


class Tabular(ClassPrior):
    """Tables whose columns are some of the nodes of a random, noisy network.

    In half of the tasks the class is a cause: it shifts the network's roots. In the rest it is an
    effect: a noisy function of a few columns, which may be cut into ordered classes. Columns are
    correlated, and some are skewed, discrete or irrelevant. Each is standardised, and squashed
    smoothly into ±4. Classes are often unequal. There is no `truth`.

    Attributes:
        dim, classes: The most that a task has. Each draws its own counts, more often small ones,
            and uses the first classes and any of the columns. The other columns are 0.
        active_dim, active_classes: Every task uses the first this many. They may be traced.
        dtype: Of the tasks.

    >>> task = icl.priors.Tabular(dim=4, classes=3, active_dim=2).sample(jax.random.key(0), n=50)
    >>> print(task.prompt.x.any(axis=0))
    [ True  True False False]
    """

    dim: int = field(converter=checks.integer, default=16, static=True)
    classes: int = static(default=10)
    active_dim: Count | None = dataclasses.field(default=None, kw_only=True)
    dtype: DTypeLike = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(dtype=float_type(self.dtype))

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Task:
        rows, nodes, draw = n + m + _SPARE, max(self.dim, 8), _Draws(key, self.dtype)
        size = 8 * (rows + nodes) * (nodes + self.classes) * jnp.dtype(self.dtype).itemsize
        check_memory(f"Drawing a table of {n + m:,} rows", size, "Use fewer rows or columns.")
        dim = 1 + (self.dim * draw.uniform() ** 1.3).astype(int)
        dim = dim if self.active_dim is None else jnp.asarray(self.active_dim)
        count = 2 + ((self.classes - 1) * draw.uniform() ** 2).astype(int)
        count = count if self.active_classes is None else self._count
        used, occurs = jnp.arange(self.dim) < dim, jnp.arange(self.classes) < count
        bias = jnp.where(occurs, draw.uniform() * draw.normal(self.classes), -jnp.inf)[None]

        cause, is_cause = jnp.argmax(bias + draw.gumbel(rows, self.classes), 1), draw.chance(0.5)
        centres = draw.normal(self.classes, nodes, _CLUSTERS)
        cluster = jnp.where(draw.chance(0.2), draw.chance(0.5, rows), False).astype(int)
        shift = draw.scale(0.15, 2.5) * centres[cause, :, cluster] * _relevance(draw, nodes)[None]
        x = _observed(draw, jnp.where(is_cause, shift, 0) + draw.normal(rows, nodes), self.dim)
        x = jnp.where(used[None], x, 0)
        y = jnp.where(is_cause, cause, _effect(draw, x, bias)).astype(x.dtype)
        x = squashed(_standardized(_distorted(draw, x)))
        x = jnp.where(used[None], x, 0)
        x = x[:, jnp.argsort(draw.uniform(self.dim))] if self.active_dim is None else x
        return Task(Prompt(x[:n], y[:n], x[n : n + m]), y[n : n + m])


def squashed(z: _Numbers) -> _Numbers:
    """Close to z up to 2, and never beyond ±4."""
    return z / (1 + (z / _REACH) ** 4) ** 0.25


class _Draws:
    """Independent random numbers from one key.

    Each call of a JAX generator is slow to compile, so small draws are cut from a shared block.
    """

    def __init__(self, key: PRNGKeyArray, dtype: DTypeLike):
        self._keys: Iterator[PRNGKeyArray] = (jax.random.fold_in(key, i) for i in itertools.count())
        self._dtype = dtype
        self._unused: dict[Callable, Array] = {}

    def _take(self, generator: Callable[..., Array], shape: tuple[int, ...]) -> Array:
        count = math.prod(shape)
        if count >= _BLOCK:
            return generator(next(self._keys), shape, self._dtype)
        block = self._unused.get(generator)
        if block is None or len(block) < count:
            block = generator(next(self._keys), (_BLOCK,), self._dtype)
            block = jax.lax.optimization_barrier(block)
        self._unused[generator] = block[count:]
        return jnp.reshape(block[:count], shape)

    def normal(self, *shape: int) -> Array:
        return self._take(jax.random.normal, shape)

    def uniform(self, *shape: int) -> Array:
        return self._take(jax.random.uniform, shape)

    def gumbel(self, *shape: int) -> Array:
        return self._take(jax.random.gumbel, shape)

    def chance(self, p: Array | float, *shape: int) -> Array:
        return self.uniform(*shape) < p

    def scale(self, low: float, high: float, *shape: int) -> Array:
        """Log-uniform."""
        return low * jnp.exp(math.log(high / low) * self.uniform(*shape))


def _standardized(z: Array) -> Array:
    return (z - z.mean(axis=0, keepdims=True)) / (z.std(axis=0, keepdims=True) + 1e-4)


def _relevance(draw: _Draws, *shape: int) -> Array:
    """Random weights with a mean square of 1. They may be nearly equal, or one may dominate."""
    weights = jnp.exp(1.5 * draw.uniform() * draw.normal(*shape))
    return weights / jnp.sqrt(jnp.mean(weights**2, axis=0, keepdims=True))


def _bent(draw: _Draws, z: Array) -> Array:
    """Applies one of four activations, chosen at random, to each column."""
    z = z + draw.normal(1, z.shape[1]) / 2
    choice = jnp.broadcast_to((4 * draw.uniform(1, z.shape[1])).astype("int32"), z.shape)
    return jax.lax.select_n(choice, jnp.tanh(2 * z), jnp.maximum(z, 0), jnp.abs(z), z * z / 2)


def _observed(draw: _Draws, roots: Array, dim: int) -> Array:
    """Runs a random layered network on `roots`, and returns `dim` of its nodes as the columns."""
    rows, nodes = roots.shape
    layers, bend = [_standardized(roots)], jnp.where(draw.chance(0.5), 0, draw.uniform() ** 2)
    for _ in range(_LAYERS - 1):
        # A few strong causes make the columns move together, as real measurements do.
        weights = draw.normal(nodes, nodes) * _relevance(draw, nodes, nodes)
        z = _standardized(matmul(layers[-1], weights * _relevance(draw, nodes)[:, None]))
        z = _standardized((1 - bend) * z + bend * _bent(draw, z))
        noise = draw.scale(0.05, 1.0) * draw.scale(0.5, 2.0, 1, nodes)
        layers.append(_standardized(z + noise * draw.normal(rows, nodes)))
    luck = draw.gumbel(_LAYERS, nodes) + 2 * draw.normal(_LAYERS, 1)
    return jnp.hstack(layers)[:, jnp.argsort(luck.ravel())[:dim]][:, jnp.argsort(draw.uniform(dim))]


def _effect(draw: _Draws, x: Array, bias: Array) -> Array:
    """Classes from a linear function of the columns plus, often, a small network."""
    (rows, dim), classes, units = x.shape, bias.shape[1], 6
    x = x * _relevance(draw, dim)[None]
    hidden = _standardized(matmul(x, draw.normal(dim, units) * _relevance(draw, dim, units)))
    network = _standardized(matmul(_bent(draw, hidden), draw.normal(units, classes)))
    bend = jnp.where(draw.chance(0.5), 0, draw.uniform())
    scores = (1 - bend) * _standardized(matmul(x, draw.normal(dim, classes))) + bend * network
    scores, noise = draw.scale(0.3, 12.0) * _standardized(scores), draw.gumbel(rows, classes)
    largest = jnp.argmax(scores + noise + bias * (1 + scores[:, 0].std() / 2), axis=1)

    latent, shares = scores[:, 0] + noise[:, 0] - noise[:, 1], jax.nn.softmax(bias[0])
    edges = jnp.quantile(latent[-_SPARE:], jnp.minimum(jnp.cumsum(shares) - shares, 1))
    ordered = jnp.sum((latent[:, None] > edges[None, 1:]) & jnp.isfinite(bias[:, 1:]), axis=1)
    names = jnp.argsort(jnp.where(jnp.isfinite(bias[0]), draw.uniform(classes), 2))
    return jnp.where(draw.chance(0.3), names[ordered], largest)


def _distorted(draw: _Draws, x: Array) -> Array:
    """Some columns become skewed, and some counts or flags."""
    dim = x.shape[1]
    skewed = jnp.exp(draw.uniform(1, dim) * jnp.clip(x, -4, 4))
    x = jnp.where(draw.chance(draw.uniform() ** 2, 1, dim), _standardized(skewed), x)
    flags = (x > draw.normal(1, dim) / 2).astype(x.dtype)
    coarse = jnp.where(draw.chance(0.5, 1, dim), flags, jnp.round(x * draw.scale(0.7, 2.0, 1, dim)))
    return jnp.where(draw.chance(0.8 * draw.uniform() ** 3, 1, dim), coarse, x)

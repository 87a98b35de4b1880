"""The moments of a frozen layer's attention matrix P, over its random scores g and h.

Each function takes a pattern, which is a string with its symbols numbered in order of appearance.
`given` returns features whose inner product, between two strings, is E[Pᵀ·P′].
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

_NODES, _MASSES = math.sqrt(3) * np.array([-1.0, 0, 1]), np.array([1, 4, 1]) / 6
INNER = 64  # draws of g for each draw of h
KEPT = 32  # patterns whose moments stay in memory


class Layer(NamedTuple):
    beta: float
    gamma: float
    key_query: float
    samples: int | None


def overlap(layer: Layer, a: tuple, b: tuple) -> np.ndarray:
    """C: the inner products of two strings' tokens."""
    return np.equal.outer(a, b) + layer.gamma**2 * np.eye(len(a))


def mean(layer: Layer, pattern: tuple) -> np.ndarray:
    if layer.samples is not None:
        return _sampled(layer, pattern)[0].mean(axis=0)
    roots = _roots(len(pattern))[:, None, None]
    return np.sum(roots * given(layer, pattern, ()).reshape(-1, len(pattern), len(pattern)), axis=0)


def given(layer: Layer, pattern: tuple, shared: tuple) -> np.ndarray:
    """The features, when the other string also has the symbols `shared`. P's columns are last."""
    if layer.samples is not None:
        center, effects, _ = _sampled(layer, pattern)
        found = np.concatenate([center[None], *(effects[s] for s in shared)])
        return found.reshape(-1, len(pattern)) / math.sqrt(layer.samples)
    found = np.moveaxis(_enumerated(layer, pattern), shared, range(-3 - len(shared), -3))
    for _ in range(max(pattern) + 1 - len(shared)):
        found = np.tensordot(_MASSES, found, 1)
    roots = _roots(len(shared) + len(pattern))[:, None]
    return (roots * found.reshape(len(roots), -1)).reshape(-1, len(pattern))


def remainder(layer: Layer, pattern: tuple) -> float:
    """What the features leave out of E tr[P·C·Pᵀ], for a string against itself."""
    return 0.0 if layer.samples is None else _sampled(layer, pattern)[2]


def _attention(layer: Layer, pattern: tuple, g: np.ndarray, h: np.ndarray) -> np.ndarray:
    logits = layer.beta * (g[..., list(pattern)] + layer.gamma * h)[..., None, :]
    logits = logits + layer.key_query * overlap(layer, pattern, pattern)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _grid(values: np.ndarray, count: int) -> np.ndarray:
    return np.array(list(itertools.product(values, repeat=count)))


@functools.cache
def _roots(count: int) -> np.ndarray:
    return np.sqrt(_grid(_MASSES, count).prod(axis=1))


@functools.lru_cache(maxsize=KEPT)
def _enumerated(layer: Layer, pattern: tuple) -> np.ndarray:
    """P, with an axis for each symbol's g and then one for all of h."""
    symbols = max(pattern) + 1
    g = _grid(_NODES, symbols).reshape(*[3] * symbols, 1, symbols)
    return _attention(layer, pattern, g, _grid(_NODES, len(pattern)))


@functools.lru_cache(maxsize=KEPT)
def _sampled(layer: Layer, pattern: tuple) -> tuple[np.ndarray, np.ndarray, float]:
    """At each draw of h: P's mean, and its parts along each symbol's two Hermite polynomials.

    The draws are fixed, and belong to the pattern and not to the symbols' names. So the kernel
    is still an inner product of features, and still exactly symmetric.
    """
    rng, count, symbols = np.random.default_rng(0), layer.samples or 0, max(pattern) + 1
    # Each score takes its three values in nearly their exact proportions.
    places = rng.permuted(np.tile((np.arange(count) + 0.5) / count, (len(pattern), 1)), axis=1)
    centers, effects, square = [], [], 0.0
    c = overlap(layer, pattern, pattern)
    for h in _NODES[np.searchsorted([1 / 6, 5 / 6], places.T)]:
        g = rng.choice(_NODES, (INNER, symbols), p=_MASSES)
        p = _attention(layer, pattern, g, h)
        polynomials = np.stack([g.T, (g.T**2 - 1) / math.sqrt(2)], axis=1)
        centers.append(p.mean(axis=0))
        effects.append(np.tensordot(polynomials, p - centers[-1], 1) / (INNER - 1))
        square += np.sum(p @ c * p) / INNER
    center, effect = np.array(centers), np.stack(effects, axis=2)
    kept = np.sum(center @ c * center) + np.sum(effect @ c * effect)
    return center, effect, max(0.0, square - kept) / count

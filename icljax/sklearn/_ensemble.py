"""Ensembles over subsets of a table, for a model that takes only so many rows and columns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_softmax, logsumexp

from icljax.distributions import Binned, Gaussian, GaussianMixture, Point, Prediction, gathered
from icljax.sklearn import _columns


class Member(NamedTuple):
    """A context as the model takes it, and the features that its columns are."""

    x: np.ndarray
    y: np.ndarray
    columns: np.ndarray


def rows(n: int, most: int, count: int, classes: np.ndarray | None = None) -> list[np.ndarray]:
    """`count` subsets of `most` rows, which overlap as little as they can. Each has every class."""
    if n <= most:
        return [np.arange(n)] * count
    order, shared = np.random.default_rng(0).permutation(n), np.arange(0)
    if classes is not None:
        shared = np.unique(classes[order], return_index=True)[1][: most - 1]
    rest = np.resize(np.delete(order, shared), (count, most - len(shared)))
    return [np.r_[order[shared], own] for own in rest]


def leads(x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """How far each column's relevance exceeds what chance would give the best of so many."""
    return np.maximum(_columns.relevance(x, targets) - math.log(4 * x.shape[1]), 0)


def columns(leads: np.ndarray, width: int, count: int) -> list[np.ndarray]:
    """`count` subsets of `width` columns. One with a clear lead is in nearly all of them."""
    if len(leads) <= width:
        return [np.arange(len(leads))] * count
    draws = 4 * np.log1p(leads) + np.random.default_rng(0).gumbel(size=(count, len(leads)))
    return list(np.sort(np.argsort(-draws)[:, :width]))


def mixed(outs: Sequence[Prediction]) -> Prediction:
    """The equal mixture of several predictions. Of any other kind than ours, it is their mean."""
    if len(outs) == 1:
        return outs[0]
    first, flags = outs[0], gathered(*(out.diagnostics for out in outs), shape=outs[0].mean.shape)

    def stacked(name: str) -> Array:
        return jnp.stack([getattr(out, name) for out in outs], axis=-1)

    if isinstance(first, Gaussian):
        return GaussianMixture(0 * stacked("mean"), stacked("mean"), stacked("variance"), flags)
    if isinstance(first, GaussianMixture):
        parts = log_softmax(stacked("logits"), axis=1), stacked("means"), stacked("variances")
        logits, means, variances = (part.reshape(len(part), -1) for part in parts)
        return GaussianMixture(logits, means, variances, flags)
    if isinstance(first, Binned):
        logits = logsumexp(log_softmax(stacked("logits"), axis=1), axis=-1)
        return Binned(jnp.atleast_2d(first.edges)[0], logits, first.tails, flags)
    return Point(stacked("mean").mean(axis=-1), flags)

"""The posterior of a Markov chain in NumPy and float64, from whole sequences' probabilities."""

import collections

import numpy as np
from scipy import special


def log_probability(y, symbols, order, alpha):
    """Of the whole sequence under one order: a Dirichlet integral for each history that occurs."""
    counts = collections.defaultdict(lambda: np.zeros(symbols))
    for t in range(order, len(y)):
        counts[tuple(y[t - order : t])][int(y[t])] += 1

    def log_beta(a):
        return special.gammaln(a).sum() - special.gammaln(a.sum())

    rows = sum(log_beta(c + alpha) - log_beta(np.full(symbols, alpha)) for c in counts.values())
    return rows - min(order, len(y)) * np.log(symbols)


def weights(y, symbols, orders, alpha):
    """The posterior probability of each order."""
    y = np.asarray(y).tolist()
    return special.softmax([log_probability(y, symbols, order, alpha) for order in orders])


def posterior(y, symbols, orders, alpha):
    """Of the next symbol."""
    y = np.asarray(y).tolist()
    logs = [[log_probability([*y, s], symbols, k, alpha) for k in orders] for s in range(symbols)]
    return special.softmax(special.logsumexp(logs, axis=1))


def prefixes(y, symbols, orders, alpha):
    """Of each symbol given those before it, and then of the next."""
    return np.array([posterior(y[:t], symbols, orders, alpha) for t in range(len(y) + 1)])


def sequence(n, symbols, seed=0):
    """Each symbol mostly repeats the one two steps back, so that no order is ruled out at once."""
    rng = np.random.default_rng(seed)
    y = rng.integers(symbols, size=n)
    for t in range(2, n):
        y[t] = y[t - 2] if rng.random() < 0.4 else y[t]
    return y.astype(float)


def padded(y):
    """The labels and their mask, with NaN padding before them, among them and after them."""
    mask = np.ones(len(y) + 3, bool)
    mask[[0, 3, -1]] = False
    labels = np.full(len(mask), np.nan)
    labels[mask] = y
    return labels, mask

"""Oracles for autoregression, the Kalman filter and TD(0), in NumPy, and series in raw units."""

from decimal import Decimal, localcontext

import numpy as np

_rng, _t = np.random.default_rng(0), np.arange(48.0)
RAW = {
    "prices": 3e5 * np.exp(np.cumsum(0.01 * _rng.normal(size=48))),
    "years": 1975 + _t,
    "trend": 1e3 + 40 * _t + _rng.normal(size=48),
    "constant": np.full(48, 1234.5),
    "zeros": 0 * _t,
    "timestamps": 1.7e9 + 86400 * _t,
    "outlier": np.where(_t == 20, 1e6, np.sin(_t)),
    "tiny": 1e-9 * np.sin(_t),
}


def autoregression(order, penalty, y, x=None):
    """Each label's prediction from those before it, by a new least-squares fit each time."""
    labels = np.asarray(y, float).reshape(len(y), -1)
    lags = [np.vstack([0 * labels[:lag], labels[:-lag]]) for lag in range(1, order + 1)]
    rows = np.hstack(lags if x is None else [np.asarray(x, float), *lags])
    below, zeros = penalty**0.5 * np.eye(rows.shape[1]), np.zeros((rows.shape[1], labels.shape[1]))

    def at(t):
        w = np.linalg.lstsq(np.vstack([rows[:t], below]), np.vstack([labels[:t], zeros]), rcond=0)
        return rows[t] @ w[0]

    return np.reshape([at(t) for t in range(len(y))], np.shape(y))


def kalman(a, c, q, r, y, drive=None, mean=None, covariance=None):
    """The textbook filter with 60 digits, one output at a time. The rows of `drive` are B·x."""
    exact = np.vectorize(lambda number: Decimal(float(number)), otypes=[object])
    labels, size = np.reshape(y, (len(y), -1)), len(a)
    drive = np.zeros((len(y), size)) if drive is None else drive
    mean = np.zeros(size) if mean is None else mean
    covariance = np.eye(size) if covariance is None else covariance
    a, c, q, r, labels, drive, s, p = map(exact, (a, c, q, r, labels, drive, mean, covariance))
    found = []
    with localcontext(prec=60):
        for label, push in zip(labels, drive, strict=True):
            m = np.concatenate([s + push, c @ (s + push)])
            v = np.block([[p, p @ c.T], [c @ p, c @ p @ c.T + r]])
            found.append((m[size:], np.diag(v)[size:]))
            for j, seen in enumerate(label, size):
                m, v = m + v[j] * (seen - m[j]) / v[j, j], v - np.outer(v[j], v[j]) / v[j, j]
            s, p = a @ m[:size], a @ v[:size, :size] @ a.T + q
    return np.array(found, float).swapaxes(0, 1).reshape(2, *np.shape(y))


def temporal_difference(discount, x, rewards, sizes=None):
    """The weights after each step, or the fixed point. There is one more state than rewards."""
    x, rewards = np.asarray(x, float), np.asarray(rewards, float)
    if sizes is None:
        return np.linalg.solve(x[:-1].T @ (x[:-1] - discount * x[1:]), x[:-1].T @ rewards)
    w = [np.zeros(x.shape[1])]
    for size in sizes:
        errors = rewards + discount * x[1:] @ w[-1] - x[:-1] @ w[-1]
        w.append(w[-1] + size * errors @ x[:-1] / max(len(rewards), 1))
    return np.array(w[1:])

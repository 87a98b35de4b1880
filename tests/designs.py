"""Prompts in raw units, whose columns are badly scaled, offset or nearly dependent."""

import jax.numpy as jnp
import numpy as np
import oracles

import icljax as icl

DESIGNS = ("scaled", "offset", "near", "powers", "collinear", "wide")


def design(kind, seed, dtype, dim=4, rows=24, orders=6):
    """A padded prompt, with columns that differ by up to `orders` powers of ten either way."""
    rng, digits = np.random.default_rng(seed), -np.log10(np.finfo(dtype).eps)
    n = rng.integers(1, dim + 1) if kind == "wide" else rng.integers(dim + 1, rows + 1)
    x = rng.normal(size=(rows + 3, dim))
    y = x @ rng.normal(size=dim) + rng.normal() + rng.choice([0, 1]) * rng.normal(size=len(x))
    if kind == "offset":
        x[:, 0], x[:, -1] = 1, x[:, -1] + 10 ** rng.uniform(0, digits - 1)
    elif kind == "near":
        x[:, -1] = x[:, 0] + 10 ** -rng.uniform(0, digits + 1) * x[:, -1]
    elif kind == "powers":
        x = (x[:, :1] + 10 ** rng.uniform(-1, digits / 4)) ** np.arange(dim)
    elif kind == "collinear":  # in the context alone, so that the choice of solution shows
        x = np.round(100 * x)
        x[:rows, -1] = x[:rows, :2] @ rng.integers(-3, 4, 2)
    x = x * 2.0 ** np.round(3.3 * orders * rng.uniform(-1, 1, dim))
    arrays = (jnp.asarray(a, dtype) for a in (x[:rows], y[:rows], x[rows:]))
    return icl.Prompt(*arrays, np.arange(rows) < n)


def unpadded(prompt):
    x, y, query = oracles.arrays(prompt)
    return x[prompt.mask], y[prompt.mask], query


def trend(offset, unit, seed, dtype, n=24):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, n + 4)
    x[: seed % 3 * 4] = x[-1] + 1e-4 * rng.normal(size=seed % 3 * 4)  # near copies
    y = np.sin(x) + 0.1 * rng.normal(size=n + 4) + seed % 2 * 50
    return icl.Prompt(
        *(jnp.asarray(a, dtype) for a in (offset + x[:n], unit * y[:n], offset + x[n:]))
    )

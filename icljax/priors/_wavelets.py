"""Wavelet bases on [0, 1]. Each is a list of blocks of functions, one block for each level."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from icljax._core.numerics import matmul

_SUPPORT, _TABLE_LEVEL = 11, 13  # of Daubechies-6, whose tables have 2¹³ entries in each unit


class Basis(NamedTuple):
    """`sizes(levels)` counts each level's functions, and `blocks(t, levels)` evaluates them."""

    sizes: Callable[[int], list[int]]
    blocks: Callable[[Float[Array, " n"], int], list[Float[Array, "n size"]]]


def _meyer_sizes(levels: int) -> list[int]:
    return [2] + [2**j for j in range(1, levels)]


def _meyer_blocks(t: Array, levels: int) -> list[Array]:
    """Periodic Meyer wavelets are finite cosine sums. The constant joins level 0."""
    blocks = []
    for level in range(levels):
        frequencies, matrix = _meyer_spectrum(level)
        turns = t[:, None] * jnp.asarray(frequencies.astype(t.dtype))[None]
        angles = 2 * math.pi * (turns - jnp.round(turns))
        waves = jnp.hstack([jnp.cos(angles), jnp.sin(angles)])
        blocks.append(matmul(waves, jnp.asarray(matrix.astype(t.dtype))))
    return [jnp.hstack([jnp.ones_like(blocks[0]), blocks[0]]), *blocks[1:]]


@functools.cache
def _meyer_spectrum(level: int) -> tuple[np.ndarray, np.ndarray]:
    """The frequencies of a level, and each wavelet's weights on their cosines, then sines."""

    def ramp(t: np.ndarray) -> np.ndarray:
        t = np.clip(t, 0, 1)
        return np.pi / 2 * t**4 * (35 - 84 * t + 70 * t**2 - 20 * t**3)

    size = 2**level
    frequencies = np.arange(size // 3 + 1, 4 * size // 3 + 1)
    t = frequencies[:, None] / size
    amplitudes = 2 / math.sqrt(size) * np.sin(ramp(3 * t - 1)) * np.cos(ramp(1.5 * t - 1))
    phases = 2 * np.pi * t * (np.arange(size) + 0.5)
    return frequencies, np.vstack([amplitudes * np.cos(phases), amplitudes * np.sin(phases)])


def _daubechies_sizes(levels: int) -> list[int]:
    return [2**j + _SUPPORT - 1 for j in range(levels)]


def _daubechies_blocks(t: Array, levels: int) -> list[Array]:
    """Every translate that meets [0, 1]: of the scaling function at level 0, then of wavelets."""
    blocks = []
    for level, size in enumerate(_daubechies_sizes(levels)):
        table = jnp.asarray(_daubechies_tables()[min(level, 1)].astype(t.dtype))
        # Only the translates by `cell`, and by the ten numbers below it, are non-zero at a point.
        cell = jnp.clip(jnp.floor(t * 2**level), 0, 2**level - 1)
        position = (t * 2**level - cell) * 2**_TABLE_LEVEL
        row = jnp.clip(jnp.floor(position), 0, 2**_TABLE_LEVEL - 1)
        low, high = table[row.astype(int)], table[row.astype(int) + 1]
        values = 2 ** (level / 2) * (low + (position - row)[:, None] * (high - low))
        columns = cell.astype(int)[:, None] + jnp.arange(_SUPPORT)[None]
        block = jnp.zeros((len(t), size), t.dtype)
        blocks.append(block.at[jnp.arange(len(t))[:, None], columns].set(values))
    return blocks


@functools.cache
def _daubechies_tables() -> list[np.ndarray]:
    """Entry (i, k) is the scaling function, or the wavelet, at i/2¹³ + 10 − k."""
    try:
        import pywt
    except ImportError:
        raise ValueError("'db6' needs PyWavelets: pip install '.[wavelets]' in a clone.") from None
    steps = 2**_TABLE_LEVEL
    index = np.arange(steps + 1)[:, None] + steps * np.arange(_SUPPORT)[::-1]
    return [table[index] for table in pywt.Wavelet("db6").wavefun(_TABLE_LEVEL)[:2]]


BASES = {
    "meyer": Basis(_meyer_sizes, _meyer_blocks),
    "db6": Basis(_daubechies_sizes, _daubechies_blocks),
}

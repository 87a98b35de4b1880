"""Logarithms from what layers can compute, for the ln det in a GP's evidence.

`quotients` is for layers that divide. `weights` is for those that only multiply: it gives ln λ from
the iterates of Newton–Schulz with no gain, and so ln det from their traces.

From an eigenvalue λ ≤ ½ of M, step t leaves Rₜ = (1 − λ)^(2^t) of I − M. That is a soft switch at
λ ≈ 2^−t, so a sum of the Rₜ counts the octaves of λ. Such a sum ripples by 1e-6 in each octave,
which adds up over a cluster of eigenvalues. The products Rₜ·Pₜ switch between the octaves, where

    P₀ = 0,    Pₜ₊₁ = DECAY·Pₜ + Rₜ,

and cancel the ripple. Then ln λ = c + Σₜ Rₜ·(uₜ + vₜ·Pₜ), to within 1e-10 once Rₜ has vanished.
"""

import functools
from typing import NamedTuple

import numpy as np

from icljax.construct._gp._newton_schulz import Products
from icljax.model import Map, PerLayer, Skip

# The root of Σⱼ DECAYʲ·sin(2π·log₂(1 + 2^(−j−1))), at which the products' ripple opposes the Rₜ's.
DECAY = 0.38251171215589513
_STEPS, _OCTAVES = 64, 58  # float64 resolves no lower eigenvalue
_SPACING = 0.7  # the sum of quotients ripples by 4π·exp(−2π²/spacing)


class Traces(NamedTuple):
    """Adds terms to each token's `total`, whose sum over the context is ln det M − n·`constant()`.

    The rows of M are in `z`, and those of Pₜ in `past`. The loop needs the weights of `tied`.
    """

    e: Map
    z: Map
    past: Map
    total: Map

    def first(self) -> Products:
        """For the block that writes M."""
        return [(self.e.times(_fitted()[0][0]), self.e - self.z, self.total)]

    def step(self) -> tuple[Skip, Products]:
        """For the block of each Newton–Schulz step."""
        later = PerLayer("own_weight") * self.e + PerLayer("past_weight") * self.past
        kept = Skip(self.past.times(DECAY - 1) + self.e - self.z, self.past)
        return kept, [(later, self.e - self.z, self.total)]


def tied(steps: int) -> dict[str, np.ndarray]:
    u, v, _ = weights(steps)
    return {"own_weight": u[1:], "past_weight": v[1:]}


def constant() -> float:
    return _fitted()[2]


def weights(steps: int) -> tuple[np.ndarray, np.ndarray, float]:
    """uₜ and vₜ for t = 0..steps, and c."""
    u, v, c = _fitted()
    return np.pad(u, (0, steps))[: steps + 1], np.pad(v, (0, steps))[: steps + 1], c


@functools.cache
def _fitted() -> tuple[np.ndarray, np.ndarray, float]:
    """By least squares. No weight passes 1 in size, so they amplify no rounding."""
    eigenvalues = np.geomspace(2.0**-_OCTAVES, 0.5, 1000)
    columns, past = [np.ones_like(eigenvalues)], np.zeros_like(eigenvalues)
    for t in range(_STEPS + 1):
        left = np.exp(2.0**t * np.log1p(-eigenvalues))
        columns, past = [*columns, left, left * past], DECAY * past + left
    found = np.linalg.lstsq(np.column_stack(columns), np.log(eigenvalues), rcond=1e-12)[0]
    return found[1::2], found[2::2], float(found[0])


def quotients() -> tuple[np.ndarray, np.ndarray]:
    """αⱼ and wⱼ, for which ln(1 + x) = Σⱼ wⱼ·x/(1 + αⱼ·x) to within 2e-11, from x = 0 to 1e16.

    That is the integral of x/(1 + α·x) over α from 0 to 1, in even steps of α's logit.
    """
    logits = _SPACING * np.arange(-90, 40)
    return 1 / (1 + np.exp(-logits)), _SPACING / (2 + 2 * np.cosh(logits))

"""Functions that vary along a few hidden directions."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from icljax._core import checks
from icljax._core.limits import check_count, check_memory
from icljax._core.numerics import random_frame
from icljax._core.pytree import Converted, field
from icljax._core.types import Numbers, Scalar
from icljax.priors._besov import Besov, project
from icljax.priors._functions import Parametric
from icljax.priors._inputs import Ball, Inputs
from icljax.priors._processes import Processes
from icljax.prompt import Prompt
from icljax.reference import Components, hypotheses

_MOST_FRAMES = 10**6


class MultiIndex(Parametric):
    """f(x) = g((Uᵀx + 1)/2), by default at x uniform in the unit ball.

    For a random smoothness or effective dimension, make a `Mixture` of these.

    Attributes:
        link: The `Besov` prior of g. Its `dim` is the effective dimension r. Its noise and inputs
            play no part.
        frames: Where U comes from. None is uniform on all orthonormal frames. "coordinates" is
            every choice of r axes. An array of shape (frames, dim, r) lists them. With a finite
            list and a "meyer" link, the `posterior` is exact.
        weights: Of the listed frames. The default is equal.

    >>> prior = icl.priors.MultiIndex(3, 0.1, icl.priors.Besov(1, levels=3), "coordinates")
    >>> out = prior.posterior(prior.sample(jax.random.key(0), n=64).prompt)
    >>> print(out.weights.shape, out.weights.max() > 0.99)  # the data reveal the axis
    (1, 3) True
    """

    noise: Scalar = field(converter=checks.nonnegative)
    link: Besov
    frames: Converted[str | Numbers | None, Array | None] = field(default=None)
    weights: Converted[Numbers | None, Array | None] = field(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.instance("link", self.link, Besov, "a priors.Besov")
        if self.link.outputs > 1:
            raise ValueError("Give outputs to the MultiIndex prior, and not to its link.")
        if self.link.dim > self.dim:
            raise ValueError(f"The link has dim={self.link.dim}, which exceeds dim={self.dim}.")
        if self.frames is not None:
            self._set(frames=_frames(self.frames, self.dim, self.link.dim))
            self._set(weights=checks.weights(self.weights, len(self.frames)))
        elif self.weights is not None:
            raise ValueError("weights need a list of frames.")

    def _default_inputs(self) -> Inputs:
        return Ball()

    def _numbers(self, points: int) -> int:
        return self.link._numbers(points)

    def _shares(self) -> Float[Array, " frames"]:
        weights = jnp.asarray(self.weights)
        return weights / weights.sum()

    def _frame(self, key: PRNGKeyArray, dtype: DTypeLike) -> Float[Array, "d r"]:
        if self.frames is not None:
            chosen = jax.random.choice(key, len(self.frames), p=self._shares())
            return self.frames[chosen].astype(dtype)
        return random_frame(key, self.dim, self.link.dim, dtype)

    def _function(self, key: PRNGKeyArray, x: Array) -> Array:
        frame_key, link_key = jax.random.split(key)
        return self.link._function(link_key, project(x, self._frame(frame_key, x.dtype)))

    def _of_output(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> Components:
        if self.link.wavelet != "meyer":
            return super()._of_output(prompt, key, samples)

        def given(frame: Array) -> Components:
            seen = prompt.replace(x=project(prompt.x, frame), query=project(prompt.query, frame))
            return self.link.replace(noise=self.noise)._of_output(seen, None, samples)

        if self.frames is not None:
            self._check_hypotheses(len(self.frames), prompt, "List fewer frames.")
            return hypotheses.each(given, self.frames.astype(prompt.dtype), self.weights)
        if key is None:
            return super()._of_output(prompt, key, samples)
        check_count("This posterior", samples, "frames", _MOST_FRAMES, "Lower samples.")
        self._check_hypotheses(samples, prompt, "Lower samples.")
        frames = jax.vmap(lambda k: self._frame(k, prompt.dtype))(jax.random.split(key, samples))
        return hypotheses.each(given, frames, None)

    def _processes(self) -> list[Processes]:
        if self.link.wavelet != "meyer" or self.frames is None:
            return super()._processes()
        self._check_scalar("construct.from_prior")

        def given(frame: Array, share: Array) -> Processes:
            kernel, mean = self.link._meyer_moments(frame)
            return Processes(kernel, jnp.asarray(self.noise), share, mean)

        return [jax.vmap(given)(self.frames, self._shares())]


def _frames(given: str | Numbers, dim: int, rank: int) -> Array:
    if isinstance(given, str):
        checks.one_of("frames, if it is a name,", given, ("coordinates",))
        count, job = math.comb(dim, rank), f"Choosing {rank} of {dim:,} coordinates"
        check_count(job, count, "frames", _MOST_FRAMES, advice := "List some, or use frames=None.")
        check_memory(job, 16 * count * dim * rank, advice)
        axes = np.array(list(itertools.combinations(range(dim), rank)))
        given = (np.arange(dim)[:, None] == axes[:, None]).astype(float)
    frames = checks.floats("frames", given)
    if frames.shape[1:] != (dim, rank) or not len(frames):
        raise ValueError(f"frames must have shape (frames, {dim}, {rank}); got {frames.shape}.")
    known = checks.known(given)
    if known is not None and not np.allclose(known.swapaxes(1, 2) @ known, np.eye(rank), atol=1e-4):
        raise ValueError("The columns of each frame must be orthonormal.")
    return frames

"""A noise for each point, as a problem with one noise.

Let σ be the least noise, and give point i the share sᵢ = σ/σᵢ. The label sᵢ·yᵢ has the noise σ, and
the kernel sᵢ·sⱼ·κ(xᵢ, xⱼ). The embedding scales the labels and adds the share to x as a last
column, which is 1 on a query. So every solver serves as it is, with the same bounds.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax import heads
from icljax._core import checks
from icljax._core.types import Numbers, Scalar
from icljax.distributions import Diagnostics, Prediction
from icljax.kernels import Kernel
from icljax.model import State, Target, Tied, Transformer, concat
from icljax.prompt import Prompt


def checked_noise(noise: Numbers) -> Array:
    array = checks.positive("noise", noise, ndim=1)
    if not array.size:
        raise ValueError("noise is empty. Give one number, or one for each point of the context.")
    return array


def with_noises(
    build: Callable[[Kernel, Array], Transformer], kernel: Kernel, noise: Array
) -> Transformer:
    """The model for one noise or for many, where `build(kernel, noise)` makes a model for one.

    If there are many, the inputs of what `build` makes must have one more column.
    """
    if not noise.ndim:
        return build(kernel, noise)
    least = jax.lax.stop_gradient(noise).min()  # the result does not depend on it
    model, shares = build(Scaled(kernel), least), least / noise
    one, outputs = model.registers.one, model.outputs
    added = concat(one.times(0).tile(outputs), (Tied("noise_variance") * one).tile(outputs))
    return model.replace(
        embedding=model.embedding.replace(dim=model.dim - 1, shares=shares),
        readout=model.readout - added,
        head=heads.Moments(),
        target=model.target and ScaledTarget(model.target, shares, least**2),
    )


class Scaled(Kernel, tag="kernel.scaled"):
    """κ on all the columns but the last, times the last column of both points."""

    kernel: Kernel

    def matrix(self, a: Array, b: Array) -> Array:
        return a[:, -1:] * self.kernel.matrix(a[:, :-1], b[:, :-1]) * b[:, -1:].T

    def variances(self, a: Array) -> Array:
        return a[:, -1] ** 2 * self.kernel.variances(a[:, :-1])

    def peak(self, dim: int) -> Scalar:
        return self.kernel.peak(dim - 1)

    @property
    def nonnegative(self) -> bool:
        return self.kernel.nonnegative

    @property
    def bounded(self) -> bool:
        return self.kernel.bounded


class ScaledTarget(Target, tag="target.scaled"):
    """Shows another target the problem that the layers solve, whose noise has this `variance`."""

    target: Target
    shares: Float[Array, " n"]
    variance: Array

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        noisy = prediction.replace(variance=prediction.variance + self.variance)  # type: ignore[attr-defined]
        return self.target.compare(self._scaled(prompt), noisy)

    def diagnose(self, prompt: Prompt, context: State, query: State, readout: Array) -> Diagnostics:
        noisy = readout.at[prompt.outputs :].add(self.variance)
        return self.target.diagnose(self._scaled(prompt), context, query, noisy)

    def unstable(self, prompt: Prompt, run: Callable[[Array], State]) -> Array | None:
        return self.target.unstable(self._scaled(prompt), lambda y: run(y / self._like(y)))

    def _scaled(self, prompt: Prompt) -> Prompt:
        x, y = jnp.column_stack([prompt.x, self.shares]), prompt.y * self._like(prompt.y)
        return prompt.replace(x=x, y=y, query=with_ones(prompt.query))

    def _like(self, y: Array) -> Array:
        return jax.lax.broadcast_in_dim(self.shares, y.shape, [0])


def with_ones(points: Float[Array, "m d"]) -> Float[Array, "m d+1"]:
    return jnp.pad(points, ((0, 0), (0, 1)), constant_values=1)

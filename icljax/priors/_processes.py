"""A prior as a list of Gaussian processes, from which `construct` builds a model of it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core.pytree import Pytree
from icljax._core.types import Scalar
from icljax.kernels import Kernel
from icljax.reference import log_shares


class Mean(Pytree):
    """A prior's mean function.

    It can also be called like a kernel, to serve as an attention head's score. The score is then
    the mean at the attending token, whatever the key.
    """

    def at(self, x: Float[Array, "n d"]) -> Float[Array, " n"]:
        raise NotImplementedError

    def __call__(self, a: Float[Array, "m d"], b: Float[Array, "n d"]) -> Float[Array, "m n"]:
        return jnp.broadcast_to(self.at(a)[:, None], (len(a), len(b)))


class Processes(Pytree, tag="processes"):
    """GPs with the same structure, stacked: every leaf has a first axis with an entry for each."""

    kernel: Kernel
    noise: Array
    share: Array
    mean: Mean | None = None

    @classmethod
    def of(
        cls, kernel: Kernel, noise: Scalar, share: Scalar = 1.0, mean: Mean | None = None
    ) -> "Processes":
        """One GP."""
        one = cls(kernel, jnp.asarray(noise), jnp.asarray(share), mean)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], one)

    @property
    def log_weight(self) -> Array:
        return log_shares(self.share)

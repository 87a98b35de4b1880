"""The out-of-distribution prompts of Garg et al. (arXiv 2208.01066)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks
from icljax._core.numerics import matmul, random_frame
from icljax._core.pytree import static
from icljax._core.types import Scalar
from icljax.priors._base import Drawn, Posterior, Prior, map_parts
from icljax.priors._functions import FunctionPrior


def stress_tests(prior: Prior, scale: Scalar = 2.0, noise: Scalar = 1.0) -> dict[str, Prior]:
    """The prior and four altered copies of it, in a dictionary that `evaluate` can take.

    "scaled inputs" multiplies x by `scale`. "skewed covariance" shrinks the i-th axis of a random
    frame by 1/i, and keeps the total variance. "orthants" puts the context in one random orthant
    and the queries in another. "label noise" adds noise of standard deviation `noise`.

    >>> list(icl.priors.stress_tests(icl.priors.Linear(dim=3)))
    ['unchanged', 'scaled inputs', 'skewed covariance', 'orthants', 'label noise']
    """
    checks.instance("prior", prior, Prior, "a prior from icljax.priors")
    if not all(isinstance(leaf, FunctionPrior) for leaf in prior._leaves()):
        raise ValueError("Only the inputs of a built-in prior of functions can be changed.")
    scale, noise = checks.positive("scale", scale), checks.nonnegative("noise", noise)
    kinds = ("scaled inputs", "skewed covariance", "orthants")
    noisy = map_parts(lambda p: p.replace(noise=jnp.hypot(p.noise, noise)), prior, FunctionPrior)
    moved = {kind: _Moved(prior, scale, kind) for kind in kinds}
    return {"unchanged": prior} | moved | {"label noise": noisy}


class _Moved(Prior):
    """A prior whose inputs are changed in the way that `kind` names."""

    prior: Prior
    scale: Array
    kind: str = static()

    @property
    def posterior(self) -> Callable[..., Posterior]:  # type: ignore[override]
        return self.prior.posterior  # which is conditional on x, however that was drawn

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Drawn:
        def moved(part: FunctionPrior) -> FunctionPrior:
            def inputs(key: PRNGKeyArray, shape: tuple[int, int], dtype: DTypeLike) -> Array:
                return self._move(jax.random.fold_in(key, 1), part._inputs(key, shape, dtype), n)

            return part.replace(inputs=inputs)

        return map_parts(moved, self.prior, FunctionPrior)._sample(key, n, m)

    def _move(self, key: PRNGKeyArray, x: Array, n: int) -> Array:
        dim = x.shape[1]
        if self.kind == "scaled inputs":
            return self.scale.astype(x.dtype) * x
        if self.kind == "orthants":
            signs = jax.random.rademacher(key, (2, dim), x.dtype)
            return jnp.abs(x) * signs[(jnp.arange(len(x)) >= n).astype(int)]
        frame = random_frame(key, dim, dim, x.dtype)
        lengths = 1 / jnp.arange(1, dim + 1, dtype=x.dtype)
        lengths /= jnp.sqrt(jnp.mean(lengths**2))
        return matmul(matmul(x, frame * lengths[None]), frame.T)

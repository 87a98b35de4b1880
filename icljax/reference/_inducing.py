"""A GP on inducing points (Titsias, 2009), at a cost that is linear in the context."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks
from icljax._core.gram import in_blocks, is_coarse, rough_factor
from icljax._core.linalg import cholesky, solve_lower
from icljax._core.numerics import cast, divide, epsilon, matmul, where_rows
from icljax._core.pytree import Pytree
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Gaussian, gathered
from icljax.kernels import Kernel, inducing_factor, inducing_features
from icljax.prompt import Prompt, keep, label_shape, sanitize
from icljax.reference._gp import _noise, _noises, _query_noise
from icljax.reference._limited import limited

_TOLERANCE = 0.02  # the share of a moment that rounding may decide


def inducing_gp(
    kernel: Kernel,
    noise: Numbers,
    points: Numbers,
    prompt: Prompt,
    *,
    query_noise: Numbers | None = None,
) -> Gaussian:
    """Approximates `gp` through the function's values at m inducing points, in n·m² operations.

    With L·Lᵀ = κ(Z, Z) on the points Z, each input has the features φ(x) = L⁻¹·κ(Z, x). With
    H = ΦᵀΦ + noise²·I over the context,

        mean = φ₀ᵀH⁻¹Φᵀy,    variance = κ(x₀, x₀) − |φ₀|² + noise²·(1 + φ₀ᵀH⁻¹φ₀).

    This is the prediction of Titsias, "Variational Learning of Inducing Variables in Sparse
    Gaussian Processes" (2009). If the points are the context's inputs, it is the exact GP.

    κ(x, x) − |φ(x)|² is the prior variance that the points miss at x. The diagnostics give its mean
    over the context as `missed`, and its value at each query as `query_missed`. The result is close
    to the exact GP's if both are small beside noise².

    Args:
        kernel, noise, prompt, query_noise: As in `gp`. The noise must be positive.
        points: Of shape (m, d), or (m,) in one dimension. They may repeat, since the diagonal of
            κ(Z, Z) is raised by m + 8 rounding errors.

    >>> x = jnp.linspace(0, 6, 1000)
    >>> prompt = icl.Prompt(x, jnp.sin(x), query=[1.0])
    >>> out = icl.reference.inducing_gp(icl.kernels.RBF(), 0.1, jnp.linspace(0, 6, 8), prompt)
    >>> print(f"{out.mean[0]:.2f} {out.diagnostics.missed[0]:.4f}")
    0.85 0.0011
    """
    noise, points = _noise(kernel, noise, prompt), checked_points(points)
    if points.shape[1] != prompt.dim:
        raise ValueError(
            f"The inducing points have shape {points.shape}, but the prompt has dim={prompt.dim}."
        )
    real = True if prompt.mask is None or not noise.ndim else prompt.mask
    if checks.known(jnp.any(real & (noise == 0))):
        raise ValueError("noise must be positive, since few points cannot fit every label.")
    query_noise = _query_noise(query_noise, prompt.query.shape[-2])
    job = f"A GP with {len(points):,} inducing points"
    return limited(job, _posterior, prompt, kernel, noise, points, query_noise)


def checked_points(points: Numbers) -> Float[Array, "m d"]:
    array = checks.finite("points", points, ndim=2)
    if not array.ndim or not array.size:
        raise ValueError(
            f"points must hold the inducing points, with shape (m, d); got shape {array.shape}. "
            "To choose m of a context's inputs, use reference.inducing_points."
        )
    return array.reshape(len(array), -1)


@jax.jit
def _posterior(
    prompt: Prompt, kernel: Kernel, noise: Array, points: Array, query_noise: Array | None
) -> Gaussian:
    return InducingFit.of(kernel, noise, points, prompt, query_noise).predict(prompt.query)


class InducingFit(Pytree):
    """All that a query needs of the context. Its size does not depend on the context's.

    Attributes:
        whitening, factor: The Cholesky factors of κ(Z, Z), and of H/noise².
        weights: H⁻¹Φᵀy, which has a column for each output if the labels are vectors.
        added: The variance of the queries' noise.
        missed, size: As in `inducing_gp`, and the number of points.
        spread: The largest label less the smallest.
    """

    kernel: Kernel
    points: Float[Array, "m d"]
    whitening: Float[Array, "m m"]
    factor: Float[Array, "m m"]
    weights: Float[Array, "m *k"]
    added: Array
    missed: Array
    size: Array
    spread: Array

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        noise: Array,
        points: Array,
        prompt: Prompt,
        query_noise: Array | None = None,
    ) -> "InducingFit":
        prompt, m = sanitize(prompt)[0], len(points)
        (kernel, points), kept = cast((kernel, points), prompt.dtype), keep(prompt)
        noise, added = _noises(noise, query_noise, prompt)
        noise = jnp.broadcast_to(jnp.where(kept.any(), noise, 1), len(kept))[:, None]
        whitening, y = inducing_factor(kernel, points), prompt.y.reshape(len(kept), -1)

        def summed(basis: Array | None) -> Array:
            """The last two columns give the sum of what is missed."""

            def rows(block: tuple[Array, Array, Array]) -> Array:
                x, y, noise = block
                features = inducing_features(kernel, points, whitening, x)
                missed = jax.lax.stop_gradient(_missed(kernel, x, features))[:, None]
                features = features if basis is None else solve_lower(basis, features.T).T
                return jnp.hstack([features / noise, y / noise, missed, jnp.ones_like(missed)])

            return in_blocks(rows, (prompt.x, y, noise), kept, m + prompt.outputs + 2)

        gram, prior, basis = summed(None), jnp.eye(m, dtype=prompt.dtype), None
        if is_coarse(gram):
            basis = rough_factor(gram[:m, :m] + prior)
            gram, inverse = summed(basis), solve_lower(basis, prior)
            prior = matmul(inverse, inverse.T)
        inner = cholesky(gram[:m, :m] + prior)
        factor = inner if basis is None else matmul(basis, inner)
        weights = solve_lower(factor, solve_lower(inner, gram[:m, m:-2]), transpose=True)
        weights = weights.reshape(m, *label_shape(prompt))
        size, spread = prompt.size.astype(prompt.dtype), jnp.ptp(prompt.y, axis=0)
        missed = divide(gram[-2, -1], size)
        return cls(kernel, points, whitening, factor, weights, added, missed, size, spread)

    def predict(self, query: Float[Array, "q d"]) -> Gaussian:
        finite = jnp.isfinite(query).all(axis=1)
        query = where_rows(finite, query, self.points[:1])
        features = inducing_features(self.kernel, self.points, self.whitening, query)
        white, missed = solve_lower(self.factor, features.T), _missed(self.kernel, query, features)
        mean, variance = matmul(features, self.weights), missed + jnp.sum(white**2, 0) + self.added
        error, slack = InducingFit._rounding(*jax.lax.stop_gradient((self, query, features, white)))
        size = self.spread[None] + jnp.sqrt(variance).reshape(-1, *[1] * self.spread.ndim)
        found = gathered(
            Diagnostics(missed=self.missed, query_missed=missed, variance_bound=slack),
            Diagnostics(error_bound=error, diverged=~(error <= _TOLERANCE * size)),
            Diagnostics(diverged=~(slack <= _TOLERANCE * variance)),
            shape=mean.shape,
        )
        variance = jax.lax.broadcast_in_dim(variance, mean.shape, [0])
        mean, variance = (where_rows(finite, a, jnp.nan) for a in (mean, variance))
        return Gaussian(mean, variance, jax.lax.stop_gradient(found))

    def _rounding(self, query: Array, features: Array, white: Array) -> tuple[Array, Array]:
        """The moments' change when each entry of H and of κ(Z, ·) moves by its rounding error."""

        def on_points(weights: Array) -> Array:
            return _lengths(self.whitening, solve_lower(self.whitening, weights, transpose=True))

        solved = solve_lower(self.factor, white, transpose=True)
        weights, summed = self.weights.reshape(len(white), -1), 2 + self.size**0.25
        column, labels = (_lengths(self.factor, each) for each in (solved, weights))
        own = jnp.sqrt(self.kernel.diagonal(query)) + on_points(solved)
        error = summed * jnp.outer(column, labels) + 4 * jnp.outer(own, on_points(weights))
        slack = summed * column**2 + 4 * (own**2 + on_points(features.T) ** 2)
        eps, shape = epsilon(white), (len(query), *self.weights.shape[1:])
        return eps * error.reshape(shape), eps * slack


def _missed(kernel: Kernel, x: Array, features: Array) -> Array:
    return jnp.maximum(kernel.diagonal(x) - jnp.sum(features**2, axis=1), 0)


def _lengths(factor: Array, columns: Array) -> Array:
    """The length of each column, with entry i times the root of the matrix's diagonal entry i."""
    return jnp.linalg.norm(jnp.linalg.norm(factor, axis=1, keepdims=True) * columns, axis=0)

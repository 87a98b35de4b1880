"""Diagnostics for a GP construction."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core.numerics import divide, epsilon, matmul
from icljax._core.pytree import static
from icljax._core.scores import Columns, Rule, attend
from icljax.construct._divergence import grew
from icljax.distributions import Diagnostics
from icljax.kernels import Kernel, Linear, per_dimension
from icljax.model import Live, Rows, Target
from icljax.prompt import Prompt, keep

_SOFTMAX_RADIUS = 30  # lengthscales from the context's mean, in float32
_POWER_STEPS = 8


class GPTarget(Target):
    """Bounds the error with residuals recomputed from this kernel and noise.

    Divergence is judged by the model's own registers, so that a model whose kernel has been
    trained away from the target is inexact, but not flagged.
    """

    kernel: Kernel
    noise: Array
    attention: str = static()
    solver: str = static()
    self_weight: bool = static()

    def registers(self) -> Live:
        if self.solver == "chebyshev":
            return {"context": frozenset(["k", "a_y", "a_k", "r_y", "r_k"]), "query": frozenset()}
        return {"context": frozenset(["k", "u_y", "u_k"]), "query": frozenset(["u_k"])}

    def diagnose(self, prompt: Prompt, stream: Rows, output: Array) -> Diagnostics:
        kept, s2, norm = keep(prompt), self.noise**2, jnp.linalg.norm
        own = {name: jnp.where(kept, value[:, 0], 0) for name, value in stream["context"].items()}
        y = own["y"] = jnp.where(kept, prompt.y, 0)
        k = jnp.where(kept, self.kernel(prompt.x, prompt.query)[:, 0], 0)
        prior_variance = self.kernel.diagonal(prompt.query)[0]
        if self.solver == "chebyshev":
            a_y, a_k = own["a_y"], own["a_k"]
        else:  # at the fixed point u = K·a, so t − u = σ²·a
            a_y, a_k = (y - own["u_y"]) / s2, (k - own["u_k"]) / s2
        k_a_y, k_a_k = self._multiply(prompt, (a_y, a_k))
        r_y, r_k = y - s2 * a_y - k_a_y, k - s2 * a_k - k_a_k

        # For any a, kᵀA⁻¹t = k·a_t + a_k·r_t + r_kᵀA⁻¹r_t, and A⁻¹ is at most 1/σ².
        eps = epsilon(y) * (4 + jnp.sqrt(prompt.size.astype(y.dtype)))
        scale = jnp.where(kept, jnp.sqrt(self.kernel.diagonal(prompt.x) + s2), 0)

        def bound(claimed: Array, a: Array, r: Array) -> Array:
            estimate = matmul(k, a) + matmul(a_k, r)
            size, size_k = norm(scale * a), norm(scale * a_k)
            slack = eps * norm(scale)  # how much the residuals' own rounding could hide
            remainder = (norm(r_k) + slack * size_k) * (norm(r) + slack * size) / s2
            rounding = eps * (size_k * size + norm(k * a) + jnp.abs(estimate))
            return jnp.abs(claimed - estimate) + remainder + rounding

        total = prior_variance + s2
        return Diagnostics(
            residual=divide(norm(r_y), norm(y)),
            query_residual=divide(norm(r_k), norm(k)),
            error_bound=bound(output[0], a_y, r_y),
            variance_bound=bound(total - output[1], a_k, r_k) + eps * total,
            diverged=self._diverged(own, stream),
            out_of_range=self._too_wide(prompt),
        )

    def probe(self, prompt: Prompt) -> Array | None:
        if self.solver == "chebyshev":  # it grows so fast outside its interval that any labels do
            return None
        kept = keep(prompt)
        if self.attention in ("normalized", "softmax"):
            return kept.astype(prompt.dtype)  # the top eigenvector of a row-stochastic matrix

        def power_step(_: int, vector: Array) -> Array:
            (vector,) = self._multiply(prompt, (vector,))
            return divide(vector, jnp.linalg.norm(vector))

        start = jnp.where(kept, 2 + jnp.cos(jnp.cumsum(kept).astype(prompt.dtype) ** 2), 0)
        steps = _POWER_STEPS * (8 if isinstance(self.kernel, Linear) else 1)
        return jax.lax.fori_loop(0, steps, power_step, start)

    def amplified(self, probe: Prompt, stream: Rows) -> Array:
        return grew(probe, stream["context"]["u_y"], 1.01)

    def _diverged(self, own: dict[str, Array], stream: Rows) -> Array:
        norm, stable = jnp.linalg.norm, jnp.array(True)
        for t in ("y", "k"):
            if self.solver == "chebyshev":  # is a nearer the solution than 0 is, in A's norm?
                along, left = matmul(own[f"a_{t}"], own[t]), matmul(own[f"a_{t}"], own[f"r_{t}"])
                stable &= (
                    along + left >= -0.01 * jnp.abs(along) - jnp.finfo(along.dtype).tiny ** 0.5
                )
            else:
                stable &= norm(own[t] - own[f"u_{t}"]) <= 3 * norm(own[t]) + 1e-15
        if not self.self_weight:  # the query's row diverges alone; kᵀA⁻¹k is at most ‖k‖²/σ²
            stable &= (
                jnp.abs(stream["query"]["u_k"][0, 0]) <= 2 * (norm(own["k"]) / self.noise) ** 2
            )
        return ~stable

    def _too_wide(self, prompt: Prompt) -> Array:
        if self.attention != "softmax":
            return jnp.array(False)
        kept = keep(prompt)[:, None]
        lengthscale = per_dimension("lengthscale", self.kernel.lengthscale, prompt.dim)  # type: ignore[attr-defined]
        center = divide(jnp.where(kept, prompt.x, 0).sum(0), prompt.size.astype(prompt.dtype))
        offsets = jnp.where(kept, (prompt.x - center[None]) / lengthscale[None], 0)
        limit = _SOFTMAX_RADIUS * math.sqrt(float(jnp.finfo(jnp.float32).eps) / epsilon(offsets))
        return jnp.linalg.norm(offsets, axis=1).max() > limit

    def _multiply(self, prompt: Prompt, vectors: Columns) -> Columns:
        """K times each vector, on the context without its padding."""
        x, rule = prompt.x, Rule("kernel", self.kernel)
        q = x
        if isinstance(self.kernel, Linear):
            q = x * per_dimension("variance", self.kernel.variance, prompt.dim)[None]
            rule = Rule("linear")
        products = attend(rule, q, x, tuple(v[:, None] for v in vectors), mask=prompt.mask)
        return tuple(jnp.where(keep(prompt), p[:, 0], 0) for p in products)

"""A GP on inducing points, with linear attention, so that its cost is linear in the context.

The first layer gives each token its features φ. The loop is `least_squares`' Newton–Schulz
iteration, which leaves zᵢ = H⁻¹φᵢ on each point. A query takes no part in it. In the last layer it
gives point i the weight wᵢ = φ₀·zᵢ, and collects

    mean = Σᵢ wᵢ·yᵢ,    u = Σᵢ wᵢ·φᵢ,    v = Σᵢ wᵢ·zᵢ.

Then variance = κ(x₀, x₀) + noise² + u·(u − 2φ₀) + noise²·φ₀·v. That is the expected squared error
of whatever weights the loop has found, so it errs only to second order, and never downwards.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from icljax._core import checks, depths, schedules
from icljax._core.numerics import cast, epsilon, float_type
from icljax._core.types import Numbers
from icljax.construct._gp._newton_schulz import dot_products
from icljax.construct._gp._noises import checked_noise, with_noises, with_ones
from icljax.construct._gp._problem import GPProblem
from icljax.construct._linear._newton import inverting
from icljax.distributions import Diagnostics, Prediction, gathered
from icljax.kernels import Kernel
from icljax.model import (
    Attention,
    Block,
    InducingFeatures,
    Skip,
    Target,
    Tied,
    Transformer,
    between_numbers,
    concat,
)
from icljax.prompt import Prompt
from icljax.reference import InducingFit, checked_points


def inducing_gp(
    kernel: Kernel,
    noise: Numbers,
    points: Numbers,
    max_context: int | None = None,
    *,
    depth: int | None = None,
    outputs: int = 1,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A transformer that equals `reference.inducing_gp`, for contexts too long for `gp`.

    With m points it has one `model.InducingFeatures` layer, then linear attention and skips in a
    stream of width 5m, and last a gated ReLU. `predict` and `encode` read a long context in blocks,
    so they never hold n × m numbers. They take about 3·n·m² operations, or twice that in float32.

    The points are the weights `tied["points"]`, and they train. The diagnostics' `missed` and
    `query_missed` say how much of the exact GP is lost. They are for the points that the model was
    built with, so after training, build it again from the new ones.

    Args:
        kernel, noise, outputs, dtype: As in `gp`. Any kernel will do.
        points: The inducing points, of shape (m, dim). `reference.inducing_points` chooses some.
        max_context: With a `bounded` kernel, a limit on the context saves a few layers.
        depth: At least 3. The default is enough to converge to rounding.

    >>> model = icl.construct.inducing_gp(icl.kernels.RBF(), 0.1, jnp.linspace(0, 6, 8), 1000)
    >>> x = jnp.linspace(0, 6, 1000)
    >>> out = icl.predict(model, icl.Prompt(x, jnp.sin(x), query=[1.0]))
    >>> print(f"{out.mean[0]:.2f} {out.diagnostics.missed[0]:.4f}", model.depth)
    0.85 0.0011 14
    """
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    given = kernel, checked_noise(noise), checked_points(points)
    kernel, noise, points = cast(given, float_type(dtype))
    jax.eval_shape(lambda: kernel(points))  # checks the number of lengthscales
    longest = None if max_context is None else checks.integer("max_context", max_context)
    steps = None if depth is None else checks.integer("depth", depth, 3) - 2
    outputs = checks.integer("outputs", outputs)

    def build(kernel: Kernel, least: Array) -> Transformer:
        z = with_ones(points) if noise.ndim else points
        most = len(noise) if noise.ndim else longest
        return _built(
            GPProblem(kernel, least, z.shape[1], "kernel", most, outputs=outputs), z, steps
        )

    return with_noises(build, kernel, noise).replace(target=InducingTarget(kernel, noise, points))


def _built(problem: GPProblem, points: Array, steps: int | None) -> Transformer:
    m, (steps, floor, hi) = len(points), _schedule(problem, steps)
    r = problem.registers("mean", "variance", features=m, z=m, b=m, u=m, v=m)
    features = InducingFeatures(r.x, Tied("points"), Tied("kernel"), Tied("scale") * r.features)
    loop, gains = inverting(r.features, r.z, r.b, problem.noise**2 / hi, floor, steps, mean=False)
    z = r.features + r.z
    last = Block(
        Attention(r.features, z, concat(r.y, r.features, z), concat(r.mean, r.u, r.v)),
        Skip(problem.prior_variance(r), r.variance),
        dot_products(
            [
                (r.u, Tied("unscale") * (r.u - r.features.times(2)), r.variance),
                (r.features, Tied("noise_variance") * r.v, r.variance),
            ]
        ),
    )
    blocks = Block(problem.diagonal(r, r.k), feed_forward=features), loop, last
    tied = gains | {"points": points, "scale": jax.lax.rsqrt(hi), "unscale": hi}
    return problem.model(r, blocks, concat(r.mean, r.variance), **tied).replace(shared=True)


def _schedule(problem: GPProblem, steps: int | None) -> tuple[int, Array, Array]:
    """The number of steps, the least eigenvalue of H/hi that they aim at, and hi ≥ λ₁(H)."""
    rule, lo, eps = schedules.newton_step, problem.noise**2, epsilon(problem.noise)
    widest = min(eps, 1e-10)  # beyond this ratio, rounding decides the result
    reached = widest if steps is None else schedules.reachable(rule, steps, widest)
    if problem.max_context and problem.kernel.bounded:
        hi = schedules.MARGIN * problem.bounds(preconditioned=False)[1]
    else:
        hi = lo / reached
    hi = jax.lax.stop_gradient(hi)  # the result does not depend on it
    floor = jnp.maximum(jax.lax.stop_gradient(lo) / hi, reached)
    ratio = checks.known(floor)
    return steps or depths.newton(rule, 1, float(ratio or widest), eps), floor, hi


class InducingTarget(Target, tag="target.inducing_gp"):
    """Measures the distance from `reference.inducing_gp`, and passes on what the points miss.

    Attributes:
        fit: The reference's fit to the context, once `encode` has shown it one.
    """

    kernel: Kernel
    noise: Array
    points: Array
    fit: InducingFit | None = None

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        exact = (fit := self.fit or self._fit(prompt)).predict(prompt.query)
        distance = between_numbers(prediction, exact, jnp.abs(prompt.y).max(0, keepdims=True))
        # Rounding in the loop adds about this much to a variance, for each unit of the prior's.
        added = epsilon(fit.factor) ** 2 * jnp.sum(fit.factor**2)
        added *= jax.lax.broadcast_in_dim(self.kernel.diagonal(prompt.query), exact.mean.shape, [0])
        gap = jnp.abs(getattr(prediction, "variance", exact.variance) - exact.variance)
        rounded = Diagnostics(diverged=jnp.minimum(gap, 10 * added) > 0.05 * exact.variance)
        return gathered(exact.diagnostics, distance, rounded, shape=exact.mean.shape)

    def _fitted(self, prompt: Prompt) -> "InducingTarget":
        return self.replace(fit=self._fit(prompt))

    def _fit(self, prompt: Prompt) -> InducingFit:
        return InducingFit.of(self.kernel, self.noise, self.points, prompt)

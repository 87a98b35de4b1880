"""GPs that are seen through classes or counts, as transformer weights."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from icljax import heads, reference
from icljax._core import checks, depths, limits, schedules
from icljax._core.numerics import cast, float_type
from icljax._core.pytree import static
from icljax._core.types import Numbers, PyTree, Scalar
from icljax.construct._gp import _logarithm
from icljax.construct._gp._latent_layers import Layers
from icljax.distributions import Diagnostics, Prediction
from icljax.kernels import Kernel
from icljax.model import Embedding, Target, Transformer, concat
from icljax.prompt import Prompt

_STEPS = {"bernoulli": 20, "poisson": 32}
_COMPONENTS = ("logits", "means", "variances")
_INNER_ERROR, _LAST_ERROR = 1e-4, 1e-10  # what each Newton–Schulz iteration may leave


def latent_gp(
    kernel: Kernel | Sequence[Kernel],
    likelihood: str,
    dim: int,
    max_context: int,
    weights: Numbers | None = None,
    *,
    mean: Scalar = 0.0,
    steps: int | None = None,
    condition: float | None = None,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A transformer that classifies or predicts counts with a GP, as `reference.latent_gp` does.

    It finds the Laplace approximation by Newton steps, and solves each by Newton–Schulz iteration.
    The prediction has `latent`, `weights` and `log_evidence`, as the reference's does. It is
    flagged `diverged` if too few steps or rounding have left it far from the reference's.

    It needs kernel attention in its first layer, and then linear attention, in some of which a
    token sees only itself. Its activations are exp, log, reciprocal and gated ReLU, and softplus
    for classes. The stream is about 4·max_context wide for each kernel. The embedding of a count
    includes ln y!, which the evidence needs.

    Args:
        kernel: The covariance of f, or a list of kernels to weigh by their evidence.
        likelihood: "bernoulli" for the classes 0 and 1, or "poisson" for counts.
        dim: The dimension of x.
        max_context: The longest context that it takes. A shorter one costs only its own size.
        weights: The prior's for each kernel, up to a factor. The default is equal.
        mean: The prior mean of f, which is the logit of class 1 or the log of the rate.
        steps: The number of Newton steps. The default is 20 for classes and 32 for counts, which
            covers separable classes, and counts that jump from 0 to 10,000. Most prompts need 10.
        condition: A bound on 1 + Σᵢ wᵢ·κ(xᵢ, xᵢ), where wᵢ is at most ¼ for a class, and is about
            yᵢ for a count. A Newton step takes about 8 + log₄(condition) layers. The default is
            that bound for classes, if the kernels are `bounded` and not traced. Otherwise it is as
            much as `dtype` can resolve.
        dtype: Of the weights.

    >>> model = icl.construct.latent_gp(icl.kernels.RBF(2.0), "poisson", 1, max_context=8, mean=2.0)
    >>> out = icl.predict(model, icl.Prompt([0, 1, 2], [3, 10, 40], query=[1.5]))
    >>> print(f"{out.mean[0]:.1f} {out.latent.mean[0]:.3f} {out.log_evidence[0]:.3f}")
    22.1 3.082 -12.942
    """
    dim, size = checks.integer("dim", dim), checks.integer("max_context", max_context)
    given = reference.checked_latent(kernel, likelihood, weights, mean)
    kernels, weights, mean = cast(given, dtype := float_type(dtype))
    jax.eval_shape(lambda: [k(jnp.zeros((1, dim), dtype)) for k in kernels])  # checks lengthscales
    steps = checks.integer("steps", _STEPS[likelihood] if steps is None else steps)
    limits.check_count(f"steps={steps}", steps, "Newton steps", 10**4, "Lower it.")
    counts, count = likelihood == "poisson", len(kernels)
    if condition is None:
        condition = math.inf if counts else 1 + size * max(_peak(k, dim) for k in kernels) / 4
    else:
        condition = max(1, depths.number("condition", condition))
    floor = max(1 / condition, float(jnp.finfo(dtype).eps)) / schedules.MARGIN
    inner = depths.newton(schedules.newton_step, 1, floor, _INNER_ERROR)
    last = math.ceil(math.log2(-math.log(_LAST_ERROR) * 2 / floor))

    names = ["kernel"] if count == 1 else [f"kernel_{i}" for i in range(count)]
    layers = Layers(names, counts, dim, size)
    tied: dict[str, PyTree] = dict(zip(names, kernels, strict=True)) | {
        "mean": mean,
        "log_weight": reference.log_shares(weights),
        "gain": schedules.gains(schedules.newton_step, jnp.asarray(floor, dtype), inner)[0],
        **cast(_logarithm.tied(last), dtype),
    }
    return Transformer(
        r := layers.r,
        Embedding(dim, position="one_hot"),
        layers.blocks(steps, inner, last),
        concat(r.f, r.variance, r.logit),
        heads.LatentCounts(count) if counts else heads.LatentClasses(components=count),
        tied,
        shared=True,
        target=LatentTarget(kernels, weights, mean, likelihood),
    )


def _peak(kernel: Kernel, dim: int) -> float:
    peak = checks.known(kernel.peak(dim)) if kernel.bounded else None
    return math.inf if peak is None else float(peak)


class LatentTarget(Target, tag="target.latent_gp"):
    """Bounds the error by the distance from `reference.latent_gp`, plus that one's own rounding."""

    kernels: tuple[Kernel, ...]
    weights: Array
    mean: Array
    likelihood: str = static()

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        exact = reference.latent_gp(
            self.kernels, self.likelihood, prompt, self.weights, mean=self.mean
        )
        own, distance = exact.diagnostics, jnp.abs(prediction.mean - exact.mean)
        assert own.error_bound is not None
        assert own.diverged is not None
        found = getattr(prediction, "latent", exact.latent)  # the head may have been changed
        gaps = (abs(getattr(found, n) - getattr(exact.latent, n)) for n in _COMPONENTS)
        return own.replace(
            error_bound=jnp.where(jnp.isnan(distance), jnp.inf, distance + own.error_bound),
            diverged=own.diverged | reference.spoilt(exact.latent, *gaps),
        )

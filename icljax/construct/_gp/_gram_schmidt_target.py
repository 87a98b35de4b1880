"""Diagnostics for every prefix at once, from the weights that each token gives the earlier ones."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core.numerics import divide, matmul
from icljax.construct._diagnosis import kernel_times
from icljax.construct._gp._bounds import LOST, Guess, Precision, rounding_decides
from icljax.construct._gp._target import GPTarget
from icljax.distributions import Diagnostics, Prediction
from icljax.kernels import Kernel
from icljax.model import State
from icljax.prompt import Prompt, keep, sanitize

T = TypeVar("T")
# The steps update the residuals and never recompute them, so rounding can add up to this many times
# that of a direct solve. A wrong variance is flagged wherever so much could explain it.
_DRIFT = 30


class Prefixes(NamedTuple):
    """Approximate solutions for every prefix, with residuals recomputed from a kernel and a noise.

    Attributes:
        z: Row t is 1 at point t, and minus that point's weights before it. Padding has no row.
        products: z·A.
        variances: Of each row of z·y. That is the row's own product with z·A.
        columns: Row t is a guess at A⁻¹k, for point t and the points before it.
    """

    prompt: Prompt
    z: Float[Array, "n n"]
    products: Float[Array, "n n"]
    variances: Float[Array, " n"]
    columns: Guess

    @classmethod
    def of(cls, kernel: Kernel, noise: Array, prompt: Prompt, a: Array) -> "Prefixes":
        """`a` is the register that holds the weights. Poor ones only make the bounds loose."""
        z, matrix = _rows(prompt, a), kernel(prompt.x) + jnp.diag(jnp.full(len(a), noise**2))
        products = matmul(z, jnp.where(jnp.isfinite(matrix), matrix, 0))
        variances = jnp.tril(z * products).sum(axis=1)
        columns = Guess(*(jnp.where(_earlier(prompt), m, 0) for m in (matrix, -z, products)))
        return cls(prompt, z, products, variances, columns)

    def solved(self, t: Float[Array, " n"]) -> Guess:
        """Row j is a guess at A⁻¹t for the points before j, which is Σᵢ zᵢ·(zᵢ·t)/varianceᵢ."""
        shares = divide(jnp.tril(self.z * t[None]).sum(axis=1), self.variances)[:, None]
        a, fit = (_before(shares * rows) for rows in (self.z, self.products))
        return Guess(*(jnp.where(_earlier(self.prompt), m, 0) for m in (t[None], a, t[None] - fit)))


def _in_order(prompt: Prompt, a: Array) -> Array:
    """The register `a` with a column for each row of the prompt. The model's skip the padding."""
    return jnp.take(a, jnp.cumsum(keep(prompt)) - 1, axis=-1, mode="clip")


def _rows(prompt: Prompt, a: Array) -> Float[Array, "n n"]:
    """The matrix z of `Prefixes`."""
    kept = keep(prompt)
    diagonal = jnp.diag(kept.astype(a.dtype))
    return jnp.where(_earlier(prompt) & kept[:, None], -_in_order(prompt, a), diagonal)


def _before(rows: Array) -> Array:
    """The sum of the rows before each."""
    return jnp.cumsum(jnp.concatenate([jnp.zeros_like(rows[:1]), rows[:-1]]), axis=0)


def each_prefix(function: Callable[..., T], prompt: Prompt, *rows: object) -> T:
    """`function(prefix, *row)` for each point, as the query of the points before it."""

    def one(mask: Array, query: Array, *row: object) -> T:
        return function(sanitize(prompt.replace(query=query[None], mask=mask))[0], *row)

    return jax.vmap(one)(_earlier(prompt), prompt.x, *rows)


def _earlier(prompt: Prompt) -> Array:
    return jnp.tri(len(prompt.x), k=-1, dtype=bool) & keep(prompt)[None]


class CausalGPTarget(GPTarget, tag="target.gp_causal"):
    """Bounds the error at every prefix as `GPTarget` does at one, by one more matrix product."""

    _read_at_prefixes = frozenset(["a"])

    def diagnose(self, prompt: Prompt, context: State, query: State, readout: Array) -> Diagnostics:
        kept, s2 = keep(prompt), self.noise**2
        z, d = _rows(prompt, context["a"]), jnp.where(kept, s2 * context["d"][:, 0], 1)

        def guess(t: Array, a: Array) -> Guess:
            t, a = jnp.where(kept, t, 0), jnp.where(kept, a, 0)
            (fit,) = kernel_times(self.kernel, prompt, a[:, None])
            return Guess(t, a, jnp.where(kept, t - s2 * a - fit[:, 0], 0))

        k = self.kernel(prompt.x, prompt.query)[:, 0]
        column = guess(k, _in_order(prompt, query["a"]))

        def one(prompt: Prompt, moments: Array) -> Diagnostics:
            labels = guess(prompt.y, matmul(divide(matmul(z, prompt.y), d), z))
            return self._judge(prompt, labels, column, moments)

        return _each_output(one, prompt, readout.reshape(2, *prompt.y.shape[1:]))

    def compare_prefixes(
        self, prompt: Prompt, prediction: Prediction, context: State, queries: State
    ) -> Diagnostics | None:
        found = Prefixes.of(self.kernel, self.noise, prompt, context["a"])

        def one(prompt: Prompt, moments: Array) -> Diagnostics:
            return each_prefix(self._judge, prompt, found.solved(prompt.y), found.columns, moments)

        if not hasattr(prediction, "variance"):  # the head was changed
            return None
        return _each_output(one, prompt, jnp.stack([prediction.mean, prediction.variance], axis=1))

    def _judge(self, prompt: Prompt, labels: Guess, column: Guess, moments: Array) -> Diagnostics:
        precision, norm = Precision.of(self.kernel, self.noise, prompt), jnp.linalg.norm
        total = self.kernel.diagonal(prompt.query)[0] + self.noise**2
        (mean, error), (explained, more) = (precision.product(column, t) for t in (labels, column))
        gap = jnp.abs(total - moments[1] - explained)
        least = jnp.maximum(total - explained - more, self.noise**2)  # that the variance can be
        rounding = precision.eps * (total + precision.size(column.a) ** 2)
        drifted = ~(jnp.minimum(gap, _DRIFT * rounding) <= LOST * least)
        lost = rounding_decides(self.kernel, self.noise, prompt, (labels.a, column.a), least)
        return Diagnostics(
            residual=divide(norm(labels.r), norm(labels.t)),
            query_residual=divide(norm(column.r), norm(column.t)),
            error_bound=jnp.abs(moments[0] - mean) + error,
            variance_bound=gap + more + precision.eps * total,
            diverged=lost | drifted,
        )


def _each_output(judge: Callable, prompt: Prompt, moments: Array) -> Diagnostics:
    """`judge(prompt, moments)` for each number of a label, which is on the last axis of both."""
    if prompt.outputs == 1:
        return judge(prompt, moments)
    return jax.vmap(lambda y, own: judge(prompt.replace(y=y), own), -1, -1)(prompt.y, moments)

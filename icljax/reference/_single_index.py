"""Regression on a few hidden directions, by Gauss–Newton steps from many starts."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from icljax._core import checks, limits
from icljax._core.linalg import cholesky, cholesky_solve, solve_lower
from icljax._core.numerics import cast, divide, gram_schmidt, matmul, power_of_two
from icljax._core.pytree import Pytree, static
from icljax._core.scores import MAX_SCORES, map_blocks
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, IndexMixture, blanked
from icljax.kernels import Kernel, Matern
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._limited import limited
from icljax.reference._shapes import check_pairs

LENGTHSCALES, NOISES = (2.0, 3.3, 5.5, 8.0, 3.0, 3.0), (0.015, 0.015, 0.012, 0.02, 0.1, 0.4)
SECANT = 0.05  # a slope is taken between points this many lengthscales to either side
LEAST_VARIANCE = float(np.finfo(np.float32).tiny)  # that of labels that are all equal
SPARE = 3  # further points that the search uses up, as found by the coverage of the intervals
SURE = 3  # points for each coefficient, from which on the search seldom fits a false direction
MORE, FEWER = 3, 1.9  # of the factor (n + 3)/(n − 1.9), which stands in for Student's t
_FIRST_NOISE = 0.1


def single_index(
    prompt: Prompt,
    *,
    directions: int = 1,
    heads: int = 42,
    steps: int = 10,
    kernel: Kernel | None = None,
    lengthscales: Numbers = LENGTHSCALES,
    noises: Numbers = NOISES,
) -> IndexMixture:
    """Fits y = g(u·x) + noise, for an unknown direction u and an unknown smooth link g.

    The labels are centred, and each input is standardised. Each head holds a unit vector u, from a
    fixed random start, and a GP for g. With K for its kernel matrix on z = X·u, a step is

        a = (K + σ²I + J·Jᵀ/λ)⁻¹·y,    u ← unit(u + Jᵀ·a/λ),    Jᵢ ← g′ᵢ·(xᵢ − (u·xᵢ)·u).

    That is a Gauss–Newton step in u and g together. Here g′ᵢ is the slope at zᵢ of Σⱼ κ(·, zⱼ)·aⱼ,
    as a central difference. J starts at 0, and the damping λ is the mean of |Jᵢ|² + yᵢ².

    Then each head predicts by its GP on its own index, with the amplitude that fits best, and the
    heads are weighed by their evidence. The p coefficients of u were fitted to the same n points,
    which makes the residuals too small and the errors larger. So each variance is multiplied by
    (n/(n − p − 3))².

    On fewer than 3p points a false direction often fits. A head's mean is then unrelated to the
    label, so its squared error is about the labels' variance plus the square of its own distance
    from their mean. That sum is added to its variance, times (1 − n/3p)². The labels' variance is
    judged from n of them, so it is first multiplied by (n + 3)/(n − 1.9), which gives about the 90%
    interval of Student's t. One label or none shows no scale, and then the variance is 2 − n.

    This is no exact posterior, and the search can miss the direction. A context is flagged `thin`
    if it has fewer than 2p points.

    Args:
        prompt: The data.
        directions: How many directions g depends on. They are kept orthonormal.
        heads: How many starts to try. More inputs or more directions need more of them.
        steps: How many steps each head takes, counting the first, which only finds J.
        kernel: Of the link. It must be `bounded`. The default is `kernels.Matern(2.5)`.
        lengthscales: The heads take these in turn, and divide their index by them. All begin at the
            geometric mean, and move to their own in even ratios.
        noises: One for each lengthscale, as a share of the link's amplitude. Those below 0.1 begin
            there, since a stiffer link leads more surely to the direction.

    >>> x = jax.random.normal(jax.random.key(0), (30, 3))
    >>> out = icl.reference.single_index(icl.Prompt(x, jnp.sin(x[:, 1]), [[5, 0.5, -5]]))
    >>> print(f"{out.mean[0]:.1f}", abs(out.directions[0, 0]).round(1))
    0.5 [0. 1. 0.]
    """
    check_pairs("A single index", prompt)
    search = Search.of(prompt.dim, directions, heads, steps, kernel, lengthscales, noises)
    return limited("A single index", searched, prompt, search)


class Search(Pytree, tag="index_search"):
    """The settings of `single_index`, with a start, a lengthscale and a noise for each head."""

    kernel: Kernel
    starts: Float[Array, "heads directions dim"]
    lengthscales: Float[Array, " heads"]
    noises: Float[Array, " heads"]
    steps: int = static()

    @classmethod
    def of(
        cls,
        dim: int,
        directions: int,
        heads: int,
        steps: int,
        kernel: Kernel | None,
        lengthscales: Numbers,
        noises: Numbers,
    ) -> "Search":
        rank, dim = checks.integer("directions", directions), checks.integer("dim", dim)
        if rank > dim:
            raise ValueError(f"{dim} input(s) have no room for {rank} directions.")
        heads, steps = checks.integer("heads", heads), checks.integer("steps", steps)
        limits.check_count("The search", heads * rank * dim, "coefficients", 10**6, "Lower heads.")
        limits.check_count("The search", steps, "steps", 10**4, "Lower steps.")
        kernel = Matern(2.5) if kernel is None else kernel
        checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
        if not kernel.bounded:
            raise ValueError(f"The link's kernel must be bounded, and {kernel} is not.")
        jax.eval_shape(kernel, jnp.zeros((1, rank)))  # checks the number of its own lengthscales
        scales = jnp.atleast_1d(checks.positive("lengthscales", lengthscales, ndim=1))
        noises = checks.positive("noises", noises, ndim=1)
        if not len(scales) or noises.shape not in ((), scales.shape):
            raise ValueError(
                f"Give at least one lengthscale, and one noise for each or for all; got "
                f"{len(scales)} and {noises.size}."
            )
        # NumPy promises that this generator never changes.
        drawn = np.random.RandomState(0).randn(heads, rank, dim)
        starts = np.linalg.qr(drawn.swapaxes(1, 2))[0].swapaxes(1, 2)
        each = (jnp.resize(a, (heads,)) for a in (scales, noises))
        return cls(kernel, jnp.asarray(starts), next(each), next(each), steps)

    def schedule(self) -> tuple[Float[Array, "steps heads"], Float[Array, "steps heads"]]:
        """The lengthscales and the noises of each step."""
        left = jnp.linspace(0, 1, self.steps, dtype=self.noises.dtype)[::-1, None]
        first = jnp.exp(jnp.log(self.lengthscales).mean()), jnp.maximum(self.noises, _FIRST_NOISE)
        ends = zip(first, (self.lengthscales, self.noises), strict=True)
        scales, noises = (last[None] * (start / last)[None] ** left for start, last in ends)
        return scales, noises


@jax.jit
def searched(prompt: Prompt, search: Search) -> IndexMixture:
    if prompt.outputs > 1:
        raise ValueError(f"A single index takes one number for each label; got {prompt.y.shape}.")
    (prompt, finite), search = sanitize(prompt), cast(search, prompt.dtype)
    kept = keep(prompt)
    (x_mean, x_unit), (y_mean, y_unit) = _units(prompt.x, kept), _units(prompt.y[:, None], kept)
    x, query = ((points - x_mean) * x_unit for points in (prompt.x, prompt.query))
    y = jnp.where(kept, ((prompt.y[:, None] - y_mean) * y_unit)[:, 0], 0)
    one = functools.partial(_head, search.kernel, x, y, query, kept)
    scales, noises = search.schedule()
    each, most = (search.starts, scales.T, noises.T), MAX_SCORES // (len(x) * (len(x) + len(query)))
    frames, evidence, means, variances = map_blocks(jax.vmap(one), each, max(1, most))
    spread, m = divide(jnp.ones((), y.dtype), y_unit[0, 0]), len(query)
    n = prompt.size.astype(y.dtype)
    logits = evidence - n * jnp.log(spread)
    doubt = jnp.maximum(1 - n / (SURE * search.starts[0].size), 0) ** 2
    y_variance = divide(jnp.sum(y**2), n) * (n + MORE) / (n - FEWER)
    variances = spread**2 * (variances + doubt * (y_variance + means**2))
    flags = {"empty": prompt.size == 0, "thin": prompt.size < 2 * search.starts[0].size}
    out = IndexMixture(
        jnp.tile(logits[None], (m, 1)),
        y_mean + spread * means.T,
        jnp.maximum(variances.T + jnp.maximum(2 - n, 0), LEAST_VARIANCE),
        Diagnostics(**{name: jnp.full(m, flag) for name, flag in flags.items()}),
        coefficients=jnp.tile((frames * x_unit[None])[None], (m, 1, 1, 1)),
    )
    return blanked(out, finite)


def _units(columns: Array, kept: Array) -> tuple[Float[Array, "1 d"], Float[Array, "1 d"]]:
    """Each column's mean, and 1 over its deviation, or 0 if it is constant."""
    share = divide(kept.astype(columns.dtype), kept.sum().astype(columns.dtype))[None]
    mean = columns[:1] + matmul(share, columns - columns[:1])
    size = power_of_two(jnp.abs(columns - mean).max(axis=0, keepdims=True))
    squares = matmul(share, ((columns - mean) / size) ** 2)
    return mean, jnp.where(squares == 0, 0, jnp.where(squares == 0, 1, squares) ** -0.5 / size)


def _head(
    kernel: Kernel,
    x: Array,
    y: Array,
    query: Array,
    kept: Array,
    start: Array,
    scales: Array,
    noises: Array,
) -> tuple[Array, Array, Array, Array]:
    """One head's directions, its evidence, and its means and variances."""
    n, rank = jnp.maximum(kept.sum(), 1).astype(x.dtype), len(start)

    def scores(a: Array, b: Array) -> Array:
        return jnp.where(kept[None], kernel.matrix(a, b), 0)

    def factor(z: Array, noise: Array, more: Array | int = 0) -> Array:
        matrix = jnp.where(kept[:, None], scores(z, z), 0) + more
        return cholesky(matrix + jnp.diag(jnp.where(kept, noise**2, 1)))

    def step(state: tuple[Array, Array], each: tuple[Array, Array]) -> tuple[tuple, None]:
        (frame, jacobian), (scale, noise) = state, each
        damped = divide(jacobian, (jnp.sum(jacobian**2) + jnp.sum(y**2)) / n)
        z = matmul(x, frame.T) / scale
        a = cholesky_solve(factor(z, noise, matmul(damped, jacobian.T)), y[:, None])[:, 0]
        shifts = SECANT * jnp.eye(rank, dtype=z.dtype)[:, None]
        rises = jnp.stack([matmul(scores(z + h, z) - scores(z - h, z), a) for h in shifts], axis=1)
        frame = gram_schmidt(frame + matmul(a, damped).reshape(frame.shape))[0]
        rest = jnp.where(kept[:, None], x - matmul(matmul(x, frame.T), frame), 0)
        jacobian = rises[:, :, None] * rest[:, None] / (2 * SECANT * scale)
        return (frame, jax.lax.collapse(jacobian, 1)), None

    state = start, jnp.zeros_like(x, shape=(len(x), start.size))
    (frame, _), _ = jax.lax.scan(step, state, (scales, noises))
    z, at = (matmul(points, frame.T) / scales[-1] for points in (x, query))
    lower = factor(z, noises[-1])
    white = solve_lower(lower, jnp.column_stack([y, scores(at, z).T]))
    amplitude, left = jnp.sum(white[:, 0] ** 2) / n, jnp.sum(white[:, 1:] ** 2, axis=0)
    log_amplitude = jnp.log(jnp.maximum(amplitude, LEAST_VARIANCE))
    evidence = -n * (log_amplitude + math.log(2 * math.pi * math.e)) / 2
    widening = (n / jnp.maximum(n - start.size - SPARE, 1)) ** 2
    variances = widening * amplitude * (kernel.variances(at) + noises[-1] ** 2 - left)
    means = matmul(white[:, 0], white[:, 1:])
    return frame, evidence - jnp.log(jnp.diag(lower)).sum(), means, variances

"""A GP's posterior, by Cholesky factorisation over its points and QR over its weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import limits
from icljax._core.linalg import cholesky, log_determinant, qr, solve_lower, up_to_rotation
from icljax._core.numerics import cast, epsilon, gram_schmidt, in_any_task, matmul, norm, where_rows
from icljax.kernels import Kernel, Linear
from icljax.prompt import Prompt, keep
from icljax.reference._gp_terms import Terms, split

_TOLERANCE = 0.02
_MOST_BY_PRODUCTS = 64  # weights, beyond which one QR is work enough for a device
_MOST_WEIGHTS = 256  # beyond this many, and the number of points, a linear term stays in the matrix


class Fit(NamedTuple):
    """The posterior moments of f, and the log evidence up to a constant.

    Attributes:
        covariance: It is empty unless the fit is joint.
        cancelled: The prior variance, if the posterior's was found by subtracting from it.
        singular: Whether rounding has spoilt the moments.
        blur: Roughly the evidence's largest rounding error.
        vague: Whether rounding has spoilt the evidence.
    """

    mean: Float[Array, " m"]
    variance: Float[Array, " m"]
    covariance: Float[Array, "k k"]
    cancelled: Float[Array, " m"]
    singular: Bool[Array, " m"]
    evidence: Float[Array, ""]
    blur: Float[Array, ""]
    vague: Bool[Array, ""]


class Factor(NamedTuple):
    """The work on a kernel matrix A = L·Lᵀ that no query changes.

    Attributes:
        upper: Lᵀ. Its rows lie in memory as LAPACK wants L's columns, so a solve need not copy it.
        floor, diagonal: The `rounding_floor` and the diagonal of the matrix, without the noise.
        features: L⁻¹ times the features of the terms that are fitted by their weights.
        irregular: A⁻¹·`irregular`.
        labels, solved: L⁻¹·y and A⁻¹·y.
    """

    upper: Float[Array, "n n"]
    floor: Float[Array, ""]
    diagonal: Float[Array, " n"]
    features: Float[Array, "n weights"]
    irregular: Float[Array, "n 1"]
    labels: Float[Array, "n outputs"]
    solved: Float[Array, "n outputs"]

    def of_output(self, j: Array) -> "Factor":
        return self._replace(labels=self.labels[:, j, None], solved=self.solved[:, j, None])


def factorise(kernel: Kernel, noise: Array, prompt: Prompt) -> Factor | None:
    """For a sanitized prompt. A kernel that has only linear and constant terms needs no factor."""
    if (terms := separated(kernel, prompt)) is None:
        return _factorise(kernel, noise, prompt)
    return None if terms.rest is None else _factorise(terms.rest, noise, prompt, terms)


def fit(
    kernel: Kernel, noise: Array, prompt: Prompt, factor: Factor | None, added: Array, joint: bool
) -> Fit:
    """Fits a GP to one output of a sanitized prompt. `added` is the variance of the queries' noise.

    In a kernel matrix, a large linear or constant term would round away the others. So those terms
    are fitted by their weights instead.
    """
    terms = separated(kernel, prompt)
    if factor is not None:
        rest = kernel if terms is None or terms.rest is None else terms.rest
        return _by_points(rest, noise, prompt, factor, added, joint, terms)
    assert terms is not None
    # Without noise, a fit by weights needs more points than dimensions, and a fit by points needs
    # no more. The number of points may be traced, so both are made and one is chosen.
    prior, prompt = terms.variances(), terms.features(prompt)
    rows = jnp.argsort(~keep(prompt))[: prompt.dim]
    few = Prompt(prompt.x[rows], prompt.y[rows], prompt.query, keep(prompt)[rows])
    weights = by_weights(prior, noise, prompt, joint)[0]
    problem = Linear(prior), noise[rows] if noise.ndim else noise, few
    points = _by_points(*problem, _factorise(*problem), added, joint)
    many = prompt.size > prompt.dim
    each, whole = many | points.singular, many | points.vague
    chosen = Fit(each, each, each.any(), each, each, evidence=whole, blur=whole, vague=whole)
    return jax.tree.map(jnp.where, chosen, weights, points)


def separated(kernel: Kernel, prompt: Prompt) -> Terms | None:
    """The kernel's terms, if any of them is to be fitted by its weights."""
    terms = split(cast(kernel, prompt.dtype), prompt.dim)
    too_wide = terms.linear is not None and prompt.dim > max(len(prompt.x), _MOST_WEIGHTS)
    return None if too_wide or (terms.linear is None and terms.constant is None) else terms


def padded_noise(noise: Array, prompt: Prompt) -> Array:
    """If each point has a noise, padding gets the largest, so that the smallest is unchanged."""
    if not noise.ndim:
        return noise
    kept = keep(prompt)
    noise = jnp.where(kept, noise if noise.size else 0, jnp.zeros_like(kept, noise.dtype))
    return jnp.where(kept, noise, jax.lax.stop_gradient(noise).max())


def rounding_floor(gram: Float[Array, "n n"], prefixes: bool = False) -> Array:
    """What must be added to a kernel matrix's diagonal to outweigh its rounding errors.

    With `prefixes`, entry j is for the points up to j.
    """
    sizes = jnp.abs(jax.lax.stop_gradient(gram))
    most = jnp.tril(jnp.cumsum(sizes, axis=0)).max(axis=1) if prefixes else sizes.sum(axis=1).max()
    return jnp.maximum(2 * epsilon(gram) * most, jnp.finfo(gram.dtype).tiny ** 0.5)


class Sizes(NamedTuple):
    """What decides the rounding error of a fit by points. Each is one number, or one a query.

    Attributes:
        labels, column: The lengths of A⁻¹y and A⁻¹k, with each entry times its prior deviation.
        irregular: The length of A⁻¹·`irregular`.
        points, floor, noise: The number of points, their `rounding_floor`, and their least noise.
        top, bottom: The largest label and the smallest.
    """

    labels: Array
    column: Array
    irregular: Array
    points: Array
    floor: Array
    noise: Array
    top: Array
    bottom: Array


def spoilt(kernel: Kernel, sizes: Sizes, prior: Array, total: Array) -> tuple[Array, Array]:
    """Whether rounding has spoilt each query's moments, and whether the matrix is singular.

    `prior` and `total` are the query's variance before and after the fit, the latter with noise.
    """
    noiseless = sizes.noise**2 < sizes.floor
    # Raising the noise to the floor is harmless if the smallest eigenvalue is far above it.
    singular = noiseless & ~(sizes.floor * sizes.irregular < 1e-3)
    # The moments' change when each entry of the matrix moves by its rounding.
    eps = epsilon(total) * (1 + jnp.sqrt(sizes.points.astype(total.dtype)) / 2)
    # Errors are judged against the labels' range, or with no noise their size, as all may be equal.
    spread = jnp.where(noiseless, jnp.maximum(sizes.top, -sizes.bottom), sizes.top - sizes.bottom)
    flags = eps * sizes.labels * sizes.column > _TOLERANCE * (spread + jnp.sqrt(total))
    # Without noise, the variance at a context point is 0, and has no digits to lose.
    exempt = noiseless if kernel.stationary else sizes.noise == 0
    flags |= ~exempt & (eps * (prior + sizes.column**2) > _TOLERANCE * total)
    return flags | singular, singular


def irregular(kept: Bool[Array, " n"], like: Array) -> Float[Array, " n"]:
    """A fixed, random-looking vector. Solving for it reveals a matrix's smallest eigenvalues."""
    return jnp.where(kept, jnp.cos(jnp.cumsum(kept).astype(like.dtype) ** 2), 0)


def evidence_blur(diagonal: Float[Array, " n"], solved: Float[Array, "n 2"]) -> Float[Array, ""]:
    """The change in the evidence when each entry of the matrix A moves by its own rounding.

    `solved` has two columns: A⁻¹·y, for the change in yᵀA⁻¹y, and A⁻¹·`irregular`, for the change
    in the determinant.
    """
    misfit, determinant = jnp.sum(diagonal * solved[:, 0] ** 2), norm(diagonal * solved[:, 1])
    return epsilon(solved) * (misfit + determinant)


def _factorise(kernel: Kernel, noise: Array, prompt: Prompt, terms: Terms | None = None) -> Factor:
    _check_memory(prompt)
    kept, gram = keep(prompt), _gram(kernel, prompt)
    floor = rounding_floor(gram)
    lower = cholesky(_with_noise(gram, noise, floor, kept))
    y, features = _sides(prompt, terms)
    # The labels are solved for apart, so that under `vmap` they share the other columns.
    y = solve_lower(lower, y)
    white = solve_lower(lower, jnp.column_stack([irregular(kept, gram), features]))
    fixed, diagonal, *sides = jax.lax.stop_gradient((lower, jnp.diag(gram), white[:, :1], y))
    probe, solved = (solve_lower(fixed, columns, transpose=True) for columns in sides)
    return Factor(lower.T, floor, diagonal, white[:, 1:], probe, y, solved)


def _by_points(
    kernel: Kernel,
    noise: Array,
    prompt: Prompt,
    factor: Factor,
    added: Array,
    joint: bool,
    terms: Terms | None = None,
) -> Fit:
    """Fits by the kernel matrix. Any linear and constant `terms` are then fitted by weights."""
    kept, m, lower = keep(prompt), len(prompt.query), factor.upper.T
    _check_memory(prompt)
    k = where_rows(kept, kernel(prompt.x, prompt.query), 0)
    # Only a derivative reads the matrix. Without one, it is not formed again.
    matrix = _with_noise(_gram(kernel, prompt), noise, factor.floor, kept)
    white = factor.labels, factor.features, solve_lower(lower, k)
    y, x, v = up_to_rotation(white, lower, matrix, (*_sides(prompt, terms), k))
    y, for_labels = y[:, 0], factor.solved

    prior = kernel.diagonal(prompt.query)
    mean, variance = matmul(y, v), jnp.maximum(prior - jnp.sum(v**2, axis=0), 0)
    covariance = (kernel(prompt.query) if joint else 0) - _products(v, joint)
    evidence, flags, vague = -jnp.sum(y**2) / 2, jnp.zeros(m, bool), jnp.array(False)
    blur = jnp.zeros_like(evidence)
    if terms is not None:
        left = Prompt(x, y, terms.features(prompt).query - matmul(v.T, x), kept)
        more, weights = by_weights(terms.variances(), jnp.ones((), y.dtype), left, joint)
        mean, variance = mean + more.mean, variance + more.variance
        covariance, evidence, blur = covariance + more.covariance, more.evidence, more.blur
        flags, vague = more.singular, more.vague
        fixed, residual = jax.lax.stop_gradient((lower, y - matmul(x, weights)))
        for_labels = solve_lower(fixed, residual[:, None], transpose=True)

    judged = noise, prompt, factor, for_labels, v, prior, variance + added
    lost, singular = _judge(kernel, *jax.lax.stop_gradient(judged))
    flags, vague = flags | lost, vague | singular
    blur += evidence_blur(factor.diagonal, jnp.hstack([for_labels, factor.irregular]))
    evidence -= log_determinant(lower, matrix) / 2
    return Fit(mean, variance, covariance, prior, flags, evidence, blur, vague)


def _judge(
    kernel: Kernel,
    noise: Array,
    prompt: Prompt,
    factor: Factor,
    for_labels: Float[Array, "n 1"],
    white: Float[Array, "n m"],
    prior: Array,
    total: Array,
) -> tuple[Array, Array]:
    """`spoilt`, given L⁻¹·k. Solving for A⁻¹·k doubles a query's cost, so a bound comes first."""

    def lengths(solved: Array) -> Array:
        return jnp.linalg.norm(jnp.sqrt(factor.diagonal)[:, None] * solved, axis=0)

    def verdict(columns: Array) -> tuple[Array, Array]:
        rest = prompt.size, factor.floor, noise.min(), prompt.y.max(), prompt.y.min()
        sizes = Sizes(lengths(for_labels), columns, norm(factor.irregular[:, 0]), *rest)
        return spoilt(kernel, sizes, prior, total)

    least = jnp.maximum(noise.min() ** 2, factor.floor) / 2  # of A's eigenvalues, after rounding
    bound = jnp.linalg.norm(white, axis=0) * jnp.sqrt(factor.diagonal.max() / least)
    columns = jax.lax.cond(
        in_any_task(verdict(bound)[0].any()),
        lambda: lengths(solve_lower(factor.upper.T, white, transpose=True)),
        lambda: bound,
    )
    return verdict(columns)


def _check_memory(prompt: Prompt) -> None:
    n, m = len(prompt.x), len(prompt.query)
    needed = 3 * n * (n + m) * prompt.dtype.itemsize
    limits.check_memory(f"An exact GP on {n:,} points and {m:,} queries", needed, "Use fewer.")


def _gram(kernel: Kernel, prompt: Prompt) -> Float[Array, "n n"]:
    kept = keep(prompt)
    return jnp.where(kept[:, None] & kept[None], kernel(prompt.x), 0)


def _with_noise(gram: Array, noise: Array, floor: Array, kept: Array) -> Float[Array, "n n"]:
    return gram + jnp.diag(jnp.where(kept, jnp.maximum(noise**2, floor), 1))


def _sides(prompt: Prompt, terms: Terms | None) -> tuple[Array, Array]:
    """The labels as columns, and the features of the terms, with zeros for padding."""
    y = prompt.y.reshape(len(prompt.y), prompt.outputs)
    features = prompt.x[:, :0] if terms is None else terms.features(prompt).x
    return where_rows(keep(prompt), y, 0), where_rows(keep(prompt), features, 0)


def _weights(prior: Array, noise: Array, prompt: Prompt) -> tuple[Array, ...]:
    """Solves for the weights by QR of [X; noise·I], which avoids squaring the condition number.

    X is x times the weights' prior deviations. Returns the weights' posterior mean, those
    deviations, R⁻¹, and the rounding error of each column of X.
    """
    kept, eps = keep(prompt), epsilon(prompt.x)
    x, y = jnp.where(kept[:, None], prompt.x, 0), jnp.where(kept, prompt.y, 0)
    # Too small to change the result, but enough that a variance of 0 keeps its derivative.
    nudge = jax.lax.stop_gradient(eps * noise**2 / (1 + jnp.sum(x**2, axis=0)))
    scale = jnp.sqrt(prior + jnp.where(prior > 0, 0, nudge + _least(x) ** 3))
    x *= scale[None]
    rounding = eps * jnp.linalg.norm(jax.lax.stop_gradient(x), axis=0)
    tall = jnp.vstack([x, jnp.diag(jnp.maximum(noise, rounding))])
    if prompt.dim <= _MOST_BY_PRODUCTS:
        q, lower = gram_schmidt(tall.T)
        r, projected = lower.T, jax.lax.scan(_project_out, jnp.pad(y, (0, prompt.dim)), q)[1]
    else:
        q, r = qr(tall)
        projected = matmul(y, q[: len(y)])
    sides = projected[:, None], jnp.eye(len(r), dtype=r.dtype)
    solved, inverse = (solve_lower(r.T, columns, transpose=True) for columns in sides)
    return scale * solved[:, 0], scale, inverse, rounding


def _project_out(y: Array, unit: Array) -> tuple[Array, Array]:
    """Taking the directions in turn stays accurate where rounding has left them not orthogonal."""
    share = matmul(y, unit)
    return y - share * unit, share


def by_weights(prior: Array, noise: Array, prompt: Prompt, joint: bool) -> tuple[Fit, Array]:
    """Fits a linear model with these prior variances. Also gives the weights' posterior mean."""
    kept, dim, sigma = keep(prompt), prompt.dim, jnp.maximum(noise, _least(noise))
    if noise.ndim:  # scale each row down until all have the smallest noise
        least = jax.lax.stop_gradient(sigma).min()
        shrink = least / sigma
        alike = prompt.replace(x=prompt.x * shrink[:, None], y=prompt.y * shrink)
        found, weights = by_weights(prior, jax.lax.stop_gradient(noise).min(), alike, joint)
        return found._replace(evidence=found.evidence + jnp.log(shrink).sum(where=kept)), weights
    weights, scale, inverse, rounding = _weights(prior, sigma, prompt)
    y, residual = (jnp.where(kept, a, 0) for a in (prompt.y, prompt.y - matmul(prompt.x, weights)))
    misfit = jnp.sum((residual / sigma) ** 2) + jnp.sum((weights / scale) ** 2)
    spare = (prompt.size - dim).astype(y.dtype)
    root = matmul(prompt.query * scale[None], sigma * inverse)
    blur = 100 * epsilon(y) * jnp.abs(y).max()  # below this noise, the labels must lie on a plane
    singular = ~(jnp.linalg.norm(rounding[:, None] * inverse) < 1e-3)
    singular |= (noise <= blur) & (jnp.abs(residual).max() > 10 * blur)
    return Fit(
        mean=matmul(prompt.query, weights),
        variance=jnp.sum(root**2, axis=1),
        covariance=_products(root.T, joint),
        cancelled=jnp.zeros_like(root[:, 0]),
        singular=jnp.broadcast_to(singular, len(root)),
        evidence=-misfit / 2 + jnp.log(jnp.abs(jnp.diag(inverse))).sum() - spare * jnp.log(sigma),
        blur=jax.lax.stop_gradient(epsilon(y) * norm(y / sigma * residual / sigma)),
        vague=singular | (noise <= blur),
    ), weights


def _products(columns: Float[Array, "n m"], joint: bool) -> Float[Array, "k k"]:
    return matmul(columns.T, columns) if joint else jnp.zeros((0, 0), columns.dtype)


def _least(like: Array) -> float:
    return float(jnp.finfo(like.dtype).tiny) ** 0.25

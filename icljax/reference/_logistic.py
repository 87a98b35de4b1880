"""Kernel logistic regression, by Newton's method.

The unknowns are the scores at the context points or, for a linear kernel, the weights. Scores and
labels have one column for two classes, and otherwise one for each class. A point's "share" is its
weight in the mean loss, divided by the ridge.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.linalg import cholesky, cholesky_solve, qr, solve_lower
from icljax._core.numerics import cast, epsilon, matmul
from icljax._core.types import Scalar
from icljax.distributions import Categorical, Diagnostics, check_classes, is_class, one_hot
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._gp_terms import Terms, split
from icljax.reference._shapes import check_pairs

_MOST_STEPS, _SHORTEST_STEP = 200, 2.0**-30


def logistic(kernel: Kernel, ridge: Scalar, prompt: Prompt, classes: int = 2) -> Categorical:
    """Minimises the mean cross-entropy plus ridge·‖f‖²/2, in the kernel's function space.

    Two classes have one function and a sigmoid, and more have one each and a softmax. With
    `kernels.Linear()` it is scikit-learn's `LogisticRegression(C=1/(n·ridge))` with no intercept.
    Add a number to the kernel for one, which is then penalised too. With ridge = 1/n, it is the
    mode of a GP classifier. A fit that rounding has spoilt is flagged `diverged`.

    >>> prompt = icl.Prompt([-1, 1], [0, 1], query=[1])
    >>> print(f"{icl.reference.logistic(icl.kernels.Linear(), 1.0, prompt).logits[0, 1]:.4f}")
    0.4011
    """
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    check_pairs("Logistic regression", prompt, vectors=False)
    classes, n = checks.integer("classes", classes, 2), prompt.y.shape[-1]
    check_classes(prompt.y, classes, prompt.mask)
    size = n * (3 * n * (classes if classes > 2 else 1) + 2 * n + len(prompt.query))
    if _linear_terms(kernel, prompt, classes) is not None:
        size = 3 * (n + prompt.dim) * (prompt.dim + 1) * classes**2
    check_memory(f"A fit to {n:,} points", size * prompt.dtype.itemsize, "Use fewer.")
    kernel, ridge = cast((kernel, checks.positive("ridge", ridge)), prompt.dtype)
    return _logistic(kernel, ridge, prompt, classes)


@functools.partial(jax.jit, static_argnums=3)
def _logistic(kernel: Kernel, ridge: Array, prompt: Prompt, classes: int) -> Categorical:
    prompt, finite = sanitize(prompt)
    kept, y = keep(prompt).astype(prompt.dtype), columns(prompt.y, classes)
    shares = kept / (ridge * jnp.maximum(kept.sum(), 1))
    if (terms := _linear_terms(kernel, prompt, classes)) is None:
        found, f, residual = _by_points(kernel, prompt, y, shares)
    else:
        found, f, residual = _by_weights(terms, prompt, y, shares)
    tolerance = epsilon(f) ** (1 / 3) * (1 + jnp.abs(f).max()) / 4
    flags = Diagnostics(
        diverged=~(jnp.abs(kept[:, None] * residual).max() <= tolerance),
        empty=kept.sum() == 0,
        out_of_range=~is_class(prompt.y, classes).all(),
    )
    flags = jax.tree.map(lambda flag: jnp.broadcast_to(flag, finite.shape), flags)
    return Categorical(logits(jnp.where(finite[:, None], found, jnp.nan)), flags)


def _linear_terms(kernel: Kernel, prompt: Prompt, classes: int) -> Terms | None:
    """The kernel's terms, if it is a linear model whose weights are few enough to solve for."""
    terms, few = split(kernel, prompt.dim), prompt.dim * classes <= max(prompt.y.shape[-1], 1024)
    return terms if terms.rest is None and few else None


def _by_points(kernel: Kernel, prompt: Prompt, y: Array, shares: Array) -> tuple[Array, ...]:
    """The scores at the queries, those at the context points, and the residual of the latter."""
    gram = kernel(prompt.x)
    f = scores(gram, y, shares)
    c = shares[:, None] * errors(y, f)
    # K magnifies the rounding in c, which one more step of Newton's method takes out.
    c += _inverse(*jax.lax.stop_gradient((gram, shares, f, f - matmul(gram, c))))
    return matmul(kernel(prompt.query, prompt.x), c), f, f - matmul(gram, c)


def _by_weights(terms: Terms, prompt: Prompt, y: Array, shares: Array) -> tuple[Array, ...]:
    """As `_by_points`, by solving for the weights in a basis that whitens the columns.

    A linear kernel's matrix holds squares of the inputs, so on a table in raw units it would lose
    the small columns to rounding.
    """
    features, prior = terms.features(prompt), terms.variances()
    scale = jnp.sqrt(prior + jnp.finfo(y.dtype).tiny ** 0.75)[None]  # finite derivative at 0
    x, identity = features.x * scale, jnp.eye(len(prior), dtype=y.dtype)
    rows = jax.lax.stop_gradient(jnp.vstack([jnp.sqrt(shares)[:, None] * x, identity]))
    basis = solve_lower(qr(rows)[1].T, identity, transpose=True)
    white = matmul(x, basis)

    def slope(u: Array) -> Array:
        found = matmul(basis.T, matmul(basis, u))
        found -= matmul(white.T, shares[:, None] * errors(y, matmul(white, u)))
        # Adding one number to every class's score changes no probability, so rounding can lose the
        # curvature in that direction. This term restores it, and is 0 at the solution.
        return found + u.mean(axis=1, keepdims=True) if y.shape[1] > 1 else found

    def invert(curvature: Callable, b: Array) -> Array:
        matrix = jax.jacfwd(curvature)(jnp.zeros_like(b)).reshape(b.size, b.size)
        matrix += 4 * epsilon(x) * jnp.diag(jnp.diag(matrix))
        return cholesky_solve(cholesky(matrix), b.reshape(-1, 1)).reshape(b.shape)

    def propose(u: Array) -> tuple[Array, Callable, Array]:
        found, curvature = jax.linearize(slope, u)
        direction = invert(curvature, found)

        def improves(step: Array) -> Array:
            """The loss is convex, so it has fallen if these two slopes sum to a descent."""
            both = slope(u - step * direction) + slope(u - step / 2 * direction)
            return jnp.sum(both * direction) > 0

        change, size = (jnp.abs(matmul(white, a)).max() for a in (direction, u))
        return direction, improves, change > epsilon(x) ** 0.5 * (1 + size) / 64

    start = jnp.zeros_like(x, shape=(len(basis), y.shape[1]))
    u = jax.lax.custom_root(slope, start, lambda _, start: newton(propose, start), invert)
    w, step = matmul(basis, u), jax.lax.stop_gradient(matmul(basis, propose(u)[0]))
    w = jnp.where(jnp.isnan(step), jnp.nan, w)  # a NaN in the data leaves u at its start
    return matmul(features.query * scale, w), matmul(x, w), matmul(x, step)


def newton(propose: Callable[[Array], tuple[Array, Callable, Array]], start: Array) -> Array:
    """Newton's method, with each step halved until it is an improvement.

    `propose(z)` gives the full step to subtract from z, a test of whether some fraction of it is an
    improvement, and whether z still needs improving.
    """

    def advance(state: tuple) -> tuple:
        z, count, _ = state
        direction, improves, unfinished = propose(z)
        step = jax.lax.while_loop(
            lambda s: (s > _SHORTEST_STEP) & ~improves(s), lambda s: s / 2, jnp.ones((), z.dtype)
        )
        moved = step > _SHORTEST_STEP
        return jnp.where(moved, z - step * direction, z), count + 1, moved & unfinished

    return jax.lax.while_loop(lambda s: s[2] & (s[1] < _MOST_STEPS), advance, (start, 0, True))[0]


def columns(y: Float[Array, " n"], classes: int) -> Float[Array, "n c"]:
    return one_hot(y, classes)[:, classes == 2 :]


def logits(f: Float[Array, "n c"]) -> Float[Array, "n classes"]:
    return jnp.hstack([jnp.zeros_like(f), f]) if f.shape[1] == 1 else f


def errors(y: Float[Array, "n c"], f: Float[Array, "n c"]) -> Float[Array, "n c"]:
    """The labels less their probabilities, with no cancellation where they nearly agree."""
    if f.shape[1] == 1:
        return y * jax.nn.sigmoid(-f) - (1 - y) * jax.nn.sigmoid(f)
    others = (1 - y) * jax.nn.softmax(f)
    return y * others.sum(axis=1, keepdims=True) - others


@jax.custom_jvp
def scores(gram: Array, y: Array, shares: Array) -> Array:
    """The optimal scores at the context points: the f that equals K·(shares·errors(y, f))."""

    def miss(f: Array) -> Array:
        return f - _pull(gram, y, shares, f)

    def propose(f: Array) -> tuple[Array, Callable, Array]:
        size = jnp.linalg.norm(error := miss(f))
        direction = error - matmul(gram, _inverse(gram, shares, f, error))

        def improves(step: Array) -> Array:
            return jnp.linalg.norm(miss(f - step * direction)) < (1 - step / 4) * size

        floor = matmul(jnp.abs(gram), shares[:, None] * jnp.abs(errors(y, f)))
        return direction, improves, size > 2 * epsilon(y) * jnp.linalg.norm(floor)

    return newton(propose, jnp.zeros_like(y))


@scores.defjvp
def _scores_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    f, (gram, _, shares) = scores(*primals), primals
    _, change = jax.jvp(lambda k, y, shares: _pull(k, y, shares, f), primals, tangents)
    return f, change - matmul(gram, _inverse(gram, shares, f, change))


def _pull(gram: Array, y: Array, shares: Array, f: Array) -> Array:
    return matmul(gram, shares[:, None] * errors(y, f))


def _inverse(gram: Array, shares: Array, f: Array, b: Array) -> Array:
    """(K + W⁻¹)⁻¹·b for the loss's curvature W, by Rasmussen and Williams's sections 3.4 and 3.5.

    It factorises I + √D·K·√D for each class, whose eigenvalues are at least 1.
    """
    binary, identity = f.shape[1] == 1, jnp.eye(len(f), dtype=f.dtype)
    d = shares[:, None] * (jax.nn.sigmoid(f) * jax.nn.sigmoid(-f) if binary else jax.nn.softmax(f))
    roots = jnp.where(d > 0, jnp.sqrt(jnp.where(d > 0, d, 1)), 0)

    def damped(root: Array, sides: Array) -> Array:
        factor = cholesky(identity + root[:, None] * gram * root[None])
        return root[:, None] * cholesky_solve(factor, root[:, None] * sides)

    if binary:
        return damped(roots[:, 0], b)
    each = jax.lax.map(lambda root: damped(root, identity), roots.T)
    total = each.sum(axis=0) + jnp.diag((shares == 0).astype(f.dtype))
    apart = matmul(each, b.T[..., None])
    common = cholesky_solve(cholesky(total), apart.sum(axis=0))
    return (apart - matmul(each, common[None]))[..., 0].T

"""Kernel logistic regression, by Newton's method on the optimality condition of its dual.

Scores have one column for two classes, and otherwise one for each class. So do the labels.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.linalg import cholesky, cholesky_solve
from icljax._core.numerics import cast, epsilon, matmul
from icljax._core.types import Scalar
from icljax.distributions import Categorical, Diagnostics, check_classes, is_class, one_hot
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._gp_terms import Terms, split
from icljax.reference._logistic_weights import weights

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
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    classes, n = checks.integer("classes", classes, 2), prompt.y.shape[-1]
    check_classes(prompt.y, classes, prompt.mask)
    size = n * (3 * n * (classes if classes > 2 else 1) + 2 * n + len(prompt.query))
    if _linear_terms(kernel, prompt, classes) is not None:
        size = 3 * (n + prompt.dim) * (prompt.dim + 1) * classes**2
    check_memory(f"A fit to {n:,} points", size * prompt.dtype.itemsize, "Use fewer.")
    return _logistic(
        *cast((kernel, checks.positive("ridge", ridge)), prompt.dtype), prompt, classes
    )


@functools.partial(jax.jit, static_argnums=3)
def _logistic(kernel: Kernel, ridge: Array, prompt: Prompt, classes: int) -> Categorical:
    prompt, finite = sanitize(prompt)
    kept, y = keep(prompt).astype(prompt.dtype), columns(prompt.y, classes)
    shares = kept / (ridge * jnp.maximum(kept.sum(), 1))
    terms = _linear_terms(kernel, prompt, classes)
    found, f, residual = (
        _by_points(kernel, prompt, y, shares)
        if terms is None
        else _by_weights(terms, prompt, y, shares)
    )
    spoilt = ~(
        jnp.abs(kept[:, None] * residual).max()
        <= epsilon(f) ** (1 / 3) * (1 + jnp.abs(f).max()) / 4
    )
    found = jnp.where(finite[:, None], found, jnp.nan)
    flags = {
        "diverged": spoilt,
        "empty": kept.sum() == 0,
        "out_of_range": ~is_class(prompt.y, classes).all(),
    }
    flags = {name: jnp.broadcast_to(flag, finite.shape) for name, flag in flags.items()}
    return Categorical(logits(found), Diagnostics(**flags))


def _linear_terms(kernel: Kernel, prompt: Prompt, classes: int) -> Terms | None:
    """If the kernel is a linear model whose weights are few enough to solve for."""
    terms, few = split(kernel, prompt.dim), prompt.dim * classes <= max(prompt.y.shape[-1], 1024)
    return terms if terms.rest is None and few else None


def _by_points(kernel: Kernel, prompt: Prompt, y: Array, shares: Array) -> tuple[Array, ...]:
    """The scores at the queries and on the context, and how far the latter are from settled."""
    gram = kernel(prompt.x)
    f = scores(gram, y, shares)
    c = shares[:, None] * errors(y, f)
    # K magnifies the rounding in c, which one more step of Newton's method takes out.
    c += _inverse(*jax.lax.stop_gradient((gram, shares, f, f - matmul(gram, c))))
    return matmul(kernel(prompt.query, prompt.x), c), f, f - matmul(gram, c)


def _by_weights(terms: Terms, prompt: Prompt, y: Array, shares: Array) -> tuple[Array, ...]:
    """As `_by_points`."""
    features, prior = terms.features(prompt), terms.variances()
    scale = jnp.sqrt(prior + jnp.finfo(y.dtype).tiny ** 0.75)[None]  # 0 keeps its derivative
    x = features.x * scale
    w, step = weights(x, shares, functools.partial(errors, y), y.shape[1])
    return matmul(features.query * scale, w), matmul(x, w), matmul(x, step)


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
    """The f that equals K·(shares·errors). A share is a point's weight in the mean over ridge."""

    def miss(f: Array) -> Array:
        return f - _pull(gram, y, shares, f)

    def advance(state: tuple) -> tuple:
        f, count, _ = state
        size = jnp.linalg.norm(error := miss(f))
        direction = error - matmul(gram, _inverse(gram, shares, f, error))

        def fails(step: Array) -> Array:
            return ~(jnp.linalg.norm(miss(f - step * direction)) < (1 - step / 4) * size)

        step = jax.lax.while_loop(
            lambda step: (step > _SHORTEST_STEP) & fails(step), lambda s: s / 2, jnp.ones_like(size)
        )
        moved = step > _SHORTEST_STEP
        floor = matmul(jnp.abs(gram), shares[:, None] * jnp.abs(errors(y, f)))
        going = moved & (size > 2 * epsilon(y) * jnp.linalg.norm(floor))
        return jnp.where(moved, f - step * direction, f), count + 1, going

    start = (jnp.zeros_like(y), 0, True)
    return jax.lax.while_loop(lambda s: s[2] & (s[1] < _MOST_STEPS), advance, start)[0]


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

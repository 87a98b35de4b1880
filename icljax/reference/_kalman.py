"""The Kalman filter.

It carries a square root of the state's covariance, and never subtracts one covariance from another.
So no variance can turn negative, and a vague first state costs half as many digits as it would.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from icljax._core import checks
from icljax._core.linalg import solve_lower
from icljax._core.numerics import cast, epsilon, gram_schmidt, matmul
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Gaussian
from icljax.prompt import Prompt, keep, label_shape
from icljax.reference._limited import limited
from icljax.reference._steps import finished, sanitized

_MOST_MOVED = 0.03  # by rounding, in standard deviations of the prediction


def kalman(
    transition: Numbers,
    observation: Numbers | None,
    process_covariance: Numbers,
    noise_covariance: Numbers,
    prompt: Prompt,
    *,
    control: Numbers | None = None,
    initial_mean: Numbers = 0.0,
    initial_covariance: Numbers = 1.0,
    prefixes: bool = False,
) -> Gaussian:
    """The exact distribution of the next label of a linear system with a hidden state s.

        sₜ = A·sₜ₋₁ + B·xₜ + N(0, Q),    yₜ = C·sₜ + N(0, R)

    A covariance is a matrix, its diagonal, or one variance for every coordinate. It may be
    singular. For vector labels, the result has each output's own variance. A prediction is flagged
    `diverged` if rounding could move it by a few percent of its standard deviation. Padding is
    skipped, so the steps on either side of it are neighbours.

    Args:
        transition: A, a square matrix. A number means a state of one coordinate.
        observation: C, with a row for each output. A vector is one row. With None, each step's x is
            its row, so the state is the weights of a regression, and there is no control.
        process_covariance: Q.
        noise_covariance: R.
        prompt: The sequence. Its x and its query are the inputs, if there are any.
        control: B, with a column for each input. A vector is one column.
        initial_mean, initial_covariance: Of the first state, before B·x is added to it.
        prefixes: Predict each label of the context from those before it.

    >>> prompt = icl.Prompt.sequence([1, 2, 2.5, 4])
    >>> out = icl.reference.kalman([[1, 1], [0, 1]], [1, 0], 0.01, 0.25, prompt)
    >>> print(f"{out.mean[0]:.3f} {out.variance[0]:.3f}")
    4.751 0.637
    """
    noises = process_covariance, noise_covariance
    system = System.of(transition, observation, *noises, control, initial_mean, initial_covariance)
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    _check_fit(system, prompt)
    job = f"A Kalman filter with a state of {len(system.mean):,} coordinates"
    return limited(job, _predict, prompt, system, static=(bool(prefixes),))


def _check_fit(system: "System", prompt: Prompt) -> None:
    if system.observation is None:
        if prompt.dim != (size := len(system.mean)) or prompt.outputs > 1:
            raise ValueError(
                f"With observation=None, x needs a column for each of the state's {size} "
                f"coordinate(s), and each label is one number. But x has shape {prompt.x.shape} "
                f"and y {prompt.y.shape}."
            )
    elif prompt.dim != (inputs := system.control.shape[1]):
        raise ValueError(
            f"control has {inputs} column(s), one for each input, but x has shape {prompt.x.shape}."
        )
    elif prompt.outputs != (outputs := len(system.observation)):
        raise ValueError(
            f"observation has {outputs} row(s), one for each output, but y has shape "
            f"{prompt.y.shape}."
        )


class System(NamedTuple):
    """The arguments of `kalman`, in full. Each covariance is held as an L of which it is L·Lᵀ."""

    transition: Float[Array, "s s"]
    observation: Float[Array, "k s"] | None
    process: Float[Array, "s s"]
    noise: Float[Array, "k k"]
    control: Float[Array, "s d"]
    mean: Float[Array, " s"]
    spread: Float[Array, "s s"]

    @classmethod
    def of(
        cls,
        transition: Numbers,
        observation: Numbers | None,
        process_covariance: Numbers,
        noise_covariance: Numbers,
        control: Numbers | None,
        initial_mean: Numbers,
        initial_covariance: Numbers,
    ) -> "System":
        """Checks the arguments of `kalman`."""
        a = jnp.atleast_2d(checks.finite("transition", transition, 2))
        if observation is None and control is not None:
            raise ValueError("With observation=None, x is the observation and not a control input.")
        c = None
        if observation is not None:
            c = jnp.atleast_2d(checks.finite("observation", observation, 2))
        b = a[:, :0] if control is None else checks.finite("control", control, 2)
        b, size = b if b.ndim == 2 else b.reshape(-1, 1), len(a)
        mean = checks.finite("initial_mean", initial_mean, 1)
        if a.shape != (size, size) or not size:
            raise ValueError(f"transition must be a square matrix; got shape {a.shape}.")
        for name, unit, count in (
            ("observation", "column", size if c is None else c.shape[1]),
            ("control", "row", len(b)),
            ("initial_mean", "number", mean.size if mean.ndim else size),
        ):
            if count != size:
                raise ValueError(
                    f"{name} needs a {unit} for each of the state's {size} coordinate(s), but it "
                    f"has {count}."
                )
        process = _root("process_covariance", process_covariance, size)
        noise = _root("noise_covariance", noise_covariance, 1 if c is None else len(c))
        spread = _root("initial_covariance", initial_covariance, size)
        return cls(a, c, process, noise, b, jnp.broadcast_to(mean, size), spread)

    def at(self, x: Array) -> tuple[Float[Array, "k s"], Array | float]:
        """C and B·x, at a step with this input."""
        if self.observation is None:
            return x[None], 0.0
        return self.observation, matmul(self.control, x)


def _root(name: str, given: Numbers, size: int) -> Array:
    covariance = checks.finite(name, given, 2)
    if covariance.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"{name} must be a number, or have shape ({size},) or ({size}, {size}); got "
            f"{covariance.shape}."
        )
    if covariance.ndim < 2:
        return jnp.diag(jnp.broadcast_to(_sqrt(checks.nonnegative(name, given, 1)), size))
    if (values := checks.known(given)) is not None:
        units = np.sqrt(np.where(np.diag(values) > 0, np.diag(values), np.finfo("float32").tiny))
        scaled = values / np.outer(units, units)
        if max(np.abs(scaled - scaled.T).max(), -np.linalg.eigvalsh(scaled)[0]) > 1e-5 * size:
            raise ValueError(f"{name} must be symmetric, with no negative eigenvalue; got {given}.")
    return _cholesky(covariance)


def _sqrt(variance: Array) -> Array:
    """With a finite derivative at 0."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


@jax.jit
def _cholesky(covariance: Array) -> Array:
    """Unlike `linalg.cholesky`, it takes a singular matrix, and gives that columns of zeros."""

    def remove(left: Array, index: Array) -> tuple[Array, Array]:
        pivot, whole = left[index, index], covariance[index, index]
        nothing = (pivot <= 4 * epsilon(left) * whole) & (pivot >= -1e-2 * whole)
        column = jnp.where(nothing, 0, left[index] / jnp.sqrt(jnp.where(nothing, 1, pivot)))
        return left - jnp.outer(column, column), column

    return jax.lax.scan(remove, (covariance + covariance.T) / 2, jnp.arange(len(covariance)))[1].T


class _Belief(NamedTuple):
    """About the next state, before its input.

    Attributes:
        mean, root: Its mean, and a square root of its covariance.
        blur: The covariance of the rounding errors so far, in units of the machine's epsilon. The
            filter forgets them as it forgets any other noise.
    """

    mean: Float[Array, " s"]
    root: Float[Array, "s s"]
    blur: Float[Array, "s s"]


def _squares(rows: Array) -> Array:
    return jnp.sum(rows**2, axis=1)


def _forecast(system: System, belief: _Belief, x: Array) -> tuple[Array, Array, Array]:
    """The next label's mean and variance, and whether rounding has spoilt them."""
    c, push = system.at(x)
    state = belief.mean + push
    variance = _squares(matmul(c, belief.root)) + _squares(system.noise)
    blur = jnp.abs(jnp.sum(matmul(c, belief.blur) * c, axis=1))
    blur += matmul(jnp.abs(c), jnp.abs(state)) ** 2
    lost = ~(epsilon(blur) * jnp.sqrt(blur) <= _MOST_MOVED * jnp.sqrt(variance))
    return matmul(c, state), variance, lost


def _updated(system: System, belief: _Belief, x: Array, y: Array) -> _Belief:
    """Sees one label, and moves on a step."""
    (a, _, process, noise, *_), (c, push), k = system, system.at(x), len(y)
    zeros, state = jnp.zeros_like(c), belief.mean + push
    # These rows write the label and the next state in terms of independent standard normals.
    rows = jnp.block(
        [[noise, matmul(c, belief.root), zeros], [zeros.T, matmul(a, belief.root), process]]
    )
    lower = gram_schmidt(rows)[1]
    whiten = solve_lower(lower[:k, :k], jnp.eye(k, dtype=y.dtype))
    surprise, gain = matmul(whiten, y - matmul(c, state)), matmul(lower[k:, :k], whiten)

    sizes = matmul(jnp.abs(jnp.vstack([c, a])), jnp.abs(state))
    errors = sizes**2 + _squares(rows) * (1 + jnp.sum(surprise**2))
    kept = a - matmul(gain, c)
    blur = matmul(matmul(kept, belief.blur), kept.T) + matmul(gain * errors[None, :k], gain.T)
    blur = jax.lax.stop_gradient(blur + jnp.diag(errors[k:]))
    return _Belief(matmul(a, state) + matmul(lower[k:, :k], surprise), lower[k:, k:], blur)


@functools.partial(jax.jit, static_argnums=2)
def _predict(given: Prompt, system: System, prefixes: bool) -> Gaussian:
    prompt, finite = sanitized(given, prefixes)
    system = cast(system, prompt.dtype)

    def step(belief: _Belief, point: tuple) -> tuple[_Belief, tuple]:
        x, y, kept = point
        after = jax.tree.map(
            functools.partial(jnp.where, kept), _updated(system, belief, x, y), belief
        )
        return after, _forecast(system, belief, x)

    first = _Belief(system.mean, system.spread, jnp.zeros_like(system.spread))
    labels = prompt.y.reshape(len(prompt.x), prompt.outputs)
    last, found = jax.lax.scan(step, first, (prompt.x, labels, keep(prompt)))
    if not prefixes:
        found = jax.vmap(functools.partial(_forecast, system, last))(prompt.query)
    mean, variance, lost = (a.reshape(len(finite), *label_shape(prompt)) for a in found)
    return finished(Gaussian(mean, variance, Diagnostics(diverged=lost)), given, finite, prefixes)

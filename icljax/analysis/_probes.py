"""Reading a prediction from each layer, and matching it to the steps of a solver."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from icljax._core import checks
from icljax._core.linalg import cholesky, cholesky_solve, svd
from icljax._core.numerics import einsum, epsilon, matmul
from icljax._core.pytree import Pytree
from icljax._core.types import Context, Numbers
from icljax.analysis._estimate import Estimate
from icljax.analysis._sensitivity import cosine
from icljax.analysis._tasks import each_task
from icljax.model import Transformer, as_pytree, call, query_streams, read_layers
from icljax.priors import PriorLike
from icljax.prompt import Prompt, Task


class Probes(Pytree):
    """A linear read-out of each layer's `features`, as `probe` fits them."""

    features: Callable
    weights: Float[Array, "layers width *k"]
    offsets: Float[Array, "layers *k"]

    def __call__(self, prompt: Prompt) -> Float[Array, "layers m *k"]:
        features = _read(self.features, prompt)
        weights, offsets = (a.astype(features.dtype) for a in (self.weights, self.offsets))
        return einsum("lmw,lw...->lm...", features, weights) + offsets[:, None]


def probe(
    key: PRNGKeyArray,
    model: Transformer | Callable[[Prompt], Numbers],
    prior: PriorLike,
    tasks: int = 1024,
    context: Context = 64,
    queries: int = 4,
) -> Probes:
    """Fits a linear read-out from each layer to the true values, by least squares on fresh tasks.

    `model` is a `Transformer`, whose layer 0 is its embedding, or a function from a prompt to
    features of shape (layers, m, width). The other arguments are those of `icljax.evaluate`.

    Returns:
        A function from a prompt to one row of means for each layer. Its `weights` and `offsets`
        hold the read-outs. Vector labels add a last axis to each, with a read-out for each output.

    >>> key, prior = jax.random.key(0), icl.priors.Linear(dim=2)
    >>> probes = icl.analysis.probe(key, icl.construct.least_squares(2, depth=3), prior, context=8)
    >>> probes(prior.sample(key, n=8, m=5).prompt).shape
    (4, 5)
    """
    if isinstance(model, Transformer):
        source = Partial(query_streams, model)
    elif callable(model):
        source = as_pytree(model)
    else:
        raise ValueError(f"model must be a Transformer or a function; got {type(model).__name__}.")

    def example(task: Task) -> tuple[Array, Array]:
        return _read(source, task.prompt), _answers(task)

    features, y = each_task(example, key, prior, tasks, context, queries)
    if len(y := jax.lax.collapse(y, 0, 2)) <= 2 * features.shape[-1]:
        raise ValueError(f"{len(y)} queries are too few to fit {features.shape[-1]} weights.")
    x = features.swapaxes(0, 1).reshape(features.shape[1], len(y), -1)
    fit = _least_squares if y.ndim == 1 else jax.vmap(_least_squares, (None, 1), -1)
    return Probes(source, *jax.lax.map(lambda x: fit(x, y), x))


def similarity(
    key: PRNGKeyArray,
    layers: Transformer | Callable,
    steps: Callable,
    prior: PriorLike,
    tasks: int = 256,
    context: Context = 64,
    queries: int = 16,
) -> Estimate:
    """How closely each layer of a model resembles each step of a solver.

    The result has shape (layers, steps). Each entry is the cosine between the two vectors of errors
    at a task's queries, as in Fu et al. (arXiv 2310.17086). With vector labels, it is the mean of
    the outputs' cosines.

    `layers` and `steps` are functions from a prompt to rows of means, such as the result of `probe`
    and a partial of `iterates`. `layers` may also be a `Transformer`, whose own read-out is then
    applied to each layer. The other arguments are those of `icljax.evaluate`.
    """
    checks.integer("queries", queries, 2)

    if isinstance(layers, Transformer):
        layers = Partial(read_layers, layers)

    def compare(task: Task) -> Array:
        if task.prompt.ordered:
            raise ValueError(
                "similarity compares errors over queries, and a sequence has only one."
            )
        errors, answers = [], _answers(task)
        for name, function in (("layers", layers), ("steps", steps)):
            rows = checks.real(f"The result of {name}", call(function, task.prompt))
            if rows.shape[1:] != answers.shape:
                wanted = ", ".join(map(str, (name, *answers.shape)))
                raise ValueError(f"{name} must return shape ({wanted}); got {rows.shape}.")
            errors.append((rows - answers[None]).reshape(len(rows), len(answers), -1).mT)
        return cosine(errors[0][:, None], errors[1][None]).mean(axis=-1)

    return Estimate(jnp.moveaxis(each_task(compare, key, prior, tasks, context, queries), 0, -1))


def _answers(task: Task) -> Array:
    return task.target if task.truth is None else task.truth


def _read(source: Callable, prompt: Prompt) -> Array:
    features, m = call(source, prompt), len(prompt.query)
    if hasattr(features, "ok"):
        raise ValueError(
            "probe reads layers, not a prediction. For a Flax module, pass its .model."
        )
    features = checks.floats("The features", features)
    if features.ndim != 3 or features.shape[1] != m:
        raise ValueError(
            f"The features must have shape (layers, {m}, width); got {features.shape}."
        )
    return features


def _least_squares(x: Array, y: Array) -> tuple[Array, Array]:
    """The weights and the offset. Columns are scaled first, as registers differ hugely in size."""
    center, level = x.mean(axis=0), y.mean()
    x, y = x - center[None], y - level
    shift, rise = x.mean(axis=0), y.mean()  # what rounding left in the means
    x, y = x - shift[None], (y - rise).astype(x.dtype)
    # A column that varies only in its last digits is constant.
    reach = jnp.abs(x).max(axis=0)
    reach = jnp.where(reach <= 2 * epsilon(x) * jnp.abs(center), jnp.inf, reach)
    spread = jnp.where(jnp.isinf(reach), reach, reach * (x / reach[None]).std(axis=0))
    x /= spread[None]
    # The SVD has no derivative here. It only picks a basis, in which the normal equations are
    # well conditioned, and derivatives flow through those.
    _, values, rows = svd(x)
    used = values > 100 * epsilon(x) * values[0]
    basis = rows.T / jnp.where(used, values, jnp.inf)[None]
    white = matmul(x, basis)
    factor = cholesky(matmul(white.T, white) + jnp.diag((~used).astype(x.dtype)))
    weights = matmul(basis, cholesky_solve(factor, matmul(white.T, y[:, None])))[:, 0] / spread
    return weights, level + rise - matmul(center + shift, weights)

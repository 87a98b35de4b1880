"""What a construction tells `predict` about the estimator that it should equal."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core.numerics import divide, epsilon
from icljax._core.pytree import Pytree, static
from icljax._core.registry import Absent
from icljax._core.types import PyTree, Scalar
from icljax.distributions import Categorical, Diagnostics, Prediction, gathered, only_flags
from icljax.model import _functions
from icljax.model._maps import State
from icljax.prompt import Prompt, keep

_RUNAWAY = 100  # times the largest label


class Target(Pytree):
    """Judges a model against the problem that it was built to solve.

    A subclass declares its fields, and defines whichever of these methods suit it. Their flags
    accumulate. The prompts that they get may hold padding, so they must heed the mask. A target
    never sees the weights, so editing or training them cannot leave it stale.

    >>> class Positive(icl.model.Target):
    ...     def compare(self, prompt, prediction):
    ...         return icl.Diagnostics(out_of_range=prediction.mean < 0)
    >>> model = icl.construct.least_squares(dim=1, depth=8).replace(target=Positive())
    >>> print(icl.predict(model, icl.Prompt([1], [2], query=[1, -1])).ok)
    [ True False]
    """

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        """Judges the prediction at every query. By default, it flags an empty context."""
        return Diagnostics(empty=prompt.size == 0)

    def diagnose(
        self, prompt: Prompt, context: State, query: State, readout: Float[Array, " k"]
    ) -> Diagnostics:
        """Judges one query from inside the model, with one number in each field.

        `context` holds the last layer's registers on the context's rows, by name. `query` holds
        the query's own row if the queries share a sequence, and is otherwise empty. `readout` is
        what the head reads. Bounds are for a read-out of a mean and then a variance, and whatever
        the head changes is added to them. For classes, the bound is on the probabilities.
        """
        return Diagnostics()

    def unstable(self, prompt: Prompt, run: Callable[[Array], State]) -> Bool[Array, ""] | None:
        """Whether the model diverges on this context, judged by labels of the target's choosing.

        `run(labels)` runs it again, and gives the last layer's registers on the context's rows.
        """
        return None


def ran_away(
    prompt: Prompt, out: Prediction, units: tuple[Scalar, Scalar] | None, prefixes: bool = False
) -> Diagnostics:
    """Judges a model with no target: has its mean gone far beyond any line through the context?

    `units` are the labels' shift and scale, if the model has them. With `prefixes`, query i has
    only the points before i as context.
    """
    if isinstance(out, Categorical):
        return Diagnostics()

    def largest(values: Array) -> Array:
        values = jnp.where(keep(prompt)[:, None], jnp.abs(values), 0)
        if prefixes:
            return jax.lax.cummax(jnp.vstack([jnp.zeros_like(values[:1]), values[:-1]]))
        return values.max(axis=0, keepdims=True)

    first = prompt.x[jnp.argmax(keep(prompt))][None]
    spread = largest(prompt.x - first)
    reach = divide(jnp.abs(prompt.query - first), jnp.where(spread > 0, spread, jnp.abs(first)))
    size = largest(prompt.y[:, None])[:, 0] + (jnp.abs(units[0]) + units[1] if units else 0)
    most = _RUNAWAY * size * jnp.maximum(reach.max(axis=1), 1)
    return Diagnostics(diverged=(size > 0) & (jnp.abs(out.mean) > most))


class Equals(Target, tag="target.equals"):
    """Measures the distance from a function's prediction.

    A `functools.partial` is taken apart, so that its numbers are leaves and can be saved.

    Attributes:
        numbers, settings: Its arguments, by position or by name: arrays, and the rest.
    """

    function: Callable = static()
    numbers: dict[str, PyTree]
    settings: tuple[tuple[str, Hashable], ...] = static()

    @classmethod
    def of(cls, function: Callable) -> "Equals":
        if not callable(function) or isinstance(function, type):
            raise ValueError(
                "target must be the function of a prompt that the model should equal, or an "
                f"instance of icljax.model.Target; got {function!r}."
            )
        if not isinstance(function, functools.partial):
            return cls(function, {}, ())
        given = {str(i): value for i, value in enumerate(function.args)} | function.keywords
        ours = getattr(function.func, "__module__", "").startswith("icljax.")
        settings = {name: value for name, value in given.items() if _is_setting(value, ours)}
        numbers = {name: value for name, value in given.items() if name not in settings}
        return cls(function.func, numbers, tuple(settings.items()))

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        if isinstance(self.function, Absent):
            both = super().compare(prompt, prediction), ran_away(prompt, prediction, None)
            return gathered(*both, shape=prompt.query.shape[:1])
        given = self.numbers | dict(self.settings)
        first = [given.pop(str(i)) for i in range(sum(map(str.isdecimal, given)))]
        exact = _functions.prediction(functools.partial(self.function, *first, **given), prompt)

        if isinstance(prediction, Categorical):
            return _between_classes(prompt, prediction, exact)

        def bound(name: str, own: Array | None) -> Array | None:
            found, wanted = (getattr(out, name, None) for out in (prediction, exact))
            if found is None or wanted is None:
                return None
            own = 4 * epsilon(found) * jnp.abs(wanted) if own is None else own
            return jnp.where(exact.ok, jnp.abs(found - wanted) + own, jnp.inf)

        # A solver that starts from 0 is this far off only if its steps amplify the error.
        size = jnp.abs(jnp.where(keep(prompt), prompt.y, 0)).max() + jnp.abs(exact.mean)
        far, flags = jnp.abs(prediction.mean - exact.mean) > 2 * size, exact.diagnostics
        empty = (prompt.size == 0) & (not hasattr(exact, "variance"))  # a posterior has its prior
        found = Diagnostics(
            error_bound=bound("mean", flags.error_bound),
            variance_bound=bound("variance", flags.variance_bound),
            diverged=far | (jnp.isfinite(prediction.mean) & ~jnp.isfinite(exact.mean)),
            empty=empty,
        )
        return gathered(found, only_flags(flags), shape=far.shape)


def _between_classes(prompt: Prompt, prediction: Categorical, exact: Prediction) -> Diagnostics:
    if not isinstance(exact, Categorical) or exact.classes != prediction.classes:
        raise ValueError(f"The target must give a Categorical of {prediction.classes} classes.")
    gap = jnp.abs(prediction.probabilities - exact.probabilities).max(axis=-1)
    bound = jnp.where(exact.ok, gap + 4 * epsilon(gap), jnp.inf)
    found = Diagnostics(error_bound=bound, empty=prompt.size == 0)
    return gathered(found, only_flags(exact.diagnostics), shape=gap.shape)


def _is_setting(value: PyTree, ours: bool) -> bool:
    """A user's function may branch on a Python float, and none of ours does."""
    if isinstance(value, tuple):
        return all(_is_setting(item, ours) for item in value)
    if isinstance(value, float):
        return not ours
    return isinstance(value, int | str | None) or (
        callable(value) and jax.tree_util.all_leaves([value])
    )

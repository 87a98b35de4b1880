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
from icljax.model._tally import Tally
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
        the head changes is added to them. For classes, the bound is on the probabilities. With
        vector labels, a field may hold a number for each output.
        """
        return Diagnostics()

    def compare_prefixes(
        self, prompt: Prompt, prediction: Prediction, context: State, queries: State
    ) -> Diagnostics | None:
        """Judges a causal model's one pass over every prefix, in the place of the other methods.

        Row j of `prediction` and of `queries` is for point j, given the points before it. `context`
        and `queries` hold the last layer's registers. The default, None, has the model run again
        for each prefix, so that the other methods can judge it.
        """
        return None

    def unstable(self, prompt: Prompt, run: Callable[[Array], State]) -> Bool[Array, ""] | None:
        """Whether the model diverges on this context, judged by labels of the target's choosing.

        `run(labels)` runs it again, and gives the last layer's registers on the context's rows.
        """
        return None

    def _fitted(self, prompt: Prompt) -> "Target":
        """A target that has done its work on this context ahead, and will be shown no other."""
        return self

    def _after(self, prompt: Prompt) -> "Target | None":
        """A target that has seen this context, and judges prompts as following it.

        It must be of a fixed size. None means that there is none, so `encode` keeps the context.
        """
        return None


def reach(prompt: Prompt, units: tuple[Scalar, Scalar] | None, tally: Tally) -> Array:
    """For a model with no target: a size of mean that is far beyond any line through the context.

    It has a row for each query. `units` are the labels' shift and scale, if the model has them.
    """
    first = tally.first("first x", prompt.x)
    spread = tally.largest("spread of x", prompt.x - first)
    far = divide(jnp.abs(prompt.query - first), jnp.where(spread > 0, spread, jnp.abs(first)))
    size = tally.largest("largest y", prompt.y.reshape(len(prompt.x), -1))
    size += jnp.reshape(jnp.abs(units[0]) + units[1], (1, -1)) if units else 0
    return jnp.where(size > 0, _RUNAWAY * size, jnp.inf) * far.max(1, keepdims=True, initial=1)


def ran_away(out: Prediction, most: Array) -> Diagnostics:
    """Flags the means that are beyond their `reach`."""
    if isinstance(out, Categorical):
        return Diagnostics()
    return Diagnostics(diverged=jnp.abs(out.mean) > most.reshape(out.mean.shape))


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
        return self._distance(prompt, prediction, prompt.size == 0, prefixes=False)

    def compare_prefixes(
        self, prompt: Prompt, prediction: Prediction, context: State, queries: State
    ) -> Diagnostics:
        return self._distance(prompt, prediction, jnp.cumsum(keep(prompt)) <= 1, prefixes=True)

    def _distance(
        self, prompt: Prompt, out: Prediction, empty: Array, prefixes: bool
    ) -> Diagnostics:
        shape, tally = out.mean.shape, Tally(keep(prompt), prefixes)
        if isinstance(self.function, Absent):
            found = Diagnostics(empty=empty), ran_away(out, reach(prompt, None, tally))
            return gathered(*found, shape=shape)
        given = self.numbers | dict(self.settings)
        first = [given.pop(str(i)) for i in range(sum(map(str.isdecimal, given)))]
        run = _functions.at_prefixes if prefixes else _functions.prediction
        exact = run(functools.partial(self.function, *first, **given), prompt)
        if isinstance(out, Categorical):
            bounds = _between_classes(out, exact)
        else:
            bounds = between_numbers(out, exact, tally.largest("y", prompt.y))
        # With no context a posterior is its prior, but a mere fit is nothing.
        empty &= not (hasattr(exact, "variance") or isinstance(exact, Categorical))
        return gathered(
            bounds, Diagnostics(empty=empty), only_flags(exact.diagnostics), shape=shape
        )


def between_numbers(prediction: Prediction, exact: Prediction, largest: Array) -> Diagnostics:
    """The distance from an exact prediction, given the size of the largest label."""

    def bound(name: str, own: Array | None) -> Array | None:
        found, wanted = (getattr(out, name, None) for out in (prediction, exact))
        if found is None or wanted is None:
            return None
        own = 4 * epsilon(found) * jnp.abs(wanted) if own is None else own
        return jnp.where(exact.ok, jnp.abs(found - wanted) + own, jnp.inf)

    # A solver that starts from 0 is this far off only if its steps amplify the error.
    far = jnp.abs(prediction.mean - exact.mean) > 2 * (largest + jnp.abs(exact.mean))
    return Diagnostics(
        error_bound=bound("mean", exact.diagnostics.error_bound),
        variance_bound=bound("variance", exact.diagnostics.variance_bound),
        diverged=far | (jnp.isfinite(prediction.mean) & ~jnp.isfinite(exact.mean)),
    )


def _between_classes(prediction: Categorical, exact: Prediction) -> Diagnostics:
    if not isinstance(exact, Categorical) or exact.classes != prediction.classes:
        raise ValueError(f"The target must give a Categorical of {prediction.classes} classes.")
    gap = jnp.abs(prediction.probabilities - exact.probabilities).max(axis=-1)
    own = exact.diagnostics.error_bound
    bound = gap + (4 * epsilon(gap) if own is None else own)
    return Diagnostics(error_bound=jnp.where(exact.ok, bound, jnp.inf))


def _is_setting(value: PyTree, ours: bool) -> bool:
    """A user's function may branch on a Python float, and none of ours does."""
    if isinstance(value, tuple):
        return all(_is_setting(item, ours) for item in value)
    if isinstance(value, float):
        return not ours
    return isinstance(value, int | str | None) or (
        callable(value) and jax.tree_util.all_leaves([value])
    )

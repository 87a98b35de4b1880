"""What every prior can do, and priors made from a user's function."""

import functools
from collections.abc import Callable
from typing import Protocol, TypeAlias, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks
from icljax._core.pytree import Pytree, static
from icljax._core.types import PyTree
from icljax.distributions import Gaussian, GaussianMixture
from icljax.model import predict_prefixes
from icljax.priors._inputs import Custom
from icljax.priors._processes import Processes
from icljax.prompt import Prompt, Task, sanitize
from icljax.reference import hypotheses

# What a prior draws. A user's sampler may draw any pytree, for a loss of their own.
Drawn: TypeAlias = Task | PyTree
Posterior: TypeAlias = Gaussian | GaussianMixture
# A function of (key, n, m).
TaskSampler: TypeAlias = Callable[[PRNGKeyArray, int, int], Drawn]
_Part = TypeVar("_Part", bound="Prior")


@runtime_checkable
class _Samples(Protocol):
    def sample(self, key: PRNGKeyArray, n: int, m: int, /) -> Drawn: ...


class Prior(Pytree):
    """The base of all priors. Make one of your own with `from_function`, not by subclassing."""

    _predicts_labels = True  # False if a model should predict `truth`, and that is not y's mean

    def sample(self, key: PRNGKeyArray, n: int, m: int = 1) -> Drawn:
        """Draws a `Task` with `n` context points and `m` queries.

        A sequence has one query, its next step, whatever `m` is.
        """
        checks.key(key)
        n, m = checks.integer("n", n, 0), checks.integer("m", m, 0)
        task = _draw(self, key, n, m) if is_built_in(self) else self._sample(key, n, m)
        # Pairs are often given another context, which a `context_truth` would no longer fit.
        pairs = isinstance(task, Task) and not task.prompt.ordered and not isinstance(self, Sampler)
        return task.replace(context_truth=None) if pairs else task

    def posterior(self, prompt: Prompt) -> Posterior:
        """The exact posterior predictive distribution, for the priors that have one."""
        prompt, finite = self._sanitize(prompt)
        return hypotheses.prediction(self._components(prompt, None, 0), finite, sampled=False)

    def sampled_posterior(
        self, key: PRNGKeyArray, prompt: Prompt, samples: int = 1024
    ) -> GaussianMixture:
        """Estimates a posterior that has no closed form, by importance sampling from the prior.

        `diagnostics.sample_size` is 1/Σw² over the draws. Below 50 the prediction is flagged
        `collapsed`, which soon happens as the context grows or the noise shrinks.
        """
        checks.key(key)
        prompt, finite = self._sanitize(prompt)
        found = self._components(prompt, key, checks.integer("samples", samples))
        return hypotheses.prediction(found, finite, sampled=True)

    def _components(
        self, prompt: Prompt, key: PRNGKeyArray | None, samples: int
    ) -> hypotheses.Components:
        """The posterior, as a mixture of normal components. With a key, they may be sampled."""
        raise ValueError(
            f"The prior {type(self).__name__} has no {'exact' if key is None else 'sampled'} "
            "posterior. GP, Linear, Meyer wavelets, pools and their mixtures have an exact one, "
            "and from_function takes one as posterior=. The other built-in functions have a "
            "sampled_posterior."
        )

    def _processes(self) -> list[Processes]:
        """The GPs of which it is a mixture, in the order of the posterior's components."""
        raise ValueError(
            f"This {type(self).__name__} prior is not a finite mixture of GPs. GP, Linear, Besov "
            "with Meyer wavelets, MultiIndex with such a link and a list of frames, and their "
            "mixtures are."
        )

    def _sanitize(self, prompt: Prompt) -> tuple[Prompt, Array]:
        self._check_dim(prompt)
        return sanitize(prompt)

    def _check_dim(self, prompt: Prompt) -> None:
        checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
        for leaf in self._leaves():
            if getattr(leaf, "dim", prompt.dim) != prompt.dim:
                raise ValueError(f"The prior has dim={leaf.dim}, but x has shape {prompt.x.shape}.")

    def _leaves(self) -> list:
        """The priors inside any mixtures and pools, or this prior itself if it is neither."""
        return [self]

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Drawn:
        function_key, data_key = jax.random.split(key)
        return self._observe(function_key, data_key, n, m)

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Drawn:
        """Draws data from `key`, for a function that depends on `function_key` alone."""
        raise NotImplementedError

    @property
    def _reusable(self) -> bool:
        """Whether `_observe` can evaluate the same function at new inputs, as a `Pool` needs."""
        return False


PriorLike: TypeAlias = Prior | TaskSampler | _Samples


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw(prior: Prior, key: PRNGKeyArray, n: int, m: int) -> Drawn:
    return prior._sample(key, n, m)


def is_built_in(prior: Prior) -> bool:
    """Whether the prior holds none of a user's code, so that its compiled draws can be cached.

    A user's function may read variables that have changed since it was compiled.
    """

    def foreign(node: object) -> bool:
        ours = type(node).__module__.startswith("icljax.") or not isinstance(node, Pytree)
        return isinstance(node, Sampler | Custom) or not ours

    return not any(map(foreign, jax.tree.leaves(prior, is_leaf=foreign)))


def map_parts(change: Callable[[_Part], Prior], prior: Prior, kind: type[_Part]) -> Prior:
    """The prior with `change` applied to each outermost part of this kind."""
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node,
        prior,
        is_leaf=lambda node: isinstance(node, kind),
    )


class Sampler(Prior):
    """A user's function, as `from_function` wraps it."""

    function: TaskSampler = static()
    exact: Callable[[Prompt], Posterior] | None = static(default=None)

    @property
    def _predicts_labels(self) -> bool:  # type: ignore[override]
        """The function may be another prior's `sample`."""
        return getattr(getattr(self.function, "__self__", None), "_predicts_labels", True)

    def posterior(self, prompt: Prompt, prefixes: bool = False) -> Posterior:
        if self.exact is None:
            return super().posterior(prompt)
        return predict_prefixes(self.exact, prompt) if prefixes else self.exact(prompt)

    def _components(
        self, prompt: Prompt, key: PRNGKeyArray | None, samples: int
    ) -> hypotheses.Components:
        if self.exact is None:
            return super()._components(prompt, key, samples)
        raise ValueError(
            "A posterior of your own gives no evidence, so it cannot be mixed or sampled."
        )

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Drawn:
        task = self.function(key, n, m)
        if isinstance(key, jax.core.Tracer):
            self._refuse_other_randomness(key, n, m)
        if task is None or isinstance(task, Prompt):
            raise ValueError(
                f"The sampler returned {type(task).__name__}, which has no answers to train on. "
                "Return icljax.Task(prompt, target, truth)."
            )
        if isinstance(task, Task):
            prompt, ordered = task.prompt, task.prompt.ordered
            if (prompt.x.shape[:-1], prompt.query.shape[:-1]) != ((n,), (1 if ordered else m,)):
                raise ValueError(
                    f"The sampler was asked for n={n} and m={m}, but its y has shape "
                    f"{prompt.y.shape} and its target {task.target.shape}."
                    + " Give Task.sequence n + 1 steps, of which the last is the target."
                    * ordered
                )
        return task

    def _refuse_other_randomness(self, key: PRNGKeyArray, n: int, m: int) -> None:
        """Refuses a sampler that draws from NumPy, which under jit would repeat one draw for ever.

        Such draws become constants of the traced program, so two traces of it differ.
        """

        def constants() -> list[bytes]:
            traced = jax.make_jaxpr(lambda key: self.function(key, n, m))(key)
            used = [v for eqn in traced.jaxpr.eqns for v in eqn.invars] + traced.jaxpr.outvars
            values = [*traced.consts, *(v.val for v in used if hasattr(v, "val"))]
            known = (
                checks.known(v) for v in values if jnp.issubdtype(jnp.result_type(v), jnp.number)
            )
            return [value.tobytes() for value in known if value is not None]

        if constants() != constants():
            raise ValueError(
                "The sampler gives different tasks for one key. Under jit, what it does not draw "
                "from its key would be the same for ever. Draw with jax.random, not NumPy."
            )


def from_function(
    sampler: TaskSampler, *, posterior: Callable[[Prompt], Posterior] | None = None
) -> Prior:
    """Makes a prior of `sampler(key, n, m)`, which must work under jit.

    Args:
        sampler: Returns an `icljax.Task`, or any pytree if you train with a loss of your own.
        posterior: Maps a prompt to the exact posterior predictive distribution, if it is known.

    >>> def sampler(key, n, m):
    ...     x_key, phase_key = jax.random.split(key)
    ...     x = jax.random.normal(x_key, (n + m,))
    ...     f = jnp.sin(x + 6.28 * jax.random.uniform(phase_key))
    ...     return icl.Task(icl.Prompt(x[:n], f[:n], x[n:]), target=f[n:], truth=f[n:])
    >>> icl.priors.from_function(sampler).sample(jax.random.key(0), n=8, m=2).target.shape
    (2,)
    """
    if not callable(sampler):
        raise ValueError(
            f"A prior must come from icljax.priors or be a function of (key, n, m); got "
            f"{type(sampler).__name__}."
        )
    return Sampler(sampler, posterior)


def as_prior(prior: PriorLike) -> Prior:
    """Accepts a prior, a sampler, or an object with a `sample` method."""
    if isinstance(prior, Prior):
        return prior
    sampler = prior.sample if hasattr(prior, "sample") else prior
    return from_function(sampler, posterior=getattr(prior, "posterior", None))

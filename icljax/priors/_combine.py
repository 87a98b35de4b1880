"""Priors made of other priors."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks
from icljax._core.keys import threefry
from icljax._core.limits import check_count
from icljax._core.pytree import Converted, field
from icljax._core.types import Count, Numbers
from icljax.priors._base import Drawn, Prior, PriorLike, as_prior, map_parts
from icljax.priors._functions import FunctionPrior, Parametric
from icljax.priors._processes import Processes
from icljax.prompt import Prompt, Task
from icljax.reference import Components, hypotheses

_MOST_MEMBERS = 2**31 - 1  # each is numbered by a 32-bit integer


class Mixture(Prior):
    """Draws each task from one of `priors`, with probabilities in proportion to `weights`.

    It has a `posterior` if its parts are built in, have one, and draw x alike.

    >>> parts = [icl.priors.Linear(dim=3), icl.priors.DecisionTree(dim=3)]
    >>> icl.priors.Mixture(parts, weights=[3, 1]).sample(jax.random.key(0), n=8).prompt.x.shape
    (8, 3)
    """

    priors: Converted[Sequence[PriorLike], tuple[Prior, ...]] = field()
    weights: Converted[Numbers | None, Array] = field(default=None)

    def __post_init__(self) -> None:
        if not isinstance(self.priors, list | tuple) or not self.priors:
            raise ValueError("priors must be a list of at least one prior.")
        self._set(priors=tuple(map(as_prior, self.priors)))
        self._set(weights=checks.weights(self.weights, len(self.priors)))

    def posterior_weights(
        self, prompt: Prompt, key: PRNGKeyArray | None = None, samples: int = 1024
    ) -> Array:
        """The posterior probability of each of `priors`.

        With a key, it is estimated as `sampled_posterior` is, and is NaN if that is `collapsed`.
        """
        prompt, weights = self._sanitize(prompt)[0], self.weights
        prompt = prompt.replace(query=prompt.x[:1])
        parts = self._parts(prompt, key, checks.integer("samples", samples))
        out = hypotheses.prediction(
            hypotheses.joined(parts, weights), jnp.ones(1, bool), key is not None
        )
        evidence = jnp.stack([jax.nn.logsumexp(part.logits, axis=-1).ravel()[0] for part in parts])
        found = jax.nn.softmax(evidence + jnp.log(weights).astype(evidence.dtype))
        return jnp.where(out.ok.all(), found, jnp.nan)

    def _components(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> Components:
        return hypotheses.joined(self._parts(prompt, key, samples), self.weights)

    def _parts(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> list[Components]:
        keys = [None] * len(self.priors) if key is None else jax.random.split(key, len(self.priors))
        if key is None and _stackable(self.priors):  # then what they share is computed once
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.priors)
            found = jax.vmap(lambda prior: prior._components(prompt, None, samples))(stacked)
            parts = [Components(*arrays) for arrays in zip(*found, strict=True)]
        else:
            pairs = zip(self.priors, keys, strict=True)
            parts = [prior._components(prompt, key, samples) for prior, key in pairs]
        same = self._same_inputs()
        return [part._replace(logits=jnp.where(same, part.logits, jnp.nan)) for part in parts]

    def _processes(self) -> list[Processes]:
        parts, same = [prior._processes() for prior in self.priors], self._same_inputs()
        return [
            kind.replace(share=share * kind.share, noise=jnp.where(same, kind.noise, jnp.nan))
            for share, part in zip(self.weights / self.weights.sum(), parts, strict=True)
            for kind in part
        ]

    def _same_inputs(self) -> Array | np.bool_ | bool:
        same = same_inputs(self._leaves())
        if checks.known(same) is not None and not same:
            raise ValueError("The parts draw x differently, and the posterior does not weigh x.")
        return same

    def _leaves(self) -> list:
        return [leaf for prior in self.priors for leaf in prior._leaves()]

    @property
    def _reusable(self) -> bool:
        return all(prior._reusable for prior in self.priors)

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Drawn:
        return self._choose(key, lambda prior, key: prior._sample(key, n, m))

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Drawn:
        return self._choose(function_key, lambda prior, rest: prior._observe(rest, key, n, m))

    def _choose(self, key: PRNGKeyArray, draw: Callable) -> Drawn:
        choice_key, key = jax.random.split(key)
        branches = [functools.partial(draw, prior) for prior in self.priors]
        shapes = [jax.eval_shape(branch, key) for branch in branches]
        if any(getattr(shape, "context_truth", 0) is None for shape in shapes):
            branches = [functools.partial(_without_context_truth, branch) for branch in branches]
            shapes = [jax.eval_shape(branch, key) for branch in branches]
        if len({shape.prompt.ordered for shape in shapes if isinstance(shape, Task)}) > 1:
            raise ValueError("The priors in a mixture must all draw sequences, or all draw pairs.")
        forms = [jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", s) for s in shapes]
        if len({(jax.tree.structure(form), *jax.tree.leaves(form)) for form in forms}) > 1:
            raise ValueError(
                "The priors in a mixture must draw tasks of one shape and dtype, but they draw "
                + " and ".join(str(jax.tree.leaves(form)) for form in forms)
            )
        choice = jax.random.choice(choice_key, len(branches), p=self.weights / self.weights.sum())
        return jax.lax.switch(choice, branches, key)


class _Finite(Prior):
    """`size` members of `prior`. Each is redrawn when needed, from `key` and its own number."""

    key: PRNGKeyArray
    prior: Prior
    size: Count

    def __post_init__(self) -> None:
        checks.key(self.key)
        self._set(prior=as_prior(self.prior))
        if checks.known(self.size) is not None:
            size, job = checks.integer("size", self.size), f"This {type(self).__name__}"
            check_count(job, size, "members", _MOST_MEMBERS, "Lower size, or use the prior itself.")

    def _leaves(self) -> list:
        return self.prior._leaves()

    def _member(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return self._key_of(jax.random.randint(key, (), 0, self.size))

    def _key_of(self, index: Array) -> PRNGKeyArray:
        return jax.random.fold_in(threefry(self.key), index)


class Pool(_Finite):
    """`size` functions drawn once from `prior`, each seen at fresh inputs with fresh noise.

    `key` decides the functions. A larger pool with the same key contains the smaller one. The
    `posterior` weighs every function by its likelihood, so it needs some noise, and a `prior`
    that is not a mixture. Make a `Mixture` of pools in the place of a pool of a mixture.
    """

    prior: Converted[PriorLike, Prior] = field()
    size: int = field(converter=checks.integer, static=True)
    _reusable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prior._reusable:
            raise ValueError(
                "A pool shows one function at new inputs, but a GP or a sampler draws the "
                "function and its inputs together. Use FixedPrompts."
            )

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Drawn:
        return self.prior._observe(self._member(function_key), key, n, m)

    def _components(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> Components:
        if not isinstance(prior := self.prior, Parametric):
            raise ValueError(
                "A pool has a posterior only if it is drawn from one prior of functions, and not "
                "from a mixture or a prior of classes or sequences."
            )
        prior._check_outputs(prompt)
        prior._check_hypotheses(self.size, prompt, "Lower size, or use the prior's posterior.")

        def given(index: Array) -> Components:
            return prior._given(self._key_of(index), prompt)

        return hypotheses.each(given, jnp.arange(self.size), jnp.ones(self.size))


class FixedPrompts(_Finite):
    """A training set of `size` whole tasks from `prior`: the same inputs, labels and noise.

    `key`, n and m decide the tasks. They are redrawn, not stored, so `size` costs no memory.
    """

    prior: Converted[PriorLike, Prior] = field()

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Drawn:
        return self.prior._sample(self._member(key), n, m)


def _without_context_truth(draw: Callable, key: PRNGKeyArray) -> Drawn:
    return task.replace(context_truth=None) if isinstance(task := draw(key), Task) else task


def _stackable(priors: Sequence) -> bool:
    """Whether the priors differ only in their leaves' values, so that `vmap` can run them."""
    forms = {(jax.tree.structure(p), *map(jnp.shape, jax.tree.leaves(p))) for p in priors}
    return len(forms) == 1 and isinstance(priors[0], FunctionPrior)


def alike(values: Sequence) -> Array | np.bool_:
    """Whether the values are all equal. Even under jit, the answer is traced only if one is."""
    xp: ModuleType = jnp if any(checks.known(value) is None for value in values) else np
    stacked = xp.stack(xp.broadcast_arrays(*(xp.asarray(value, "float32") for value in values)))
    return (stacked == stacked[:1]).all()


def same_inputs(priors: Sequence) -> Array | np.bool_ | bool:
    if len({(jax.tree.structure(prior._inputs), prior.dim) for prior in priors}) > 1:
        return False
    draws = [(p._inputs, p.dim if p.active_dim is None else p.active_dim) for p in priors]
    columns = zip(*map(jax.tree.leaves, draws), strict=True)
    return functools.reduce(operator.and_, map(alike, columns))


def population(prior: Prior) -> Prior:
    """The prior with each finite training set replaced by what it was drawn from."""
    return map_parts(lambda finite: population(finite.prior), prior, _Finite)

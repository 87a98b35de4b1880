"""Priors made of other priors."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from icljax import _checks, reference
from icljax.distributions import GaussianMixture
from icljax.priors._base import Prior, as_prior
from icljax.priors._functions import GP, Linear
from icljax.prompt import Prompt


class Mixture(Prior):
    """Draws each task from one of `priors`, with probabilities in proportion to `weights`.

    >>> parts = [icl.priors.Linear(dim=3), icl.priors.DecisionTree(dim=3)]
    >>> icl.priors.Mixture(parts, weights=[3, 1]).sample(jax.random.key(0), n=8).prompt.x.shape
    (8, 3)
    """

    priors: Any
    weights: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.priors, list | tuple) or not self.priors:
            raise ValueError("priors must be a list of at least one prior.")
        self._set(priors=tuple(map(as_prior, self.priors)))
        given = [1.0] * len(self.priors) if self.weights is None else self.weights
        self._set(weights=_checks.weights(given, len(self.priors)))

    def posterior(self, prompt: Prompt) -> GaussianMixture:
        """The exact posterior, if every part is a GP or linear and all draw x alike."""
        if not all(isinstance(prior, GP | Linear) for prior in self.priors):
            return super().posterior(prompt)
        alike = _same_inputs(self.priors)
        if _checks.known(alike) is not None and not alike:
            raise ValueError("The parts draw x differently, and the posterior does not weigh x.")
        kernels, noises = zip(*((p._kernel(), p.noise) for p in self.priors), strict=True)
        out = reference.gp_mixture(kernels, jnp.stack(noises), prompt, self.weights)
        return out.replace(logits=jnp.where(alike, out.logits, jnp.nan))

    def _has_reusable_functions(self) -> bool:
        return all(prior._has_reusable_functions() for prior in self.priors)

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Any:
        return self._choose(key, lambda prior, key: prior._sample(key, n, m))

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Any:
        return self._choose(function_key, lambda prior, rest: prior._observe(rest, key, n, m))

    def _choose(self, key: PRNGKeyArray, draw: Callable) -> Any:
        choice_key, key = jax.random.split(key)
        branches = [functools.partial(draw, prior) for prior in self.priors]
        shapes = [jax.eval_shape(branch, key) for branch in branches]
        forms = [jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", s) for s in shapes]
        if len({repr(form) for form in forms}) > 1:
            raise ValueError(
                "The priors in a mixture must draw tasks of one shape and dtype, but they draw "
                + " and ".join(str(jax.tree.leaves(form)) for form in forms)
            )
        choice = jax.random.choice(choice_key, len(branches), p=self.weights / self.weights.sum())
        return jax.lax.switch(choice, branches, key)


class _Finite(Prior):
    key: PRNGKeyArray
    prior: Any
    size: Any

    def __post_init__(self) -> None:
        _checks.key(self.key)
        if _checks.known(self.size) is not None:
            _checks.integer("size", self.size)
        self._set(prior=as_prior(self.prior))

    def _member(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return jax.random.fold_in(self.key, jax.random.randint(key, (), 0, self.size))


class Pool(_Finite):
    """`size` functions drawn once from `prior`, each seen at fresh inputs with fresh noise.

    `key` decides the functions. A larger pool with the same key contains the smaller one.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prior._has_reusable_functions():
            raise ValueError(
                "A pool shows one function at new inputs, but a GP or a sampler draws the "
                "function and its inputs together. Use FixedPrompts."
            )

    def _has_reusable_functions(self) -> bool:
        return True

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Any:
        return self.prior._observe(self._member(function_key), key, n, m)


class FixedPrompts(_Finite):
    """A training set of `size` whole tasks from `prior`: the same inputs, labels and noise.

    `key`, n and m decide the tasks. They are redrawn, not stored, so `size` costs no memory.
    """

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Any:
        return self.prior._sample(self._member(key), n, m)


def _same_inputs(priors: tuple) -> Any:
    draws = [(prior.inputs, prior._active()) for prior in priors]
    if len({(jax.tree.structure(prior.inputs), prior.dim) for prior in priors}) > 1:
        return False
    columns = zip(*map(jax.tree.leaves, draws), strict=True)
    return jnp.stack(
        [
            (jnp.ptp(jnp.stack(jnp.broadcast_arrays(*c)).astype(float), axis=0) == 0).all()
            for c in columns
        ]
    ).all()


def population(prior: Prior) -> Prior:
    """The prior with each finite training set replaced by what it was drawn from."""
    return jax.tree.map(
        lambda node: population(node.prior) if isinstance(node, _Finite) else node,
        prior,
        is_leaf=lambda node: isinstance(node, _Finite),
    )

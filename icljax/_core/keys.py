"""Random keys whose numbers do not depend on what is drawn beside them."""

import functools
from collections.abc import Iterator

import jax
from jaxtyping import PRNGKeyArray

from icljax._core import compiling
from icljax._core.types import Count


def threefry(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key of JAX's default kind, made from a key of any kind. One of that kind is unchanged.

    Under `vmap`, a batch of `rbg` keys draws all its numbers from the first key. So equal keys give
    different numbers, and a key's numbers depend on its place in the batch.
    """
    words = jax.random.key_data(key)
    key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    for word in words[2:]:
        key = jax.random.fold_in(key, word)
    return key


def split(key: PRNGKeyArray, count: int) -> Iterator[PRNGKeyArray]:
    """The keys of `jax.random.split`. To iterate over those would compile a kernel for each."""
    return (_nth(key, index, count) for index in range(count))


@functools.partial(compiling.small, static_argnums=2)
def _nth(key: PRNGKeyArray, index: Count, count: int) -> PRNGKeyArray:
    return jax.random.split(key, count)[index]

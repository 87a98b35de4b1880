"""Settings that the tests and the examples in the docs share."""

import jax
import jax.numpy as jnp
import pytest

import icljax


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(icl=icljax, jax=jax, jnp=jnp)

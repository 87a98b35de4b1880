"""Names for the kinds of value that many functions take."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from jax import Array
from jax.typing import ArrayLike

# What a user may give for numbers: a number, an array, or lists of them.
Numbers: TypeAlias = ArrayLike | Sequence["Numbers"]
# One number, which may be traced.
Scalar: TypeAlias = float | Array
# One whole number, which may be traced.
Count: TypeAlias = int | Array
# A context's length, or the shortest and the longest.
Context: TypeAlias = int | Sequence[int]
# Any nest of containers that JAX can flatten. The type system cannot say that.
PyTree: TypeAlias = Any
# What `json` can write.
Json: TypeAlias = Any

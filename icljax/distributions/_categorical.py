"""Predictions of a class."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from icljax._core import checks
from icljax._core.types import Numbers
from icljax.distributions._arguments import broadcasting, labels
from icljax.distributions._diagnostics import Diagnostics
from icljax.distributions._gaussian import check_comparable
from icljax.distributions._prediction import Prediction


class Categorical(Prediction):
    """A probability for each of the classes 0, 1, ..., for each query.

    Methods take one label, one per query, or a grid with the queries on its last axis. A label that
    is not a class is refused, or gives NaN under `jit`.

    Attributes:
        logits: The log probabilities, up to a constant for each query. −inf rules a class out.
        diagnostics: Why a prediction is or is not to be trusted.

    >>> out = icl.Categorical(jnp.log(jnp.array([[0.2, 0.8], [0.6, 0.4]])))
    >>> print(out.mode, f"{out.brier([1, 1]).mean():.2f}")
    [1 0] 0.40
    """

    logits: Float[Array, "*m classes"]
    diagnostics: Diagnostics = Diagnostics()
    _shown = ("mode", "probabilities")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self._set(logits=checks.floats("logits", self.logits))
        if self.logits.ndim == 0 or self.classes < 2:
            raise ValueError(
                f"logits must have a last axis of at least 2 classes; got {self.logits.shape}."
            )

    @property
    def classes(self) -> int:
        return self.logits.shape[-1]

    @property
    def probabilities(self) -> Float[Array, "*m classes"]:
        return jax.nn.softmax(self.logits)

    @property
    def mode(self) -> Int[Array, "*m"]:
        """The likeliest class, or −1 where the prediction is not finite."""
        return self._if_finite(jnp.argmax(self.logits, axis=-1))

    @property
    @broadcasting
    def mean(self) -> Float[Array, "*m"]:
        """The expected number of the class. For two classes, it is the probability of class 1."""
        numbers = jnp.arange(self.classes, dtype=self.logits.dtype)
        return jnp.sum(self.probabilities * numbers, axis=-1)

    @broadcasting
    def log_prob(self, y: Numbers) -> Array:
        """The log probability of class `y`."""
        chosen, logs = self._one_hot(y), jax.nn.log_softmax(self.logits)
        return jnp.sum(jnp.where(chosen == 0, 0, logs) * chosen, axis=-1)

    @broadcasting
    def brier(self, y: Numbers) -> Array:
        """Σ (probability − 1{class = y})² over the classes, from 0 to 2. Lower is better."""
        return jnp.sum((self.probabilities - self._one_hot(y)) ** 2, axis=-1)

    def correct(self, y: Numbers) -> Array:
        """1 where `y` is the `mode` and 0 where it is not, or NaN if either is undefined."""
        chosen = self._one_hot(y)
        mode = jnp.broadcast_to(self.mode, chosen.shape[:-1])
        hits = jnp.take_along_axis(chosen, mode[..., None], axis=-1)[..., 0]
        return jnp.where(mode < 0, jnp.nan, hits)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Int[Array, "..."]:
        """Classes of shape `(*shape, m)`, independent across queries. −1 is as in `mode`."""
        logits = jnp.broadcast_to(self.logits, (*shape, *self.logits.shape))
        return self._if_finite(jax.random.categorical(key, logits))

    def entropy(self) -> Array:
        """The entropy, in nats."""
        return -self._expected(jax.nn.log_softmax(self.logits))

    def kl(self, other: "Categorical") -> Array:
        """The Kullback–Leibler divergence KL(self ‖ other), in nats."""
        check_comparable(self, other, Categorical)
        if other.classes != self.classes:
            raise ValueError(f"One has {self.classes} classes, and the other {other.classes}.")
        return self._expected(jax.nn.log_softmax(self.logits) - jax.nn.log_softmax(other.logits))

    def _expected(self, values: Array) -> Array:
        return jnp.sum(self.probabilities * jnp.where(self.logits == -jnp.inf, 0, values), axis=-1)

    def _if_finite(self, classes: Array) -> Array:
        return jnp.where(jnp.broadcast_to(jnp.isfinite(self.mean), classes.shape), classes, -1)

    def _one_hot(self, y: Numbers) -> Array:
        check_classes(y, self.classes)
        return one_hot(labels(y, self.mean), self.classes)


def one_hot(y: Array, classes: int) -> Array:
    """A column for each class. The row of a label that is none of them is NaN."""
    columns = jax.nn.one_hot(y.astype(int), classes, dtype=y.dtype)
    return jnp.where(is_class(y, classes)[..., None], columns, jnp.nan)


def is_class(y: Array, classes: int) -> Bool[Array, "..."]:
    return (y == jnp.round(y)) & (y >= 0) & (y < classes)


def check_classes(y: Numbers, classes: int, mask: Array | None = None) -> None:
    """Refuses labels that are not classes, unless they are traced."""
    values, kept = checks.known(y), checks.known(True if mask is None else mask)
    if values is not None and kept is not None:
        for wrong in values[(kept.T & ~np.isin(values, np.arange(classes)).T).T][:1]:
            raise ValueError(
                f"The label {wrong} is not one of the classes 0 to {classes - 1}. Number them from "
                "0, as np.unique(labels, return_inverse=True) does."
            )

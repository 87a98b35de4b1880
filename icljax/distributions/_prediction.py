"""The base class of predictions, and the one that is only a mean."""

import copy
from typing import TYPE_CHECKING, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks, text
from icljax._core.numerics import common_float, where_rows
from icljax._core.pytree import Pytree
from icljax.distributions._arguments import compiled
from icljax.distributions._diagnostics import ADVICE, Diagnostics, only_flags

P = TypeVar("P", bound="Prediction")
_NOT_FINITE = (
    "are not finite: a query or a context point is NaN or infinite, or the numbers overflowed. "
    "Mask such points, rescale the data, or use float64."
)


class Prediction(Pytree):
    """The base of all predictions, for a head of your own to return.

    A subclass has a `mean`, as a field or a property, and the field
    `diagnostics: Diagnostics = Diagnostics()`. Its arrays have the queries on their first axis.
    With a method `log_prob(y)` or `crps(y)`, it can be trained and scored by that.

    With vector labels, the outputs are on the second axis. Methods then take values of shape
    (m, k), and line a shorter shape up with the last axis, as NumPy does. So a flat array is one
    value for each output, and not one for each query.
    """

    _shown = ("mean", "variance")

    if TYPE_CHECKING:

        @property
        def mean(self) -> Float[Array, "*m"]: ...
        @property
        def diagnostics(self) -> Diagnostics: ...

    @property
    @compiled
    def ok(self) -> Bool[Array, "*m"]:
        """False where a prediction is not finite or its diagnostics raise a flag."""
        ok = self._is_finite()
        for flag in jax.tree.leaves(only_flags(self.diagnostics)):
            ok &= ~flag
        return ok

    def explain(self) -> str:
        """Says in words why any query is not `ok`, and what to try. Call it outside `jit`.

        >>> model = icl.construct.least_squares(dim=1, depth=8)
        >>> print(icl.predict(model, icl.Prompt([30, 40], [1, 2], query=[1])).explain())
        1 of 1 predictions diverged: ...
        """
        if (ok := checks.known(self.ok)) is None:
            raise ValueError("explain reads the values, so call it outside jit, vmap and grad.")
        lines, left = [], ~ok
        for name, advice in ADVICE.items():
            flag = getattr(self.diagnostics, name)
            if flag is not None and (flag := np.broadcast_to(flag, ok.shape)).any():
                lines.append(f"{flag.sum()} of {ok.size} predictions {advice}")
                left = left & ~flag
        if left.any():
            lines.append(f"{left.sum()} of {ok.size} predictions {_NOT_FINITE}")
        if not lines and (bound := self.diagnostics.error_bound) is not None and ok.size:
            return f"All {ok.size} predictions are ok, and within {np.max(bound):.2g} of the exact."
        return "\n".join(lines) or f"All {ok.size} predictions are ok. They have no error bound."

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        arrays = leaves and all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves)
        if not arrays or checks.is_traced(leaves):
            return super().__repr__()
        shown = {n: text.brief(getattr(self, n)) for n in self._shown if hasattr(self, n)}
        shown["ok"] = f"{np.sum(self.ok)} of {np.size(self.ok)}"
        return f"{type(self).__name__}({', '.join(f'{n}={v}' for n, v in shown.items())})"

    def _is_finite(self) -> Bool[Array, "*m"]:
        return jnp.isfinite(self.mean)

    def _convert(self, *names: str) -> None:
        """Turns these fields into arrays of one floating-point type."""
        arrays = {name: checks.real(name, getattr(self, name)) for name in names}
        dtype = common_float(*arrays.values())
        self._set(**{name: array.astype(dtype) for name, array in arrays.items()})


class Point(Prediction):
    """One number per query.

    Attributes:
        mean: The predictions.
        diagnostics: Why a prediction is or is not to be trusted.
    """

    mean: Float[Array, " m"]
    diagnostics: Diagnostics = Diagnostics()

    def __post_init__(self) -> None:
        self._set(mean=checks.floats("mean", self.mean))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            hint = ""
            if name in ("variance", "log_prob", "cdf", "quantile", "crps", "sample"):
                hint = ": it is only a mean. Use a model that predicts a distribution"
            raise AttributeError(f"A Point prediction has no {name!r}{hint}.")


def joined(stacked: P, axes: int = 1) -> P:
    """Makes one prediction of many that each had one query, and were stacked on so many `axes`.

    An array with no axis of queries, such as the edges of bins, must be the same in all of them.
    """

    def join(array: Array) -> Array:
        return array.squeeze(axes) if array.shape[axes:][:1] == (1,) else array[(0,) * axes]

    return jax.tree.map(join, stacked)


def blanked(out: P, finite: Bool[Array, " m"]) -> P:
    """The prediction, with NaN at each query that is not `finite`."""

    out = copy.copy(out)
    for name, values in list(vars(out).items()):
        floats = isinstance(values, Array) and jnp.issubdtype(values.dtype, jnp.floating)
        if floats and name != "edges" and values.shape[:1] == finite.shape:
            out._set(**{name: where_rows(finite, values, jnp.nan)})
        elif isinstance(values, Prediction):
            out._set(**{name: blanked(values, finite)})
    return out

"""Regression that learns as it reads, in one recurrent layer whose keys are x and values are y.

A token reads the state before it writes to it, so what it reads is the prediction of its own label.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from icljax._core import checks
from icljax._core.numerics import cast, float_type
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Prediction, gathered, only_flags
from icljax.model import (
    Block,
    DeltaAttention,
    Embedding,
    Layer,
    Registers,
    RidgeAttention,
    State,
    Target,
    Tied,
    Transformer,
    between_numbers,
)
from icljax.prompt import Prompt
from icljax.reference import Exact, Learner, OnlineRidge, OnlineSGD, Seen


def online_sgd(
    dim: int,
    step_size: Numbers,
    decay: Numbers = 1.0,
    *,
    outputs: int = 1,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """One layer of the delta rule, which takes a step of gradient descent for each point.

    It equals `reference.online_sgd`. It takes a context of any length, in time that is linear in
    that length, and its `encode` has a fixed size.

    Args:
        dim: The dimension of x.
        step_size: The steps are stable if step_size·|x|² stays below 2.
        decay: From 0 to 1. It multiplies the weights before each step.
        outputs: How many numbers each label has.
        dtype: Of the weights.

    >>> model = icl.construct.online_sgd(dim=2, step_size=0.5)
    >>> prompt = icl.Prompt([[1, 0], [0.6, 0.8], [0, 1]], [1, 2, -1], query=[1, 1])
    >>> print(f"{icl.predict(model, prompt).mean[0]:.4f}")
    0.8500
    """
    learner = cast(OnlineSGD.of(step_size, decay), float_type(dtype))
    embedding = Embedding(checks.integer("dim", dim), outputs=outputs)
    r = Registers(x=dim, y=outputs, one=1, fit=outputs)
    gates = Tied("step_size") * r.one, Tied("decay") * r.one
    layer = DeltaAttention(r.x, r.x, r.y, r.fit, *gates, keys="earlier")
    return one_layer(r, embedding, layer, learner, step_size=learner.step_size)


def online_ridge(
    dim: int,
    penalty: Numbers,
    decay: Numbers = 1.0,
    *,
    outputs: int = 1,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """One layer of ridge attention, which gives the exact fit to every prefix.

    It equals `reference.online_ridge`, which minimises Σ decay^age·(y − w·x)² + penalty·|w|². It
    takes a context of any length, in time that is linear in that length, and its `encode` has a
    fixed size. It solves with the Gram matrix, so in float32 subtract any large offset from x.

    Args:
        dim: The dimension of x.
        penalty: It must be positive, and does not decay.
        decay: From 0 to 1. The fit rests on about the last 1/(1 − decay) points.
        outputs: How many numbers each label has.
        dtype: Of the weights.

    >>> model = icl.construct.online_ridge(dim=2, penalty=0.1)
    >>> prompt = icl.Prompt([[1, 0], [0.6, 0.8], [0, 1]], [1, 2, -1], query=[1, 1])
    >>> print(f"{icl.predict(model, prompt).mean[0]:.4f}")
    1.4545
    """
    learner = cast(OnlineRidge.of(penalty, decay), float_type(dtype))
    embedding = Embedding(checks.integer("dim", dim), outputs=outputs)
    r = Registers(x=dim, y=outputs, one=1, fit=outputs)
    options: dict = {"decay": Tied("decay") * r.one, "penalty": Tied("penalty")}
    layer = RidgeAttention(r.x, r.x, r.y, r.fit, keys="earlier", **options)
    return one_layer(r, embedding, layer, learner, penalty=learner.penalty)


def one_layer(
    r: Registers, embedding: Embedding, layer: Layer, learner: Learner, **tied: Array
) -> Transformer:
    """The model of a layer that writes to `fit`. Its decay joins the `tied` weights."""
    tied["decay"] = learner.fading(*tied.values())
    target = Online(learner)
    return Transformer(r, embedding, [Block(layer)], r.fit, tied=tied, shared=True, target=target)


class Online(Target, tag="target.online"):
    """Measures the distance from a learner's prediction, and flags a layer that has lost digits.

    A ridge layer that knows it has lost them gives NaN. A large distance counts as lost digits
    too, unless it is more than rounding could explain, as it is once the weights are trained.

    Attributes:
        seen: What the learner keeps of the points that `encode` has read.
    """

    learner: Learner
    seen: Seen | None = None
    _read_at_prefixes = frozenset(["y"])  # it needs nothing that the layers write on the context

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        return _distance(prediction, self.learner.exact(prompt, False, self.seen))

    def diagnose(self, prompt: Prompt, context: State, query: State, readout: Array) -> Diagnostics:
        finite = jnp.isfinite(prompt.x).all() & jnp.isfinite(prompt.y).all()
        return Diagnostics(diverged=self._gave_up(readout) & finite)

    def compare_prefixes(
        self, prompt: Prompt, prediction: Prediction, context: State, queries: State
    ) -> Diagnostics:
        found = _distance(prediction, self.learner.exact(prompt, True, self.seen))
        gave_up = Diagnostics(diverged=self._gave_up(queries["fit"]))
        return gathered(found, gave_up, shape=prompt.y.shape)

    def _after(self, prompt: Prompt) -> "Online":
        return self.replace(seen=self.learner.after(prompt, self.seen))

    def _gave_up(self, fit: Array) -> Array:
        """The prediction's own NaN would not do, since a query that is NaN gives one too."""
        return jnp.isnan(fit).any(axis=-1) & (self.seen is None or self.seen.spoilt == 0)


def _distance(prediction: Prediction, exact: Exact) -> Diagnostics:
    gap = jnp.abs(prediction.mean - exact.prediction.mean)
    lost = Diagnostics(diverged=(exact.tolerance < gap) & (gap <= exact.plain))
    bounds = between_numbers(prediction, exact.prediction, exact.largest)
    return gathered(bounds, lost, only_flags(exact.prediction.diagnostics), shape=gap.shape)

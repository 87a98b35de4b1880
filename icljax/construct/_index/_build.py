"""A single index as transformer weights."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from icljax import heads as output_heads
from icljax._core import checks
from icljax._core.numerics import cast, float_type
from icljax._core.pytree import static
from icljax._core.types import Numbers, Scalar
from icljax.construct._index._layers import Layers
from icljax.distributions import Diagnostics, IndexMixture, Prediction, gathered
from icljax.kernels import Kernel
from icljax.model import Embedding, Target, Transformer
from icljax.prompt import Prompt
from icljax.reference import index

_FAR = 0.2  # standard deviations, where float32 alone accounts for up to about 0.05


def single_index(
    dim: int,
    max_context: int,
    *,
    directions: int = 1,
    heads: int = 42,
    steps: int = 10,
    kernel: Kernel | None = None,
    lengthscales: Numbers = index.LENGTHSCALES,
    noises: Numbers = index.NOISES,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A transformer that fits y = g(u·x) + noise in context, as `reference.single_index` does.

    That function states the algorithm and its options. Each start is an attention head, and each of
    its linear systems is solved by Newton–Schulz layers. Compile time depends on neither `heads`
    nor `steps`. The prediction is a mixture with a component for each head, and its `directions`
    are read from the register `coefficients`.

    It needs kernel and linear attention, and gated feed-forward steps whose activations are ReLU,
    the reciprocal, the reciprocal square root and the logarithm. The stream is about 3·max_context
    wide for each head.

    >>> model = icl.construct.single_index(dim=3, max_context=30)
    >>> x = jax.random.normal(jax.random.key(0), (30, 3))
    >>> out = icl.predict(model, icl.Prompt(x, jnp.sin(x[:, 1]), [[5, 0.5, -5]]))
    >>> print(f"{out.mean[0]:.1f}", abs(out.directions[0, 0]).round(1))
    0.5 [0. 1. 0.]
    """
    search = index.Search.of(dim, directions, heads, steps, kernel, lengthscales, noises)
    search = cast(search, dtype := float_type(dtype))
    layers = Layers(search, checks.integer("max_context", max_context))
    blocks, tied = layers.all()
    return Transformer(
        layers.r,
        Embedding(dim, center=True, position="one_hot"),
        blocks,
        layers.readout(),
        IndexHead(jnp.full(heads, index.LEAST_VARIANCE, dtype), directions, dim),
        cast(tied, dtype),
        shared=True,
        target=IndexTarget(search),
    )


class IndexHead(output_heads.MomentMixture, tag="head.index_mixture"):
    """Reads a mixture's moments and logits, and then each component's coefficients."""

    directions: int = static()
    dim: int = static()
    constants = ("floor",)

    @property
    def width(self) -> int:
        return (3 + self.directions * self.dim) * self.floor.shape[-1]

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> IndexMixture:
        moments, rows = jnp.split(outputs, [3 * (count := self.floor.shape[-1])], axis=1)
        rows = rows.reshape(len(rows), count, self.directions, self.dim)
        return IndexMixture(**vars(super().predict(moments, shift, scale)), coefficients=rows)


class IndexTarget(Target, tag="target.single_index"):
    """Flags a prediction that is far from the reference's, beside its standard deviation.

    There is no error bound. A search that has not settled magnifies rounding without limit, in the
    reference too. The two round differently, so where they agree, rounding has decided little.
    """

    search: index.Search

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        exact = index.searched(prompt, self.search)
        deviation, rounding = jnp.sqrt(exact.variance), 8 * jnp.spacing(jnp.abs(exact.mean))
        apart = jnp.abs(prediction.mean - exact.mean)
        if hasattr(prediction, "variance"):
            apart = jnp.maximum(apart, jnp.abs(jnp.sqrt(prediction.variance) - deviation))
        far = Diagnostics(diverged=~(apart <= _FAR * deviation + rounding))
        return gathered(far, exact.diagnostics, shape=apart.shape)

"""A GP's linear system, and the heads whose scores are its kernel."""

import dataclasses
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax import heads
from icljax._core import checks, depths
from icljax._core.scores import KINDS
from icljax._core.types import Numbers, PyTree
from icljax.attention import check_normalizable
from icljax.construct._diagnosis import is_per_output, kernel_times
from icljax.kernels import RBF, Kernel, Linear
from icljax.model import (
    Attention,
    Block,
    Embedding,
    Map,
    Part,
    Registers,
    Skip,
    Tied,
    Transformer,
    concat,
    width,
)
from icljax.prompt import Prompt, keep

# A softmax head can give a plain sum. If its self weight is this many times the largest score, the
# scores are lost to rounding in its denominator, which is then a constant.
_DOMINANT = 2.0**54


@dataclasses.dataclass(frozen=True)
class GPProblem:
    """Solve A·a = t for t = y and t = k, where A = K + noise²·I and k = κ(X, x₀).

    The fields are the checked arguments of `construct.gp`. The methods give a solver its parts, in
    whichever kind of attention was asked for. In a model, `Tied("noise_variance")` is noise².

    With several `outputs`, y has a column for each, and they share k and the variance.
    """

    kernel: Kernel
    noise: Array
    dim: int
    attention: str
    max_context: int | None = None
    spectrum: tuple[Array, Array] | None = None
    step_size: Numbers | None = None
    momentum: Numbers | None = None
    self_weight: bool = True
    outputs: int = 1

    @property
    def normalized(self) -> bool:
        """Whether `preconditioned` divides by the sum of the scores."""
        return self.attention in ("normalized", "softmax")

    def bounds(self, preconditioned: bool = True) -> tuple[Array, Array]:
        """An interval that holds the eigenvalues of D⁻¹A, or of A, up to `max_context` points."""
        if not self.kernel.bounded:
            raise ValueError(
                f"{type(self.kernel).__name__} is not `bounded`, so safe step sizes depend on the "
                "inputs. Pass spectrum=(lo, hi), bounds on the eigenvalues of K + noise²·I: "
                "lo = noise² and hi = noise² + n·max κ(x, x) always hold. Or use solver='cg' or "
                "'newton_schulz', which need none. A kernel of your own can declare "
                "`stationary = True`."
            )
        if self.max_context is None:
            raise ValueError(
                "The step sizes depend on the context. Pass max_context or spectrum=(lo, hi)."
            )
        low, top = self.noise**2, self.max_context * self.kernel.peak(self.dim) + self.noise**2
        return (low / top, jnp.ones_like(top)) if preconditioned and self.normalized else (low, top)

    def shrinkage(self, tolerance: float) -> float:
        """The factor by which a first-order error must shrink, for labels that the prior draws."""
        peak = self.kernel.peak(self.dim) if self.kernel.bounded else 1.0
        deviation = math.sqrt(depths.number("The kernel's peak", peak))
        return tolerance / (deviation * max(deviation, math.sqrt(self.max_context or 1)))

    def registers(self, *names: str, **widths: int) -> Registers:
        """The embedding's registers, `k`, one column for each name, and the wider ones.

        `y`, `mean`, `fit` and any name that ends in `_y` get a column for each output.
        """
        embedded = ("y", "one", *(["square"] if self.attention == "softmax" else []), "k")
        usual = {name: self.outputs if is_per_output(name) else 1 for name in (*embedded, *names)}
        return Registers(x=self.dim, **usual, **widths)

    def column(self, r: Registers, output: Map) -> Attention:
        """Writes κ(x, x₀) on every token. This belongs in the first layer."""
        return self.summed(r, r.one, None, output, keys="query")

    def diagonal(self, r: Registers, output: Map) -> Attention:
        """Writes κ(x, x) on every token, for queries that share a sequence and so are not keys."""
        return self.summed(r, r.one, None, output, keys="self")

    def summed(
        self, r: Registers, value: Map, own: Map | None, output: Map, keys: str = "context"
    ) -> Attention:
        """Writes Σᵢ κᵢⱼ·value(zᵢ) + own(zⱼ) on token j."""
        if self.attention == "softmax":
            weight = Tied("dominant_weight")
            return self._head(r, "softmax", value, own, output * weight, keys, weight)
        kind = "kernel" if self.normalized else self.attention
        return self._head(r, kind, value, own, output, keys, None)

    def preconditioned(self, r: Registers, value: Map, own: Map, output: Map) -> Attention:
        """The same, divided by Dⱼ = Σᵢ κᵢⱼ + noise² if the attention normalises."""
        if not self.normalized:
            return self.summed(r, value, own, output)
        weight = Tied("noise_variance") if self.self_weight else None
        return self._head(r, self.attention, value, own, output, "context", weight)

    def prior_variance(self, r: Registers) -> Map:
        """κ(x₀, x₀) + noise², on the query's row."""
        # Under softmax, k on the query's own row is a difference of squares, which cancel far away.
        own = Tied("peak") * r.one if self.attention == "softmax" else r.k
        return own + Tied("noise_variance") * r.one

    def read_out(self, r: Registers) -> tuple[Block, Block]:
        """Two layers from the iterates in `a_y` and `a_k` to the registers `mean` and `variance`.

        The first adds the residuals r = t − A·a to `r_y` and `r_k`. The second writes

            mean = k·a_y + a_k·r_y,    variance = κ(x₀, x₀) + noise² − k·a_k − a_k·r_k.

        The errors are r_kᵀA⁻¹r_y and r_kᵀA⁻¹r_k: second order, and for the variance never negative.
        """
        t, a, moments = concat(r.y, r.k), concat(r.a_y, r.a_k), concat(r.mean, r.variance)
        residuals = self.summed(r, -a, t - Tied("noise_variance") * a, concat(r.r_y, r.r_k))
        return Block(residuals), Block(
            attention=[
                Attention(query=r.one, key=r.k, value=concat(r.a_y, -r.a_k), output=moments),
                Attention(query=r.one, key=r.a_k, value=concat(r.r_y, -r.r_k), output=moments),
            ],
            skips=Skip(self.prior_variance(r), r.variance),
        )

    def model(
        self, r: Registers, blocks: Iterable[Part], moments: Map, **tied: PyTree
    ) -> Transformer:
        """The transformer that predicts `moments`, with the kernel and noise added to `tied`.

        `moments` is the mean of each output, and then the variance that they share.
        """
        if (count := self.outputs) > 1 and width(moments) == count + 1:
            moments = concat(moments[:count], moments[count].tile(count))
        embedding = Embedding(self.dim, outputs=self.outputs)
        weights: dict[str, PyTree] = {"kernel": self.kernel}
        if isinstance(self.kernel, Linear) and self.attention == "linear":
            weights = {"variance": checks.per_dimension("variance", self.kernel.variance, self.dim)}
        elif isinstance(self.kernel, RBF) and self.attention == "softmax":
            # Logits err by eps·|x|², so keep x small.
            embedding = embedding.replace(center=True, x_scale=Tied("lengthscale"))
            peak = self.kernel.peak(self.dim)
            weights = {
                "lengthscale": self.kernel.lengthscale,
                "peak": peak,
                "log_peak": jnp.log(peak),
                "dominant_weight": _DOMINANT * jax.lax.stop_gradient(peak),
            }
        head = heads.Moments(floor=Tied("noise_variance"))  # type: ignore[arg-type]
        tied |= weights | {"noise_variance": self.noise**2}
        return Transformer(r, embedding, blocks, moments, head, tied)

    def multiply(self, prompt: Prompt, *vectors: Float[Array, " n"]) -> list[Float[Array, " n"]]:
        """K times each vector, and 0 on the padding. It is for diagnostics, not for layers."""
        products = kernel_times(self.kernel, prompt, *(v[:, None] for v in vectors))
        return [jnp.where(keep(prompt), p[:, 0], 0) for p in products]

    def _head(
        self,
        r: Registers,
        kind: str,
        value: Map,
        own: Map | None,
        output: Map,
        keys: str,
        weight: Tied | None,
    ) -> Attention:
        query, key, kernel = r.x, r.x, None
        if kind == "linear":
            query = r.x * Tied("variance")
        elif kind == "softmax":  # q·k = log amplitude² − |xⱼ − xᵢ|²/2
            query = concat(r.x, r.square.times(-0.5), r.one)
            key = concat(r.x, r.one, r.square.times(-0.5) + r.one * Tied("log_peak"))
        else:
            kernel = Tied("kernel")
        return Attention(
            query, key, value, output, kind, keys, kernel=kernel, self_value=own, self_weight=weight
        )


def choose_attention(kernel: Kernel, attention: str | None) -> str:
    """Checks the `attention=` argument against the kernel, or gives its default.

    Softmax and linear attention have the formulas of `RBF` and `Linear` built in. A subclass may
    have another formula, so it cannot use them.
    """
    if attention is None:
        simplest = "linear" if type(kernel) is Linear else "kernel"
        return "normalized" if kernel.nonnegative and kernel.bounded else simplest
    checks.one_of("attention", attention, KINDS)
    name = type(kernel).__name__
    if attention == "softmax" and type(kernel) is not RBF:
        raise ValueError(
            f"Softmax attention needs a single RBF kernel, because only that is the exponential "
            f"of a dot product; got {name}. Leave attention at its default."
        )
    if attention == "linear" and type(kernel) is not Linear:
        raise ValueError(
            f"Linear attention needs a linear kernel, because its score is a dot product; got "
            f"{name}. Leave attention at its default."
        )
    if attention == "normalized":
        check_normalizable(kernel)
    return attention

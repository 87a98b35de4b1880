"""Heads whose scores are a GP's kernel, in each kind of attention."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from icljax.kernels import per_dimension
from icljax.model import Attention, Embedding, Map, Registers, Tied, concat

# A softmax whose self weight is this many times the largest score divides by a constant, to
# within float64's rounding for each key.
_DOMINANT = 2.0**54


@dataclasses.dataclass(frozen=True)
class KernelAttention:
    """Supplies a solver with the heads Σᵢ κᵢⱼ·vᵢ + sⱼ, divided by Dⱼ or not."""

    kind: str
    kernel: Any
    dim: int
    self_weight: bool

    def registers(self, *scalars: str) -> Registers:
        """The embedding's registers, then the solver's."""
        names = ("y", "one", *(["square"] if self.kind == "softmax" else []), *scalars)
        return Registers(x=self.dim, **dict.fromkeys(names, 1))

    def embedding(self) -> Embedding:
        if self.kind == "softmax":  # logits err by eps·|x|², so keep x small
            return Embedding(self.dim, center=True, x_scale=Tied("lengthscale"))
        return Embedding(self.dim)

    def weights(self) -> dict[str, Any]:
        """The entries of `tied` that the heads refer to."""
        if self.kind == "linear":
            return {"variance": per_dimension("variance", self.kernel.variance, self.dim)}
        if self.kind == "softmax":
            peak = self.kernel._peak()
            return {
                "lengthscale": self.kernel.lengthscale,
                "peak": peak,
                "log_peak": jnp.log(peak),
                "dominant_weight": _DOMINANT * jax.lax.stop_gradient(peak),
            }
        return {"kernel": self.kernel}

    def prior_variance(self, r: Registers) -> Map:
        """κ(x₀, x₀) on the query's row. A far query's own dot product has no digits left."""
        return Tied("peak") * r.one if self.kind == "softmax" else r.k

    def preconditioned(self, r: Registers, value: Map, own: Map, output: Map) -> Attention:
        """The solver's head, with Dⱼ = Σᵢ κᵢⱼ + noise² if the attention normalises."""
        if self.kind in ("linear", "kernel"):
            return self.summed(r, value, own, output)
        weight = Tied("noise_variance") if self.self_weight else None
        return self._head(r, self.kind, value, own, output, "context", weight)

    def summed(
        self, r: Registers, value: Map, own: Map | None, output: Map, keys: str = "context"
    ) -> Attention:
        """A head with D = 1."""
        if self.kind == "softmax":
            weight = Tied("dominant_weight")
            return self._head(r, "softmax", value, own, output * weight, keys, weight)
        kind = "kernel" if self.kind == "normalized" else self.kind
        return self._head(r, kind, value, own, output, keys, None)

    def _head(
        self, r: Registers, kind: str, value: Map, own: Any, output: Map, keys: str, weight: Any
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

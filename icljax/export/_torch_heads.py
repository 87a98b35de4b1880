"""The built-in heads in PyTorch."""

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from icljax._core import registry
from icljax.distributions import Binned
from icljax.export._torch_layers import Arrays, linear, refuse, under
from icljax.model import Transformer

_BINS = ("bins", "scaled_bins", "moment_bins")
_KINDS = ("point", "gaussian", "moments", "categorical", "moment_mixture", *_BINS)


class Head(nn.Module):
    """From read-outs to a dict of the prediction's arrays. It is chosen by the head's file tag."""

    shift: Tensor
    scale: Tensor
    floor: Tensor
    edges: Tensor
    means: Tensor
    variances: Tensor

    def __init__(self, model: Transformer, arrays: Arrays):
        super().__init__()
        self.kind = (registry.tag_of(type(model.head)) or "").removeprefix("head.")
        if self.kind not in _KINDS:
            refuse("head", model.head)
        own = under(arrays, "head")
        kept = {"shift": arrays.get("y_shift", 0.0), "scale": arrays.get("y_scale", 1.0)}
        kept |= {name: own[name] for name in ("floor", "edges") if name in own}
        if "edges" in own:
            alone = np.where(np.eye(len(own["edges"]) - 1), 0, -np.inf).astype(own["edges"].dtype)
            bins = Binned(
                jnp.asarray(own["edges"]), jnp.asarray(alone), getattr(model.head, "tails", False)
            )
            kept |= {"means": np.array(bins.mean), "variances": np.array(bins.variance)}
        for name, value in kept.items():
            self.register_buffer(name, torch.tensor(value))
        self.network = None
        if net := under(own, "network"):
            hidden = linear(net["hidden"], net["bias"])
            self.network = nn.Sequential(hidden, nn.ReLU(), linear(net["output"], net["offset"]))

    def forward(self, outputs: Tensor) -> dict[str, Tensor]:
        if self.kind == "categorical":
            numbers = torch.arange(outputs.shape[-1], device=outputs.device)
            return {"mean": (outputs.softmax(-1) * numbers).sum(-1), "logits": outputs}
        if self.kind == "bins":
            return _mixed(outputs, self.means, self.variances)
        if self.kind == "scaled_bins":
            shift, scale = self.shift[..., None], self.scale[..., None]
            return _mixed(outputs, shift + scale * self.means, scale**2 * self.variances)
        if self.kind == "moment_mixture":
            means, variances, logits = outputs.chunk(3, dim=-1)
            return _mixed(logits, *self._moments(means, variances))
        if self.kind == "point":
            return {"mean": self.shift + self.scale * outputs[..., 0]}
        first, second = outputs.unbind(-1)
        if self.kind == "gaussian":
            deviation = self.scale * (nn.functional.softplus(second, threshold=40) + 1e-6)
            return {"mean": self.shift + self.scale * first, "variance": deviation**2}
        mean, variance = self._moments(first, second)
        if self.kind == "moments":
            return {"mean": mean, "variance": variance}
        return _mixed(self._logits(mean, variance), self.means, self.variances)

    def _moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        variance = self.scale**2 * variance
        floored = torch.maximum(variance, self.floor).detach()
        # Below the floor, its gradient fades as in JAX.
        shortfall = torch.where(self.floor > 0, (floored - variance.detach()) / self.floor, 0)
        change = (variance - variance.detach()) / (1 + shortfall) ** 2
        return self.shift + self.scale * mean, floored + change

    def _logits(self, mean: Tensor, variance: Tensor) -> Tensor:
        middle = (self.edges[0] + self.edges[-1]) / 2
        if self.network is None:
            natural = torch.stack([(mean - middle) / variance, -0.5 / variance], dim=-1)
        else:
            natural = self.network(torch.stack([mean - middle, variance], dim=-1))
        xi = self.means - middle
        return natural @ torch.stack([xi, xi**2]) + self.edges.diff().log()


def _mixed(logits: Tensor, means: Tensor, variances: Tensor) -> dict[str, Tensor]:
    weights = logits.softmax(-1)
    mean = (weights * means).sum(-1)
    variance = (weights * (variances + (means - mean[..., None]) ** 2)).sum(-1)
    return {"mean": mean, "variance": variance, "logits": logits}

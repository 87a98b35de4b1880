"""The built-in kernels in PyTorch."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from icljax._core import registry
from icljax.export._torch_layers import refuse

_KINDS = "rbf matern rational_quadratic periodic linear constant rectified sum product".split()  # noqa: SIM905


class Kernel(nn.Module):
    """Scores q and k, of shape (..., heads, tokens, size). The kernel's file tag chooses it."""

    def __init__(self, kernel: object, stacked: bool):
        super().__init__()
        self.kind = (registry.tag_of(type(kernel)) or "").removeprefix("kernel.")
        if self.kind not in _KINDS:
            refuse("kernel", kernel)
        self.nu = getattr(kernel, "nu", 0)
        self.numbers, self.parts = nn.ParameterDict(), nn.ModuleList()
        for name, value in vars(kernel).items():
            if name in ("first", "second"):
                self.parts.append(Kernel(value, stacked))
            elif name != "nu":  # one row for each head, or for them all
                value = np.array(value)
                self.numbers[name] = torch.tensor(
                    value.reshape(len(value) if stacked else 1, 1, 1, -1)
                )

    def forward(self, q: Tensor, k: Tensor) -> Tensor:
        if self.parts:
            first, second = (part(q, k) for part in self.parts)
            return first + second if self.kind == "sum" else first * second
        if self.kind == "rectified":
            return torch.maximum(q @ k.mT, q.new_zeros(()))
        if self.kind == "linear":
            return (q * self.numbers["variance"][:, 0]) @ k.mT
        if self.kind == "constant":
            return self.numbers["variance"][..., 0].expand(*q.shape[:-1], k.shape[-2])
        return self.numbers["amplitude"][..., 0] ** 2 * self._correlation(
            q[..., None, :] - k[..., None, :, :]
        )

    def _correlation(self, gaps: Tensor) -> Tensor:
        if self.kind == "periodic":
            period = self.numbers["period"]
            gaps = 2 * torch.sin(math.pi * gaps.fmod(period) / period)
        r2 = (gaps / self.numbers["lengthscale"]).square().sum(-1)
        if self.kind == "rational_quadratic":
            alpha = self.numbers["alpha"][..., 0]
            return torch.exp(-alpha * torch.log1p(r2 / (2 * alpha)))
        if self.kind != "matern":
            return torch.exp(-r2 / 2)
        touching = r2 < 1e-24  # where the root has no derivative
        r = torch.where(touching, 1, 2 * self.nu * r2).sqrt()
        polynomial = 1 + (self.nu > 1) * r + (self.nu > 2) * r**2 / 3
        return torch.where(touching, 1, polynomial * torch.exp(-r))

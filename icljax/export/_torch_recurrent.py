"""Gated linear, delta and ridge attention in PyTorch, a token at a time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from icljax import model as parts
from icljax.export._torch_layers import Arrays, linear, parameter, refuse

_CLASSES = parts.GatedLinearAttention, parts.DeltaAttention, parts.RidgeAttention


class State(NamedTuple):
    """Each begins with the batch's axes, and then one for the tokens that have a state each."""

    cross: Tensor  # (heads, d, w): S, or ridge's G
    gram: Tensor  # (heads, d, d): ridge's H
    owed_cross: Tensor  # what rounding has left out of those two
    owed_gram: Tensor
    weight: Tensor  # (heads, 1, 1): the same sum of the rates alone
    recent: Tensor  # (taps - 1, columns): the last tokens' q, k and v, the latest first


class Gate(nn.Module):
    def __init__(self, arrays: Arrays, name: str):
        super().__init__()
        self.map = linear(arrays[f"W_{name}"]) if f"W_{name}" in arrays else None
        self.bias, self.most = parameter(arrays, f"b_{name}"), float(arrays.get(f"most_{name}", 1))

    def forward(self, z: Tensor) -> Tensor:
        out = torch.ones_like(z[..., :1]) if self.map is None else self.map(z)
        out = out if self.bias is None else self.most * (out + self.bias.flatten()).sigmoid()
        return out[..., None, None]


class Recurrent(nn.Module):
    def __init__(self, layer: parts.Layer, arrays: Arrays, decoder: bool):
        super().__init__()
        if not isinstance(layer, parts.GatedLinearAttention) or type(layer) not in _CLASSES:
            refuse("layer", layer)
        self.kind, self.heads, self.unit_keys = layer._kind, layer.heads, layer.unit_keys
        self.causal, self.decoder = layer.keys == "causal", decoder
        self.sizes = [arrays[f"W_{n}"].shape[2] for n in "QKV"]
        self.inputs = linear(np.hstack([head for n in "QKV" for head in arrays[f"W_{n}"]]))
        self.output = linear(np.vstack([*arrays["W_O"]]))
        self.rate, self.decay = Gate(arrays, "rate"), Gate(arrays, "decay")
        self.taps, self.penalty = parameter(arrays, "taps"), parameter(arrays, "penalty")

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        (_, d, w), n, batch = self.sizes, mask.shape[-1], (*z.shape[:-2], 1)
        lags = 0 if self.taps is None else len(self.taps) - 1
        sums = [(self.heads, d, w), (self.heads, d, d)] * 2
        shapes = *sums, (self.heads, 1, 1), (lags, self.inputs.out_features)
        state, results = State(*(z.new_zeros((*batch, *shape)) for shape in shapes)), []
        for i in range(n):
            after, q = self._step(state, z[..., i : i + 1, :])
            real = mask[..., i : i + 1]
            after = State(*(_where(real, *pair) for pair in zip(after, state, strict=True)))
            results.append(_where(real, self._read(after if self.causal else state, q), 0))
            state = after
        after, q = self._step(state, z[..., n:, :])
        results.append(self._read(after if self.causal and self.decoder else state, q))
        return self.output(torch.cat(results, dim=-2))

    def _step(self, state: State, z: Tensor) -> tuple[State, Tensor]:
        """The state after each of some tokens, were it the next, and their queries."""
        own = self.inputs(z)[..., None, :]
        lagged = torch.cat([own, state.recent.expand(*z.shape[:-1], -1, -1)], dim=-2)
        mixed = (lagged if self.taps is None else lagged * self.taps).sum(-2)
        columns = mixed.split([self.heads * size for size in self.sizes], dim=-1)
        q, k, v = (a.unflatten(-1, (self.heads, 1, -1)) for a in columns)  # as rows
        k = k * (k.square().sum(-1, keepdim=True) + 1e-6).rsqrt() if self.unit_keys else k
        rate, decay, gram, owed_gram = self.rate(z), self.decay(z), state.gram, state.owed_gram
        if self.kind == "delta":
            v = v - decay * (k @ state.cross)
        if self.kind == "ridge":
            gram, owed_gram = _plus(gram, owed_gram, decay, rate * k.mT * k)
        cross, owed_cross = _plus(state.cross, state.owed_cross, decay, rate * k.mT * v)
        weight = (decay * state.weight + rate).detach()
        return State(cross, gram, owed_cross, owed_gram, weight, lagged[..., :-1, :]), q

    def _read(self, state: State, q: Tensor) -> Tensor:
        if self.kind != "ridge":
            return (q @ state.cross).flatten(-3)
        eye, eps = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device), torch.finfo(q.dtype).eps
        penalty = eye if self.penalty is None else self.penalty
        matrix = state.gram + ((penalty + penalty.T) / 2 if penalty.ndim == 2 else penalty * eye)
        # As in `attention.ridge`, a result that rounding would decide is NaN.
        diagonal = matrix.diagonal(0, -2, -1)
        factor, failed = torch.linalg.cholesky_ex(matrix.detach())
        sound = (failed == 0) & (factor.diagonal(0, -2, -1) ** 2 > 16 * eps * diagonal).all(-1)
        x = torch.cholesky_solve(q.mT, torch.linalg.cholesky(_where(sound, matrix, eye))).mT
        moved = eps * (diagonal[..., None, :].sqrt() * x.abs()).sum((-2, -1)) ** 2
        lost = moved > 0.01 * (q * x).sum((-2, -1))
        keys, weight = state.gram.diagonal(0, -2, -1)[..., None, :], state.weight
        error = eps * ((weight * keys).sqrt() * x.abs()).sum((-2, -1))
        usual = (weight * keys * q**2).sum((-2, -1)).sqrt() / keys.sum((-2, -1))
        clear = (x @ state.gram * x).sum((-2, -1)) > 16 * moved
        lost |= (error > 0.01 * usual.clamp(min=1)) & ~clear
        return _where(sound & ~lost, x @ state.cross, torch.nan).flatten(-3)


def _plus(total: Tensor, owed: Tensor, decay: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """decay·total + terms, and what rounding left out of that (Kahan)."""
    base = torch.where(decay > 0.5, 1, decay)
    kept, terms = base * total, terms - (base - decay) * total + decay.detach() * owed
    total = kept + terms
    return total, (terms - (total - kept)).detach()


def _where(chosen: Tensor, first: Tensor, second: Tensor | float) -> Tensor:
    """`chosen` has only the leading axes of the others."""
    return torch.where(chosen[(..., *[None] * (first.ndim - chosen.ndim))], first, second)

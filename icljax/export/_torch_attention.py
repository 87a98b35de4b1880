"""Attention in PyTorch. Padding stays in its place among the tokens."""

import numpy as np
import torch
from torch import Tensor, nn

from icljax import model as parts
from icljax.export import _torch_kernels
from icljax.export._torch_layers import Arrays, linear, parameter, positions, refuse

_CLASSES = parts.Attention, parts.RotaryAttention, parts.RelativeAttention


class Attention(nn.Module):
    def __init__(self, head: parts.Layer, arrays: Arrays, decoder: bool):
        super().__init__()
        if not isinstance(head, parts.Attention) or type(head) not in _CLASSES:
            refuse("layer", head)
        if callable(head.kind):
            refuse("attention function", head.kind)
        self.kind, self.keys, self.heads, self.mean = head.kind, head.keys, head.heads, head.mean
        self.query, self.key, self.value = (linear(np.hstack([*arrays[f"W_{n}"]])) for n in "QKV")
        self.output = linear(np.vstack([*arrays["W_O"]]))
        self.own = linear(np.hstack([*arrays["W_self"]])) if "W_self" in arrays else None
        self.kernel = _torch_kernels.Kernel(head.kernel, head.stacked) if head.kernel else None
        self.base, self.decoder = getattr(head, "base", None), decoder
        self.bias, self.self_weight = parameter(arrays, "bias"), parameter(arrays, "self_weight")

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        def cut(layer: nn.Linear) -> Tensor:  # (..., heads, tokens, size)
            return layer(z).unflatten(-1, (self.heads, -1)).transpose(-3, -2)

        keys = self._keys(mask, z.shape[-2])
        visible, used = keys[..., None, :, :], keys.any(-2)[..., None, :, None]
        q, k, v = cut(self.query), *(torch.where(used, cut(a), 0) for a in (self.key, self.value))
        at = positions(mask, z.shape[-2] - mask.shape[-1])
        q, k = self._turned(q, at), self._turned(k, at)
        scores, unit = q @ k.mT if self.kernel is None else self.kernel(q, k), z.new_ones(())
        if self.bias is not None:
            distance = (at[..., :, None] - at[..., None, :]).clamp(0, self.bias.shape[1] - 1)
            scores = scores + self.bias.T[distance].movedim(-1, -3)
        if self.kind == "softmax":  # a self weight is a key whose logit is 0
            scores = scores.masked_fill(~visible, -torch.inf)
            top = scores.detach().amax(-1, keepdim=True).nan_to_num(torch.nan, torch.inf, 0.0)
            top = top if self.self_weight is None else top.clamp(min=0)
            scores, unit = (scores - top).exp(), (-top).exp()
        scores = torch.where(visible, scores, 0)
        # In a product with all the values, one query that overflows would spoil the others.
        out = scores.sum(-1, keepdim=True) * v if self.keys == "self" else scores @ v
        out = out if self.own is None else out + unit * cut(self.own)
        if self.kind in ("softmax", "normalized"):
            total = scores.sum(-1, keepdim=True)
            total = total if self.self_weight is None else total + unit * self.self_weight
            out = torch.where(total == 0, 0, out / torch.where(total == 0, 1, total))
        elif self.mean:
            out = out / visible.sum(-1, keepdim=True).clamp(min=1)
        return self.output(out.transpose(-3, -2).flatten(-2))

    def _keys(self, mask: Tensor, tokens: int) -> Tensor:
        """Whether token j, along the rows, sees token i."""
        queries = mask.new_full(
            (*mask.shape[:-1], tokens - mask.shape[-1]), self.keys in ("query", "all", "self")
        )
        keys = torch.cat([mask & (self.keys != "query"), queries], dim=-1)[..., None, :]
        pairs = mask.new_ones((tokens, tokens))
        own = pairs.tril().triu()
        pairs = {"causal": pairs.tril(), "earlier": pairs.tril(-1), "self": own}.get(
            self.keys, pairs
        )
        return (keys & pairs) | (own & (self.decoder and self.keys == "causal"))

    def _turned(self, rows: Tensor, position: Tensor) -> Tensor:
        if self.base is None:
            return rows
        first, second = rows.chunk(2, dim=-1)
        planes = torch.arange(first.shape[-1], dtype=rows.dtype, device=rows.device)
        angles = position[..., None, :, None] * self.base ** -(planes / len(planes))
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)

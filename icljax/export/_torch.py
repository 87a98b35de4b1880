"""The forward pass in PyTorch. Every weight is taken from `dense`."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from icljax import model as parts
from icljax.export import _torch_heads, _torch_kernels
from icljax.export._dense import dense, ready
from icljax.export._torch_layers import Arrays, linear, refuse, under

T = TypeVar("T")


def _reciprocal(hidden: Tensor) -> Tensor:
    vanishing = hidden.abs() <= torch.finfo(hidden.dtype).tiny ** 0.5
    return torch.where(vanishing, 0, 1 / torch.where(vanishing, 1, hidden))


_ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda hidden: torch.maximum(hidden, hidden.new_zeros(())),  # with slope ½ at 0
    "gelu": nn.GELU("tanh"),
    "silu": nn.SiLU(),
    "sigmoid": nn.Sigmoid(),
    "softplus": nn.Softplus(threshold=40),
    "softmax": nn.Softmax(-1),
    "reciprocal": _reciprocal,
    "stop_gradient": Tensor.detach,
}


class Module(nn.Module):
    def __init__(self, model: parts.Transformer):
        super().__init__()
        model, arrays = ready(model), dense(model)
        self.shared, self.head = model.shared, _torch_heads.Head(model, arrays)
        self.embedding = Embedding(model, arrays)
        self.blocks = nn.ModuleList(
            Block(block, under(arrays, f"blocks.{i}"), model.registers.width)
            for i, block in enumerate(parts.layers(model))
        )
        self.norm = _norm(model.norm, under(arrays, "norm"), model.registers.width)
        self.unembedding = linear(arrays["W_U"])
        self.to(self.unembedding.weight.dtype)

    def forward(
        self, x: Tensor, y: Tensor, query: Tensor, mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        mask = torch.ones_like(y, dtype=torch.bool) if mask is None else mask
        dim, dtype = self.embedding.dim, self.unembedding.weight.dtype
        fits = x.shape == (*y.shape, dim) and mask.shape == y.shape and mask.dtype == torch.bool
        if (
            not fits
            or query.ndim != x.ndim
            or query.shape[:-2] + query.shape[-1:] != (*y.shape[:-1], dim)
        ):
            shapes = ", ".join(str(tuple(a.shape)) for a in (x, y, query, mask))
            raise ValueError(
                f"x, y, query and a boolean mask must have the shapes (..., n, {dim}), (..., n), "
                f"(..., m, {dim}) and (..., n); got {shapes}."
            )
        x, y, query = x.to(dtype), y.to(dtype), query.to(dtype)
        # Padding and queries that are not finite become copies of a real point, as in `predict`.
        # They are then finite wherever it is, and cannot reach another row or a gradient.
        first = mask & (mask.cumsum(-1) == 1)
        point = torch.where(first[..., None], x, 0).sum(-2, keepdim=True)
        label = torch.where(first, y, 0).sum(-1, keepdim=True)
        finite = query.isfinite().all(-1)
        x, y = torch.where(mask[..., None], x, point), torch.where(mask, y, label)
        context, queries = self.embedding(x, y, torch.where(finite[..., None], query, point), mask)
        queries = queries[..., None, :, :] if self.shared else queries[..., None, :]
        context = context[..., None, :, :].expand(*queries.shape[:-2], -1, -1)
        z = torch.cat([context, queries], dim=-2)  # (..., sequences, tokens, width)
        for block in self.blocks:
            z = block(z, mask[..., None, :])
        out = self.head(self.unembedding(self.norm(z[..., y.shape[-1] :, :].flatten(-3, -2))))
        return {
            name: torch.where(finite[..., None] if name == "logits" else finite, values, torch.nan)
            for name, values in out.items()
        }


class Embedding(nn.Module):
    x_shift: Tensor
    x_scale: Tensor
    y_shift: Tensor
    y_scale: Tensor

    def __init__(self, model: parts.Transformer, arrays: Arrays):
        super().__init__()
        old = model.embedding
        self.dim, self.center, self.position = old.dim, old.center, old.position
        self.classes, self.by_name = getattr(model.head, "classes", 0), old.projection is None
        self.places = parts.width(model.registers.position) if old.position else 0
        for name, default in (
            ("x_shift", 0.0),
            ("x_scale", 1.0),
            ("y_shift", 0.0),
            ("y_scale", 1.0),
        ):
            self.register_buffer(name, torch.tensor(arrays.get(name, default)))
        self.frequencies = linear(arrays["frequencies"]) if "frequencies" in arrays else None
        self.projection = linear(arrays["W_E"])

    def forward(self, x: Tensor, y: Tensor, query: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        count, origin = mask.sum(-1, keepdim=True), self.x_shift
        if self.center:
            origin = (x * mask[..., None]).sum(-2, keepdim=True) / count.clamp(min=1)[..., None]
        if self.position == "one_hot" and count.max() > self.places:
            raise ValueError(f"The model has a column for each of only {self.places} points.")
        labels = ((y - self.y_shift) / self.y_scale)[..., None]
        if self.classes:
            labels = (y[..., None] == torch.arange(self.classes, device=y.device)).to(x.dtype)
            if not labels.any(-1).all():
                raise ValueError(f"A label is not one of the classes 0 to {self.classes - 1}.")
        x = (x - origin) / self.x_scale
        blank = query.new_zeros((*query.shape[:-1], labels.shape[-1]))
        return (
            self._tokens(x, labels, mask.cumsum(-1) - mask.long(), False),
            self._tokens(
                (query - origin) / self.x_scale, blank, count.expand(blank.shape[:-1]), True
            ),
        )

    def _tokens(self, x: Tensor, y: Tensor, index: Tensor, is_query: bool) -> Tensor:
        one = torch.ones_like(x[..., :1])
        features = [x, y, one, one * is_query]
        if self.frequencies is not None:
            features += [self.frequencies(x).sin(), self.frequencies(x).cos()]
        if self.by_name:
            features.append(x.square().sum(-1, keepdim=True))
        if self.position == "index":
            features.append(one * index[..., None])
        if self.position == "one_hot":
            hot = index[..., None] == torch.arange(self.places, device=x.device)
            features.append(one * hot * (not is_query))
        return self.projection(torch.cat(features, dim=-1))


class Block(nn.Module):
    def __init__(self, block: parts.Block, arrays: Arrays, width: int):
        super().__init__()
        self.attention_norm = _norm(block.attention_norm, under(arrays, "attention_norm"), width)
        self.attention = nn.ModuleList(
            Attention(_only(parts.Attention, head), under(arrays, f"attention.{i}"))
            for i, head in enumerate(block.attention)
        )
        skips = [_only(parts.Skip, layer) for layer in block.skips]
        self.skip = linear(arrays["W_skip"]) if skips else None
        self.feed_forward_norm = _norm(
            block.feed_forward_norm, under(arrays, "feed_forward_norm"), width
        )
        ff = _only(parts.FeedForward, block.feed_forward) if block.feed_forward else None
        self.feed_forward = FeedForward(ff, under(arrays, "feed_forward")) if ff else None

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        seen = self.attention_norm(z)
        for head in self.attention:
            z = z + head(seen, mask)
        z = z if self.skip is None else z + self.skip(seen)
        return z if self.feed_forward is None else z + self.feed_forward(self.feed_forward_norm(z))


class Attention(nn.Module):
    def __init__(self, head: parts.Attention, arrays: Arrays):
        super().__init__()
        if callable(head.kind):
            refuse("attention function", head.kind)
        self.kind, self.keys, self.heads, self.mean = head.kind, head.keys, head.heads, head.mean
        self.query, self.key, self.value = (linear(np.hstack([*arrays[f"W_{n}"]])) for n in "QKV")
        self.output = linear(np.vstack([*arrays["W_O"]]))
        self.own = linear(np.hstack([*arrays["W_self"]])) if "W_self" in arrays else None
        self.kernel = _torch_kernels.Kernel(head.kernel, head.stacked) if head.kernel else None
        weight = arrays.get("self_weight")
        self.self_weight = (
            None if weight is None else nn.Parameter(torch.tensor(weight).reshape(()))
        )

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        def cut(layer: nn.Linear) -> Tensor:  # (..., heads, tokens, size)
            return layer(z).unflatten(-1, (self.heads, -1)).transpose(-3, -2)

        keys = self._keys(mask, z.shape[-2])
        visible, used = keys[..., None, :, :], keys.any(-2)[..., None, :, None]
        q, k, v = cut(self.query), *(torch.where(used, cut(a), 0) for a in (self.key, self.value))
        scores, unit = q @ k.mT if self.kernel is None else self.kernel(q, k), z.new_ones(())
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
        pairs = pairs.tril() if self.keys in ("causal", "self") else pairs
        return keys & (pairs.triu() if self.keys == "self" else pairs)


class FeedForward(nn.Module):
    def __init__(self, ff: parts.FeedForward, arrays: Arrays):
        super().__init__()
        if callable(ff.activation):
            refuse("activation", ff.activation)
        self.activation = ff.activation
        self.hidden, self.output = (
            linear(arrays["W_in"], arrays.get("b_in")),
            linear(arrays["W_out"]),
        )
        self.gate = linear(arrays["W_gate"]) if "W_gate" in arrays else None

    def forward(self, z: Tensor) -> Tensor:
        units = _ACTIVATIONS[self.activation](self.hidden(z))
        return self.output(units if self.gate is None else units * self.gate(z))


def _only(kind: type[T], layer: parts.Layer) -> T:
    """The layer, unless it is of another class, which has no counterpart here."""
    if type(layer) is not kind:
        refuse("layer", layer)
    return layer


def _norm(norm: parts.Norm | None, arrays: Arrays, width: int) -> nn.Module:
    if norm is None:
        return nn.Identity()
    if "bias" in arrays and not norm.center:
        raise ValueError("PyTorch's RMSNorm has no bias, so this model's cannot be carried over.")
    layer = nn.LayerNorm(width) if norm.center else nn.RMSNorm(width, 1e-5)
    for ours, theirs in {"scale": "weight", "bias": "bias"}.items():
        if ours in arrays:
            setattr(layer, theirs, nn.Parameter(torch.tensor(arrays[ours])))
    return layer

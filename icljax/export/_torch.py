"""The forward pass in PyTorch. Every weight is taken from `dense`."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from icljax import model as parts
from icljax.export import _torch_heads
from icljax.export._dense import dense, ready
from icljax.export._torch_attention import Attention
from icljax.export._torch_embedding import Embedding
from icljax.export._torch_kernels import Kernel
from icljax.export._torch_layers import Arrays, linear, refuse, under
from icljax.export._torch_recurrent import Recurrent

T = TypeVar("T")


def _reciprocal(hidden: Tensor) -> Tensor:
    vanishing = hidden.abs() <= torch.finfo(hidden.dtype).tiny ** 0.5
    return torch.where(vanishing, 0, 1 / torch.where(vanishing, 1, hidden))


def _rsqrt(hidden: Tensor) -> Tensor:
    vanishing = hidden <= torch.finfo(hidden.dtype).tiny ** 0.5
    return torch.where(vanishing, 0, torch.where(vanishing, 1, hidden).rsqrt())


def _log(hidden: Tensor) -> Tensor:
    return hidden.clamp(min=torch.finfo(hidden.dtype).tiny ** 0.5).log()


_ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda hidden: torch.maximum(hidden, hidden.new_zeros(())),  # with slope ½ at 0
    "gelu": nn.GELU("tanh"),
    "silu": nn.SiLU(),
    "sigmoid": nn.Sigmoid(),
    "softplus": nn.Softplus(threshold=40),
    "softmax": nn.Softmax(-1),
    "exp": torch.exp,
    "log": _log,
    "reciprocal": _reciprocal,
    "rsqrt": _rsqrt,
    "stop_gradient": Tensor.detach,
}


class Module(nn.Module):
    def __init__(self, model: parts.Transformer):
        super().__init__()
        model, arrays = ready(model), dense(model)
        self.shared, self.head = model.shared, _torch_heads.Head(model, arrays)
        self.embedding = Embedding(model, arrays)
        self.blocks = nn.ModuleList(
            Block(block, under(arrays, f"blocks.{i}"), model)
            for i, block in enumerate(parts.layers(model))
        )
        self.norm = _norm(model.norm, under(arrays, "norm"), model.registers.width)
        self.unembedding = linear(arrays["W_U"])
        self.to(self.unembedding.weight.dtype)

    def forward(
        self, x: Tensor, y: Tensor, query: Tensor, mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        mask = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
        dim, outputs = self.embedding.dim, self.embedding.outputs
        each, dtype = (outputs,) * (outputs > 1), self.unembedding.weight.dtype
        fits = x.shape == (*mask.shape, dim) and y.shape == mask.shape + each
        if (
            not (fits and mask.dtype == torch.bool)
            or query.ndim != x.ndim
            or query.shape[:-2] + query.shape[-1:] != (*mask.shape[:-1], dim)
        ):
            shapes = ", ".join(str(tuple(a.shape)) for a in (x, y, query, mask))
            labels = ", ".join(map(str, ("...", "n", *each)))
            raise ValueError(
                f"x, y, query and a boolean mask must have the shapes (..., n, {dim}), ({labels}), "
                f"(..., m, {dim}) and (..., n); got {shapes}."
            )
        x, y, query = x.to(dtype), y.reshape(*mask.shape, outputs).to(dtype), query.to(dtype)
        # Padding and queries that are not finite become copies of a real point, as in `predict`.
        # They are then finite wherever it is, and cannot reach another row or a gradient.
        first, real = (mask & (mask.cumsum(-1) == 1))[..., None], mask[..., None]
        point, label = (torch.where(first, a, 0).sum(-2, keepdim=True) for a in (x, y))
        finite = query.isfinite().all(-1)
        x, y = torch.where(real, x, point), torch.where(real, y, label)
        query = torch.where(finite[..., None], query, point)
        context, queries, mask = self.embedding(x, y, query, mask)
        queries = queries[..., None, :, :] if self.shared else queries[..., None, :]
        context = context[..., None, :, :].expand(*queries.shape[:-2], -1, -1)
        z = torch.cat([context, queries], dim=-2)  # (..., sequences, tokens, width)
        for block in self.blocks:
            z = block(z, mask[..., None, :])
        read = self.unembedding(self.norm(z[..., mask.shape[-1] :, :].flatten(-3, -2)))
        out = self.head(read.unflatten(-1, (-1, outputs)).mT if each else read)
        return {
            name: torch.where(finite[(..., *[None] * (a.ndim - finite.ndim))], a, torch.nan)
            for name, a in out.items()
        }


class Block(nn.Module):
    def __init__(self, block: parts.Block, arrays: Arrays, model: parts.Transformer):
        super().__init__()
        width, decoder = model.registers.width, model.embedding.tokens != "pairs"
        self.attention_norm = _norm(block.attention_norm, under(arrays, "attention_norm"), width)
        self.attention = nn.ModuleList(
            _mixer(head)(head, under(arrays, f"attention.{i}"), decoder)
            for i, head in enumerate(block.attention)
        )
        skips = [_only(parts.Skip, layer) for layer in block.skips]
        self.skip = linear(arrays["W_skip"]) if skips else None
        self.feed_forward_norm = _norm(
            block.feed_forward_norm, under(arrays, "feed_forward_norm"), width
        )
        last, own = block.feed_forward, under(arrays, "feed_forward")
        if type(last) is parts.InducingFeatures:
            self.feed_forward: nn.Module | None = InducingFeatures(last, own)
        else:
            self.feed_forward = FeedForward(_only(parts.FeedForward, last), own) if last else None

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        seen = self.attention_norm(z)
        for head in self.attention:
            z = z + head(seen, mask)
        z = z if self.skip is None else z + self.skip(seen)
        return z if self.feed_forward is None else z + self.feed_forward(self.feed_forward_norm(z))


class FeedForward(nn.Module):
    def __init__(self, ff: parts.FeedForward, arrays: Arrays):
        super().__init__()
        if callable(ff.activation):
            refuse("activation", ff.activation)
        self.activation = ff.activation
        self.hidden = linear(arrays["W_in"], arrays.get("b_in"))
        self.output = linear(arrays["W_out"])
        self.gate = linear(arrays["W_gate"]) if "W_gate" in arrays else None

    def forward(self, z: Tensor) -> Tensor:
        units = _ACTIVATIONS[self.activation](self.hidden(z))
        return self.output(units if self.gate is None else units * self.gate(z))


class InducingFeatures(nn.Module):
    def __init__(self, layer: parts.InducingFeatures, arrays: Arrays):
        super().__init__()
        self.source, self.output = linear(arrays["W_source"]), linear(arrays["W_output"])
        self.points = nn.Parameter(torch.tensor(arrays["points"]))
        self.kernel = Kernel(layer.kernel, stacked=False)

    def forward(self, z: Tensor) -> Tensor:
        points = self.points[None]  # as one head's
        matrix = self.kernel(points, points)[0]
        own, share = matrix.diagonal(), (len(matrix) + 8) * torch.finfo(z.dtype).eps
        factor = torch.linalg.cholesky(matrix + torch.where(own > 0, share * own, 1).diag())
        scores = self.kernel(self.source(z).flatten(0, -2)[None], points)[0]
        features = torch.linalg.solve_triangular(factor, scores.T, upper=False).T
        return self.output(features).reshape(z.shape)


def _mixer(layer: parts.Layer) -> type[Attention | Recurrent]:
    return Recurrent if isinstance(layer, parts.Recurrent) else Attention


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

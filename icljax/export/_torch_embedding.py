"""The embedding in PyTorch."""

import torch
from torch import Tensor, nn

from icljax import model as parts
from icljax.export._torch_layers import Arrays, linear, parameter, positions


class Embedding(nn.Module):
    x_shift: Tensor
    x_scale: Tensor
    y_shift: Tensor
    y_scale: Tensor

    def __init__(self, model: parts.Transformer, arrays: Arrays):
        super().__init__()
        if (old := model.embedding).shares is not None:
            raise ValueError(
                "A model with a noise for each point cannot be carried over to PyTorch."
            )
        self.dim, self.outputs, self.center = old.dim, old.outputs, old.center
        self.position, self.tokens = old.position, old.tokens
        self.longest = old._longest(model.registers)
        self.classes, self.by_name = getattr(model.head, "classes", 0), old.projection is None
        self.places = parts.width(model.registers.position) if old.position else 0
        for name in ("x_shift", "x_scale", "y_shift", "y_scale"):
            self.register_buffer(name, torch.tensor(arrays.get(name, float("scale" in name))))
        self.frequencies = linear(arrays["frequencies"]) if "frequencies" in arrays else None
        self.projection = linear(arrays["W_E"])
        self.learned = parameter(arrays, "W_pos")

    def forward(self, x: Tensor, y: Tensor, query: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        """The context's tokens, the queries', and the tokens' mask. `y` has an axis of outputs."""
        count, origin, m = mask.sum(-1, keepdim=True), self.x_shift, query.shape[-2]
        if self.center:
            origin = (x * mask[..., None]).sum(-2, keepdim=True) / count.clamp(min=1)[..., None]
        if self.longest is not None and count.max() > self.longest:
            raise ValueError(f"The model has room for only {self.longest} points.")
        x, query = (x - origin) / self.x_scale, (query - origin) / self.x_scale
        y, predicts = self._labels(y), torch.full_like(mask, self.tokens != "pairs")
        query_y = y.new_zeros((*query.shape[:-1], y.shape[-1]))
        if self.tokens == "shifted":
            at = positions(mask, m)
            before = (at[..., :, None] == at[..., None, : mask.shape[-1]] + 1) & mask[..., None, :]
            y, query_y = (before.to(y.dtype) @ y).split([mask.shape[-1], m], dim=-2)
        elif self.tokens == "alternate":
            x, y = (torch.stack(pair, dim=-2).flatten(-3, -2) for pair in ((x, 0 * x), (0 * y, y)))
            predicts = torch.stack([predicts, ~predicts], dim=-1).flatten(-2)
            mask = mask.repeat_interleave(2, dim=-1)
        index, after = positions(mask, m).split([mask.shape[-1], m], dim=-1)
        context = self._tokens(x, y, predicts, index, False)
        return context, self._tokens(query, query_y, after >= 0, after, True), mask

    def _labels(self, y: Tensor) -> Tensor:
        if not self.classes:
            return (y - self.y_shift) / self.y_scale
        hot = y[..., None, :] == torch.arange(self.classes, device=y.device)[:, None]
        if not hot.any(-2).all():
            raise ValueError(f"A label is not one of the classes 0 to {self.classes - 1}.")
        return hot.flatten(-2).to(y.dtype)

    def _tokens(self, x: Tensor, y: Tensor, predicts: Tensor, index: Tensor, query: bool) -> Tensor:
        one = torch.ones_like(y[..., :1])
        features = [x, y, one, one * predicts[..., None]]
        if self.frequencies is not None:
            features += [self.frequencies(x).sin(), self.frequencies(x).cos()]
        if self.by_name:
            features.append(x.square().sum(-1, keepdim=True))
        if self.position == "index":
            features.append(one * index[..., None])
        if self.position == "one_hot":
            hot = index[..., None] == torch.arange(self.places, device=x.device)
            features.append(one * hot * (not query or self.tokens != "pairs"))
        z = self.projection(torch.cat(features, dim=-1))
        if self.learned is None:
            return z
        return z + self.learned[index.clamp(max=len(self.learned) - 1)]

"""What the parts of the PyTorch module share."""

from collections.abc import Mapping
from typing import NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

Arrays: TypeAlias = Mapping[str, np.ndarray]


def linear(matrix: np.ndarray, bias: np.ndarray | None = None) -> nn.Linear:
    """z @ matrix + bias."""
    layer = nn.Linear(*matrix.shape, bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(torch.tensor(matrix.T).contiguous())
    if bias is not None:
        layer.bias = nn.Parameter(torch.tensor(bias))
    return layer


def parameter(arrays: Arrays, name: str) -> nn.Parameter | None:
    return nn.Parameter(torch.tensor(arrays[name])) if name in arrays else None


def under(arrays: Arrays, prefix: str) -> Arrays:
    start = f"{prefix}."
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}


def refuse(kind: str, part: object) -> NoReturn:
    name = getattr(part, "__name__", type(part).__name__).lstrip("_")
    raise ValueError(
        f"The {kind} {name} is JAX code, which cannot be carried over to PyTorch. Take the weights "
        "from export.dense, and write that part yourself."
    )


def positions(mask: Tensor, queries: int) -> Tensor:
    """Of the context's tokens, not counting padding, and then of the queries that follow it."""
    after = mask.sum(-1, keepdim=True).expand(*mask.shape[:-1], queries)
    return torch.cat([mask.cumsum(-1) - mask.long(), after], dim=-1)

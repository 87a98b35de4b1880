"""Taking a model out of icljax: as dense arrays, which also load back, or as a PyTorch module."""

from typing import TYPE_CHECKING

from icljax.export._dense import dense
from icljax.export._from_dense import from_dense
from icljax.model import Transformer

if TYPE_CHECKING:
    import torch

__all__ = ["dense", "from_dense", "to_torch"]


def to_torch(model: Transformer) -> "torch.nn.Module":
    """The model as a module of linear layers and norms, in its weights' dtype. It needs PyTorch.

    Call it as `module(x, y, query, mask=None)`, with the shapes of a `Prompt` and any batch axes in
    front. It returns a dict with the prediction's `mean`, and its `variance` and `logits` if it has
    them. Padding may hold anything, and a query that is not finite gets NaN and affects no other.
    No weight is shared, and there are no diagnostics. A part that exists only as JAX code, such as
    a layer, a kernel, a head or a function of your own, is refused by name.
    """
    try:
        from icljax.export._torch import Module
    except ImportError as error:
        raise ImportError(
            "This needs PyTorch: pip install '.[torch]' in icljax's clone."
        ) from error
    return Module(model)

"""A model's size, and its predictions on many prompts."""

import jax

from icljax.distributions import Prediction
from icljax.experiments._rows import Row, row
from icljax.model import Transformer, predict
from icljax.prompt import Prompt


def parameters(model: Transformer) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(model))


def size_row(model: Transformer, seconds: int) -> Row:
    return row({"parameters": parameters(model), "seconds": seconds})


@jax.jit
def predictions(model: Transformer, prompts: Prompt) -> Prediction:
    return jax.lax.map(lambda prompt: predict(model, prompt), prompts)

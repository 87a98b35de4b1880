"""What is tried on a few tasks before training starts."""

from icljax import _evaluate
from icljax._core.types import PyTree
from icljax.train._recipe import Recipe
from icljax.train._trainable import Trainable, select


def check(params: PyTree, recipe: Recipe, trainable: Trainable = None) -> None:
    """Refuses a run that would learn the wrong thing in silence. It works under jit too."""
    shortest, longest = recipe.context
    if recipe.curriculum is not None and recipe.curriculum.context is not None:
        shortest = min(shortest, 1)  # it shortens contexts, as a range does
    tasks = recipe.prior, (shortest, longest), recipe.queries
    losses = {"The loss": recipe.loss}
    _evaluate.check(recipe._model, params, *tasks, losses, select(params, trainable))

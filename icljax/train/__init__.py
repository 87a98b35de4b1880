"""The pieces of `icljax.pretrain`, for a training loop of your own."""

from icljax.train._checkpoint import load_checkpoint
from icljax.train._curriculum import Curriculum
from icljax.train._driver import NonFiniteLoss, Run
from icljax.train._gradient import value_and_grad
from icljax.train._optimizer import muon, relative_adam
from icljax.train._recipe import Recipe
from icljax.train._step import Info, State, start, step
from icljax.train._table import Table
from icljax.train._trainable import weight_names

__all__ = [
    "Curriculum",
    "Info",
    "NonFiniteLoss",
    "Recipe",
    "Run",
    "State",
    "Table",
    "load_checkpoint",
    "muon",
    "relative_adam",
    "start",
    "step",
    "value_and_grad",
    "weight_names",
]

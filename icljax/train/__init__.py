"""The pieces of `icljax.pretrain`, for a training loop of your own."""

from icljax._core.cores import use_all_cores
from icljax._evaluate import Table
from icljax.train._batches import Stream
from icljax.train._checkpoint._files import saved
from icljax.train._checkpoint._fingerprint import changed_settings
from icljax.train._checkpoint._folder import load_checkpoint
from icljax.train._checkpoint._stored import Damaged
from icljax.train._curriculum import Curriculum
from icljax.train._driver import NonFiniteLoss, Run
from icljax.train._gradient import value_and_grad
from icljax.train._optimizer import layerwise, muon, relative_adam, schedule
from icljax.train._pretrain import pretrain
from icljax.train._recipe import Recipe
from icljax.train._report import with_nulls
from icljax.train._step import Info, State, start, step
from icljax.train._trainable import Trainable, partition, select, weight_names

__all__ = [
    "Curriculum",
    "Info",
    "NonFiniteLoss",
    "Recipe",
    "Run",
    "State",
    "Stream",
    "Table",
    "load_checkpoint",
    "muon",
    "partition",
    "relative_adam",
    "start",
    "step",
    "value_and_grad",
    "weight_names",
]

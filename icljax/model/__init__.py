"""The parts of a transformer, for writing a construction of your own."""

from icljax.model._embedding import Embedding
from icljax.model._inspect import Trace, trace, untie
from icljax.model._layers import Attention, Block, FeedForward, Loop, Norm, Skip
from icljax.model._maps import Map, PerLayer, Tied, concat
from icljax.model._predict import predict
from icljax.model._registers import Registers
from icljax.model._transformer import Transformer

__all__ = [
    "Attention",
    "Block",
    "Embedding",
    "FeedForward",
    "Loop",
    "Map",
    "Norm",
    "PerLayer",
    "Registers",
    "Skip",
    "Tied",
    "Trace",
    "Transformer",
    "concat",
    "predict",
    "trace",
    "untie",
]

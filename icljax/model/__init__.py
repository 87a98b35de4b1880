"""The parts of a transformer, for writing a construction of your own."""

from icljax.model._embedding import Embedding
from icljax.model._init import init
from icljax.model._inspect import Trace, trace, untie
from icljax.model._layers import Attention, Block, FeedForward, Loop, Norm, Skip
from icljax.model._maps import Map, PerLayer, Tied, concat
from icljax.model._predict import predict
from icljax.model._registers import Registers
from icljax.model._reuse import Encoded, encode, predict_prefixes
from icljax.model._transformer import Transformer

__all__ = [
    "Attention",
    "Block",
    "Embedding",
    "Encoded",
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
    "encode",
    "init",
    "predict",
    "predict_prefixes",
    "trace",
    "untie",
]

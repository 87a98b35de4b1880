"""The parts of a transformer, for writing a construction of your own."""

from icljax.model._embedding import Embedding
from icljax.model._functions import as_pytree, call
from icljax.model._init import init
from icljax.model._inspect import Trace, query_streams, read_layers, trace, untie
from icljax.model._layers import Attention, Block, FeedForward, Loop, Norm, Skip
from icljax.model._maps import (
    Concat,
    Fixed,
    Map,
    Mixed,
    PerLayer,
    Reference,
    Scaled,
    Slot,
    Sum,
    Tied,
    concat,
    width,
)
from icljax.model._predict import predict
from icljax.model._registers import Registers
from icljax.model._reuse import Encoded, encode, is_causal, predict_prefixes
from icljax.model._run._block import Rows
from icljax.model._run._cpu_columns import transposes, with_transposes
from icljax.model._run._dataflow import Live
from icljax.model._target import Target
from icljax.model._transformer import Transformer, bind, layer, stacks, substitute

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

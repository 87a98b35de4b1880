"""The parts of a transformer, for writing a construction of your own."""

from icljax.model import _rolled as rolling
from icljax.model._arithmetic import fusing
from icljax.model._edit import Edit, Stream, fitting
from icljax.model._embedding import Embedding
from icljax.model._functions import as_pytree, call
from icljax.model._implicit import ImplicitLoop, Rows, Run
from icljax.model._init import init
from icljax.model._inspect import Trace, query_streams, read_layers, trace, untie
from icljax.model._layers import Attention, Block, FeedForward, Loop, Norm, Part, Skip
from icljax.model._learnable import learnable
from icljax.model._maps import Map, PerLayer, State, Tied, concat, width
from icljax.model._networks import Network, as_network, function_of, is_plain, module_of
from icljax.model._padding import check_padding
from icljax.model._predict import predict
from icljax.model._registers import Registers
from icljax.model._reuse import Encoded, encode, is_causal, predict_prefixes
from icljax.model._run import hoisted, with_hoisted
from icljax.model._sharded import gather
from icljax.model._summary import summary
from icljax.model._target import Target
from icljax.model._transformer import PRECISIONS, Transformer, bind, distinct_blocks, layers
from icljax.model._validate import validate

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
    "Target",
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

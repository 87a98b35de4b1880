"""The parts of a transformer, for writing a construction or a layer of your own."""

from icljax.model._arithmetic import fusing
from icljax.model._depths import predict_depths
from icljax.model._edit import Edit, Stream, fitting
from icljax.model._embedding import Embedding
from icljax.model._encode import Encoded, encode
from icljax.model._functions import as_pytree, call, takes_prefixes
from icljax.model._generate import generate
from icljax.model._init import init
from icljax.model._layers import (
    Attention,
    Block,
    DeltaAttention,
    FeedForward,
    Gate,
    GatedLinearAttention,
    ImplicitLoop,
    InducingFeatures,
    Layer,
    Loop,
    Norm,
    Part,
    Recurrent,
    RelativeAttention,
    RidgeAttention,
    RotaryAttention,
    RunParts,
    Sides,
    Skip,
)
from icljax.model._maps import Map, PerLayer, State, Tied, concat, width
from icljax.model._networks import Network, as_network, function_of, is_plain, module_of
from icljax.model._optimise import loops as rolling
from icljax.model._optimise.columns import transposes, with_transposes
from icljax.model._past import is_causal
from icljax.model._plant import plant
from icljax.model._predict import predict
from icljax.model._prefixes import predict_along, predict_prefixes
from icljax.model._prepare import check_length, check_shapes
from icljax.model._registers import Registers
from icljax.model._sharded import gather
from icljax.model._summary import summary
from icljax.model._target import Target, between_numbers
from icljax.model._tokens import Tokens
from icljax.model._trace import Trace, query_streams, read_layers, trace
from icljax.model._transformer import PRECISIONS, Transformer, bind, distinct_blocks, layers
from icljax.model._trials import check_padding, check_prefixes
from icljax.model._untie import bound, dense_form, dtype_of, embedding_matrix, learnable, untie
from icljax.model._validate import validate
from icljax.model._view import View

__all__ = [
    "Attention",
    "Block",
    "DeltaAttention",
    "Embedding",
    "Encoded",
    "FeedForward",
    "Gate",
    "GatedLinearAttention",
    "InducingFeatures",
    "Layer",
    "Loop",
    "Map",
    "Norm",
    "PerLayer",
    "Recurrent",
    "Registers",
    "RidgeAttention",
    "Skip",
    "Target",
    "Tied",
    "Tokens",
    "Trace",
    "Transformer",
    "View",
    "concat",
    "encode",
    "init",
    "predict",
    "predict_prefixes",
    "trace",
    "untie",
]

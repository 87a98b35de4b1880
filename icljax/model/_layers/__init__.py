"""The layers, and the blocks and loops that arrange them."""

from icljax.model._layers.attention import Attention, Memory
from icljax.model._layers.base import Layer
from icljax.model._layers.block import Block, ImplicitLoop, Loop, Norm, Part, RunParts, Sides
from icljax.model._layers.feed_forward import ELEMENTWISE, FeedForward, Skip
from icljax.model._layers.inducing import InducingFeatures
from icljax.model._layers.positional import RelativeAttention, RotaryAttention
from icljax.model._layers.recurrent import Recurrent
from icljax.model._layers.solving import DeltaAttention, Gate, GatedLinearAttention, RidgeAttention

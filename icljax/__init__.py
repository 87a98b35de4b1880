"""Transformers that run statistical algorithms in context, as literal JAX weights."""

from icljax import attention, construct, heads, kernels, model, priors, reference, train
from icljax.distributions import Binned, Diagnostics, Gaussian, Point
from icljax.model import (
    Registers,
    Transformer,
    encode,
    init,
    predict,
    predict_prefixes,
    trace,
    untie,
)
from icljax.prompt import Prompt, Task
from icljax.storage import load, save
from icljax.train._devices import use_all_cores
from icljax.train._evaluate import evaluate
from icljax.train._pretrain import pretrain

__all__ = [
    "Binned",
    "Diagnostics",
    "Gaussian",
    "Point",
    "Prompt",
    "Registers",
    "Task",
    "Transformer",
    "attention",
    "construct",
    "encode",
    "evaluate",
    "heads",
    "init",
    "kernels",
    "load",
    "model",
    "predict",
    "predict_prefixes",
    "pretrain",
    "priors",
    "reference",
    "save",
    "trace",
    "train",
    "untie",
    "use_all_cores",
]

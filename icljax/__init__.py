"""Transformers that run statistical algorithms in context, as literal JAX weights."""

from icljax import (
    analysis,
    attention,
    construct,
    export,
    heads,
    intervene,
    kernels,
    model,
    plot,
    priors,
    reference,
    symbols,
    train,
)
from icljax._core.pytree import static
from icljax._evaluate import evaluate
from icljax.distributions import (
    Binned,
    Categorical,
    Diagnostics,
    Gaussian,
    GaussianMixture,
    JointGaussian,
    Point,
    Prediction,
)
from icljax.model import (
    Registers,
    Transformer,
    encode,
    generate,
    init,
    predict,
    predict_prefixes,
    summary,
    trace,
    untie,
)
from icljax.prompt import Prompt, Task
from icljax.storage import load, pretrained, save
from icljax.train import pretrain, use_all_cores

__version__ = "0.1.0"
__all__ = [
    "Binned",
    "Categorical",
    "Diagnostics",
    "Gaussian",
    "GaussianMixture",
    "JointGaussian",
    "Point",
    "Prediction",
    "Prompt",
    "Registers",
    "Task",
    "Transformer",
    "analysis",
    "attention",
    "construct",
    "encode",
    "evaluate",
    "export",
    "generate",
    "heads",
    "init",
    "intervene",
    "kernels",
    "load",
    "model",
    "plot",
    "predict",
    "predict_prefixes",
    "pretrain",
    "pretrained",
    "priors",
    "reference",
    "save",
    "static",
    "summary",
    "symbols",
    "trace",
    "train",
    "untie",
    "use_all_cores",
]

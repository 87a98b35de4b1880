"""How quickly the constructed classifier converges, against what its condition number predicts."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from icljax import construct, kernels, priors, reference
from icljax.experiments._figures import panels, plot
from icljax.experiments._report import Report, Settings, distinct, where
from icljax.experiments._tasks import each, predictions, sample


class Config(Settings):
    """`turns` are depths, in units of the root of the condition number."""

    tasks: int
    context: int
    ridges: tuple[float, ...]
    classes: tuple[int, ...] = (2, 3)
    turns: tuple[int, ...] = (2, 4, 8, 12, 16, 20)
    dim: int = 4


PRESETS = {
    "smoke": Config(8, 32, (0.01,), (2,), (8, 20)),
    "cpu": Config(64, 128, (1e-2, 1e-3, 1e-4)),
    "paper": Config(1024, 512, (1e-2, 1e-3, 1e-4, 1e-5), (2, 3, 10)),
}


def run(key: Array, config: Config, report: Report) -> None:
    with jax.enable_x64(True):
        for classes, ridge in itertools.product(config.classes, config.ridges):
            _curve(key, config, report, classes, ridge)


def _curve(key: Array, config: Config, report: Report, classes: int, ridge: float) -> None:
    kernel, labels = kernels.RBF(), {"classes": classes, "ridge": ridge}
    prior = priors.Linked(priors.GP(kernels.RBF(1.0, 3.0), 0.0, config.dim), classes)
    prompts = sample(prior, jax.random.split(key, config.tasks), config.context).prompt
    exact = each(lambda prompt: reference.logistic(kernel, ridge, prompt, classes), prompts)
    condition = 1 + 1 / (4 if classes == 2 else 2) / ridge
    depths, logs = [round(t * math.sqrt(condition)) for t in config.turns], []
    for depth in depths:
        out = predictions(construct.logistic(kernel, ridge, config.dim, depth, classes), prompts)
        error = jnp.abs(out.probabilities - exact.probabilities).max((1, 2))
        bound = out.diagnostics.error_bound.max(1)
        report.add("errors", labels | {"depth": depth}, {"error": error, "bound": bound})
        logs.append(np.log(error))
    late = slice(len(depths) // 2 - 1, None)
    slopes = np.polyfit(depths[late], logs[late], 1)[0]
    labels |= {"condition": round(condition), "predicted": -math.log1p(-(condition**-0.5))}
    needed = construct.logistic_depth(kernel, ridge, config.dim, 1e-5, classes)
    report.add("rates", labels | {"depth": needed}, {"rate": -slopes})


def draw(tables: dict, figure: Figure) -> None:
    for axes, classes in panels(figure, distinct(tables["errors"], "classes"), sharey=False):
        plot(axes, where(tables["errors"], classes=classes), "depth", "error", "ridge")
        axes.set(xscale="linear", ylabel="largest error in a probability")
        axes.set_title(f"{classes} classes")

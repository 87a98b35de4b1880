"""What the `type` of a table in a config may name, and how the table is built.

Each type is a class or a function, and the table's other keys are its arguments.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import optax
from jaxtyping import PRNGKeyArray

import icljax as icl
from icljax._core import checks
from icljax._core.paths import as_path
from icljax._core.types import Json
from icljax.train import layerwise, schedule


def build(name: str, value: Json, **context: object) -> Any:  # noqa: ANN401
    """Builds the value of the key `name`. A function also gets the `context` that it names."""
    if isinstance(value, list):
        return [build(name, item, **context) for item in value]
    if not isinstance(value, dict):
        return value
    function = TYPES[name][value["type"]]
    given = {key: build(key, item, **context) for key, item in value.items() if key != "type"}
    wanted = context.keys() & inspect.signature(function).parameters
    return function(**given, **{key: context[key] for key in wanted})


def model_file(folder: Path, path: str) -> Path:
    """A relative path starts at the config's folder."""
    return as_path(path) if "://" in path else folder / Path(path.replace("\\", "/")).expanduser()


def _load(folder: Path, path: str) -> icl.Transformer:
    return icl.load(model_file(folder, path))


def _finite(kind: Callable, prior: icl.priors.Prior, size: int, seed: int = 0) -> icl.priors.Prior:
    return kind(key=jax.random.key(seed), prior=prior, size=size)


def _bins(
    head_key: PRNGKeyArray,
    run_prior: icl.priors.Prior,
    bins: int | None = None,
    edges: list[float] | None = None,
    tails: bool = True,
) -> icl.heads.Bins:
    if bins is not None and edges is None:
        return icl.heads.Bins.from_prior(head_key, run_prior, bins, tails=tails)
    if edges is not None and bins is None:
        return icl.heads.Bins(edges, tails=tails)  # type: ignore[arg-type]
    raise ValueError("A Bins head takes either bins or edges.")


def _optimizer(
    make: Callable,
    run_steps: int,
    learning_rate: float,
    weight_decay: float = 0.0,
    clip: float | None = None,
    steps: int | None = None,
) -> optax.GradientTransformation:
    if steps is not None and steps < run_steps:
        raise ValueError(f"The schedule would reach 0 before the run's {run_steps} steps end.")
    checks.nonnegative("weight_decay", weight_decay)
    optimizer = make(run_steps if steps is None else steps, learning_rate, weight_decay)
    if clip is not None:
        checks.positive("clip", clip)
        optimizer = optax.chain(optax.clip_by_global_norm(clip), optimizer)
    return layerwise(optimizer)


def _adamw(steps: int, learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
    return optax.adamw(schedule(steps, learning_rate), weight_decay=weight_decay)


def _from(module: ModuleType, *names: str) -> dict[str, Callable]:
    return {name: getattr(module, name) for name in names}


_KERNELS = _from(icl.kernels, "RBF", "Matern", "RationalQuadratic", "Periodic", "Linear")
_KERNELS |= _from(icl.kernels, "Constant", "Sum", "Product")
_PRIORS: dict[str, Callable] = {
    **_from(icl.priors, "GP", "Linear", "SparseLinear", "ReLUNetwork", "DecisionTree"),
    **_from(icl.priors, "Fourier", "Holder", "Besov", "MultiIndex"),
    **_from(icl.priors, "Logistic", "Linked", "Cut", "Tabular", "Mixture"),
    **_from(icl.priors, "Markov", "LinearSystem", "RandomSystems", "RewardProcess"),
    **_from(icl.priors, "Drift", "Recall", "Poisson"),
    "Pool": functools.partial(_finite, icl.priors.Pool),
    "FixedPrompts": functools.partial(_finite, icl.priors.FixedPrompts),
}
_MODELS = _from(icl.construct, "gp", "least_squares", "logistic")
_MODELS |= _from(icl.construct, "markov", "autoregression", "temporal_difference")
_MODELS |= _from(icl.construct, "online_sgd", "online_ridge")
# The types that a table may have, by the key under which it stands.
TYPES: dict[str, dict[str, Callable]] = {
    **dict.fromkeys(("kernel", "first", "second"), _KERNELS),
    **dict.fromkeys(("prior", "priors"), _PRIORS),
    "link": _from(icl.priors, "Besov"),
    "inputs": _from(icl.priors, "Normal", "Uniform", "Ball"),
    "head": _from(icl.heads, "Point", "Gaussian", "Categorical") | {"Bins": _bins},
    "model": {"init": icl.init, **_MODELS, "load": _load},
    "optimizer": {
        "muon": functools.partial(_optimizer, icl.train.muon, learning_rate=6e-3),
        "adamw": functools.partial(_optimizer, _adamw),
    },
}

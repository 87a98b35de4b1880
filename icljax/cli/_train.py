"""`icljax train`: builds the objects that a config names, and runs `pretrain`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
from jaxtyping import PRNGKeyArray

import icljax as icl
from icljax._core import checks
from icljax._core.limits import check_count
from icljax._core.paths import as_path
from icljax._core.pytree import leaf_name
from icljax._evaluate import sizes
from icljax.cli import _finished, _schema
from icljax.priors import context_range, population
from icljax.train import layerwise, schedule

if TYPE_CHECKING:
    import optax

# The largest value of each size under [prior] and [model]. `pretrain` checks its own.
_LIMITS = {name: (10**6, name) for name in ("heads", "bins", "terms", "octaves", "levels")} | {
    "dim": (10**6, "dimensions"),
    "classes": (10**5, "classes"),
    "relus": (10**6, "units"),
    "depth": (10**6, "layers"),
    "width": (10**5, "units"),
    "hidden": (10**6, "units"),
    "fourier_features": (10**6, "features"),
    "size": (2**31 - 1, "draws"),
    "max_context": (2**31 - 1, "points"),
}


def run(path: Path, out: Path) -> None:
    config = _schema.read(path)
    if config.get("float64"):
        jax.config.update("jax_enable_x64", True)
    if not 0 <= (seed := config.get("seed", 0)) < 2**32:
        raise ValueError(f"seed must lie between 0 and 2³² − 1; got {seed}.")
    settings = config["train"]
    shard = settings.get("shard", False)
    model_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    with _section("prior", config):
        prior = _prior(config["prior"])
    with _section("model", config):
        model = _model(model_key, config["model"], prior, path.parent, shard)
        model = jax.block_until_ready(model)
    steps = sizes.count("steps", settings["steps"], 0)
    with _section("optimizer", config):
        optimizer = _optimizer(config.get("optimizer"), steps)
    with _section("curriculum", config):
        curriculum = (
            icl.train.Curriculum(**config["curriculum"]) if "curriculum" in config else None
        )
    job = _finished.describe(config, _source(config["model"], path.parent), out)
    replacing = _finished.protect(out, job)
    trained = icl.pretrain(
        train_key,
        model,
        prior,
        optimizer=optimizer,
        curriculum=curriculum,
        checkpoint_dir=out / _finished.CHECKPOINTS,
        log=out / _finished.LOG,
        **settings,
    ).model
    if first := jax.process_index() == 0:
        _finished.finish(out, job, trained, replacing)
        print(f"Saved {out / _finished.MODEL}. On fresh tasks, mean ± standard error:")
    shapes = {name: settings[name] for name in ("context", "queries") if name in settings}
    if "context" in shapes:
        shapes["context"] = context_range(shapes["context"])
    tasks, where = settings.get("evaluate_tasks", 256), {"devices": jax.devices(), "shard": shard}
    scores = icl.evaluate(test_key, trained, population(prior), tasks, **shapes, **where)
    for name, estimate in scores.items() if first else ():
        print(f"  {name:14} {estimate}")


@contextlib.contextmanager
def _section(name: str, config: dict) -> Iterator[None]:
    """Checks a table's sizes, and says of any error that it arose there."""
    leaves = jax.tree.leaves_with_path(config.get(name))
    counts = {leaf_name(path): v for path, v in leaves if leaf_name(path[-1:]) in _LIMITS}
    try:
        for key, value in counts.items():
            most, unit = _LIMITS[key.split(".")[-1]]
            check_count(f"{key}={value}", value, unit, most, "Lower it.")
        yield
    except ValueError as error:
        raise ValueError(f"In [{name}]: {error}") from error
    except Exception as error:
        error.add_note(f"In [{name}]{''.join(f', {k}={v}' for k, v in counts.items())}:")
        raise


def _call(module: ModuleType, table: dict) -> Any:  # noqa: ANN401
    """Calls what the table's type names, after building the tables inside it."""
    arguments = {name: value for name, value in table.items() if name != "type"}
    for name in arguments.keys() & {"kernel", "first", "second", "inputs"}:
        arguments[name] = _call(icl.priors if name == "inputs" else icl.kernels, arguments[name])
    return getattr(module, table["type"])(**arguments)


def _prior(table: dict) -> icl.priors.Prior:
    table = dict(table)
    if "priors" in table:
        table["priors"] = [_prior(part) for part in table["priors"]]
    if isinstance(table.get("link"), dict):
        table["link"] = _prior(table["link"])
    if "prior" in table:
        table["prior"] = _prior(table["prior"])
    if "size" in table:
        table["key"] = jax.random.key(table.pop("seed", 0))
    return _call(icl.priors, table)


def _source(table: dict, folder: Path) -> Path | None:
    """The file that a [model] table loads."""
    if table["type"] != "load":
        return None
    if "://" in table["path"]:
        return as_path(table["path"])
    return folder / Path(table["path"].replace("\\", "/")).expanduser()


def _model(
    key: PRNGKeyArray, table: dict, prior: icl.priors.Prior, folder: Path, shard: bool
) -> icl.Transformer:
    if source := _source(table, folder):
        return icl.load(source)
    if table["type"] != "init":
        return _call(icl.construct, table)
    key, head_key = jax.random.split(key)
    head = table.get("head", {"type": "Point"})
    if head["type"] == "Bins" and ("bins" in head) == ("edges" in head):
        raise ValueError("A Bins head takes either bins or edges.")
    if "bins" in head:
        head = icl.heads.Bins.from_prior(
            head_key, prior, head["bins"], tails=head.get("tails", True)
        )
    else:
        head = _call(icl.heads, head)
    return _call(
        icl, table | {"key": key, "head": head, "devices": jax.devices() if shard else None}
    )


def _optimizer(table: dict | None, steps: int) -> "optax.GradientTransformation | None":
    import optax

    if table is None:
        return None
    if table.get("steps", steps) < steps:
        raise ValueError(f"The schedule would reach 0 before the run's {steps} steps end.")
    decay, steps = table.get("weight_decay", 0.0), table.get("steps", steps)
    checks.nonnegative("weight_decay", decay)
    if table["type"] == "muon":
        rate = {name: table[name] for name in table.keys() & {"learning_rate"}}
        optimizer = icl.train.muon(steps, weight_decay=decay, **rate)
    else:
        optimizer = optax.adamw(schedule(steps, table["learning_rate"]), weight_decay=decay)
    if "clip" not in table:
        return layerwise(optimizer)
    checks.positive("clip", table["clip"])
    return layerwise(optax.chain(optax.clip_by_global_norm(table["clip"]), optimizer))

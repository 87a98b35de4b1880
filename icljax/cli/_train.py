"""`icljax train`: builds the objects that a config names, and runs `pretrain`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax

import icljax as icl
from icljax._core.limits import check_count
from icljax._core.pytree import leaf_name
from icljax._evaluate import sizes
from icljax.cli import _finished, _parts, _schema
from icljax.priors import context_range, population

# The largest value of each size under [prior] and [model]. `pretrain` checks its own.
_LIMITS = {name: (10**6, name) for name in ("heads", "bins", "terms", "octaves", "levels")} | {
    "dim": (10**6, "dimensions"),
    "classes": (10**5, "classes"),
    "symbols": (10**6, "symbols"),
    "keys": (10**6, "keys"),
    "outputs": (10**5, "outputs"),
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
    model_key, head_key = jax.random.split(model_key)
    steps = sizes.count("steps", settings["steps"], 0)
    with _section("prior", config):
        prior = _parts.build("prior", config["prior"])
    with _section("model", config):
        model = _parts.build(
            "model",
            config["model"],
            key=model_key,
            head_key=head_key,
            run_prior=prior,
            folder=path.parent,
            devices=jax.devices() if shard else None,
        )
        jax.block_until_ready(model)
    with _section("optimizer", config):
        optimizer = _parts.build("optimizer", config.get("optimizer"), run_steps=steps)
    with _section("curriculum", config):
        curriculum = config.get("curriculum") and icl.train.Curriculum(**config["curriculum"])
    job = _finished.describe(config, path.parent, out)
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
    tasks = settings.get("evaluate_tasks", 256)
    where: dict = {"devices": jax.devices(), "shard": shard} if jax.device_count() > 1 else {}
    scores = icl.evaluate(test_key, trained, population(prior), tasks, **shapes, **where)
    for name, estimate in scores.items() if first else ():
        print(f"  {name:17} {estimate}")


@contextlib.contextmanager
def _section(name: str, config: dict) -> Iterator[None]:
    """Checks the sizes in a table, and adds the table's name to any error in the block."""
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

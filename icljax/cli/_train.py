"""`icljax train`: builds the objects that a config names, and runs `pretrain`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

import icljax as icl
from icljax import _checks
from icljax.cli import _schema
from icljax.priors._combine import population
from icljax.priors._draw import context_range
from icljax.train._optimizer import schedule


def run(path: Path, out: Path | None) -> None:
    config = _schema.read(path)
    if config.get("float64"):
        jax.config.update("jax_enable_x64", True)
    if not 0 <= (seed := config.get("seed", 0)) < 2**32:
        raise ValueError(f"seed must lie between 0 and 2³² − 1; got {seed}.")
    out, settings = out or Path("runs", path.stem), config["train"]
    model_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    with _section("prior"):
        prior = _prior(config["prior"])
    with _section("model"):
        model = _model(model_key, config["model"], prior, path.parent)
    with _section("optimizer"):
        optimizer = _optimizer(config.get("optimizer"), settings["steps"])
    with _section("curriculum"):
        curriculum = (
            icl.train.Curriculum(**config["curriculum"]) if "curriculum" in config else None
        )
    trained = icl.pretrain(
        train_key,
        model,
        prior,
        optimizer=optimizer,
        curriculum=curriculum,
        checkpoint_dir=out / "checkpoints",
        log=out / "metrics.jsonl",
        **settings,
    ).model
    if jax.process_index() == 0:
        icl.save(out / "model.safetensors", trained)
        print(f"Saved {out / 'model.safetensors'}. On fresh tasks, mean ± standard error:")
        sizes = {name: settings[name] for name in ("context", "queries") if name in settings}
        if "context" in sizes:
            sizes["context"] = context_range(sizes["context"])
        tasks = settings.get("evaluate_tasks", 256)
        for name, estimate in icl.evaluate(
            test_key, trained, population(prior), tasks, **sizes
        ).items():
            print(f"  {name:14} {estimate}")


@contextlib.contextmanager
def _section(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In [{name}]: {error}") from None


def _call(module: Any, table: dict) -> Any:
    """Calls what the table's type names, after building the tables inside it."""
    arguments = {name: value for name, value in table.items() if name != "type"}
    for name in arguments.keys() & {"kernel", "first", "second", "inputs"}:
        arguments[name] = _call(icl.priors if name == "inputs" else icl.kernels, arguments[name])
    return getattr(module, table["type"])(**arguments)


def _prior(table: dict) -> icl.priors.Prior:
    table = dict(table)
    if "priors" in table:
        table["priors"] = [_prior(part) for part in table["priors"]]
    if "link" in table:
        table["link"] = _prior(table["link"])
    if "prior" in table:
        table |= {"prior": _prior(table["prior"]), "key": jax.random.key(table.pop("seed", 0))}
    return _call(icl.priors, table)


def _model(key: PRNGKeyArray, table: dict, prior: icl.priors.Prior, folder: Path) -> Any:
    if table["type"] == "load":
        return icl.load(folder / Path(table["path"].replace("\\", "/")).expanduser())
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
    return _call(icl, table | {"key": key, "head": head})


def _optimizer(table: dict | None, steps: int) -> Any:
    import optax

    if table is None:
        return None
    if table.get("steps", steps) < steps:
        raise ValueError(f"The schedule would reach 0 before the run's {steps} steps end.")
    decay, steps = table.get("weight_decay", 0.0), table.get("steps", steps)
    _checks.nonnegative("weight_decay", decay)
    if table["type"] == "muon":
        rate = {name: table[name] for name in table.keys() & {"learning_rate"}}
        optimizer = icl.train.muon(steps, weight_decay=decay, **rate)
    else:
        optimizer = optax.adamw(schedule(steps, table["learning_rate"]), weight_decay=decay)
    if "clip" not in table:
        return optimizer
    _checks.positive("clip", table["clip"])
    return optax.chain(optax.clip_by_global_norm(table["clip"]), optimizer)

"""Running an experiment, and recording everything needed to repeat it."""

import dataclasses
import importlib
import json
import time
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import jax

from icljax import __version__
from icljax._core import checks, outputs
from icljax._core.machine import machine
from icljax._core.paths import write_atomically
from icljax.experiments._report import Report
from icljax.train import with_nulls

NAMES = (
    "ppd-depth",
    "ppd-spectrum",
    "ppd-context",
    "ppd-mixture",
    "ppd-outside",
    "ppd-sacramento",
    "locpol-construction",
    "locpol-rate",
    "locpol-pretrain",
    "adapt-smoothness",
    "adapt-dimension",
    "adapt-shift",
    "adapt-capacity",
    "adapt-single-index",
    "symbols-certificates",
    "symbols-geometry",
    "symbols-abstraction",
    "symbols-multipliers",
    "symbols-majority",
    "classes-depth",
    "classes-tables",
    "classes-laplace",
    "linear-gd",
    "linear-diversity",
    "linear-planted",
    "sequences-dynamics",
    "sequences-markov",
    "sequences-layers",
    "tables-raw",
)
# What an experiment writes besides result.json, its own figure and checkpoints.
_MORE_FILES = {
    "ppd-context": ["gp-d16.safetensors"],
    "ppd-mixture": ["model.safetensors"],
    "ppd-sacramento": ["maps.png"],
    "locpol-pretrain": ["noisy-labels.safetensors", "fourier-d3.safetensors"],
    "adapt-smoothness": ["besov-d1.safetensors"],
    "adapt-dimension": ["model.safetensors"],
    "adapt-single-index": ["model.safetensors"],
    "classes-tables": ["reliability.png"],
}
PRESETS = ("smoke", "cpu", "paper")
FORMAT, VERSION, SEED = "icljax-result", 1, 2026


def module(name: str) -> ModuleType:
    checks.one_of("The experiment", name, NAMES)
    paper, _, claim = name.partition("-")
    return importlib.import_module(f"{__package__}._{paper}._{claim.replace('-', '_')}")


def reproduce(name: str, preset: str, out: Path, seed: int) -> None:
    """Writes result.json, and then a figure of it."""
    if not -(2**63) <= seed < 2**63:
        raise ValueError(f"The seed must fit in 64 bits; got {seed}.")
    if other := _other_job(out, {"name": name, "preset": preset, "seed": seed}):
        raise ValueError(f"{out} holds {other}. Choose another --out, or move that folder away.")
    files = ["result.json", f"{name}.png", *_MORE_FILES.get(name, [])]
    with outputs.writing(out, files, trusted=(out / "result.json").exists()):
        _run(name, preset, out, seed)
    print(f"Saved {out / 'result.json'} and its figures.")


def _run(name: str, preset: str, out: Path, seed: int) -> None:
    from matplotlib.figure import Figure

    experiment, start = module(name), time.monotonic()
    config, report = experiment.PRESETS[preset], Report(out)
    experiment.run(jax.random.key(seed), config, report)
    result = {
        "format": FORMAT,
        "version": VERSION,
        "name": name,
        "preset": preset,
        "seed": seed,
        "config": dataclasses.asdict(config),
        "versions": {"icljax": __version__} | {name: version(name) for name in ("jax", "optax")},
        "hardware": machine(),
        "seconds": round(time.monotonic() - start),
        "tables": with_nulls(dict(report.tables)),
    }
    write_atomically(out / "result.json", (json.dumps(result, indent=1) + "\n").encode())
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    experiment.draw(report.tables, figure)
    figure.savefig(out / f"{name}.png", dpi=100)


def _other_job(out: Path, job: dict) -> str | None:
    """Describes the results in a folder that this job would overwrite, unless they are its own."""
    if not (path := out / "result.json").exists():
        trained = (out / "metrics.jsonl").exists() or (out / "icljax-job.json").exists()
        return "the results of icljax train" if trained else None
    try:
        result = json.loads(path.read_bytes())
        changes = [f"{k} was {result[k]} and is now {v}" for k, v in job.items() if result[k] != v]
    except (ValueError, LookupError, TypeError, IsADirectoryError):
        return "a result.json that is damaged, or that icljax did not write"
    return f"the result of a different job: {'; '.join(changes)}" if changes else None

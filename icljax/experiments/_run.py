"""Running an experiment, and recording everything needed to repeat it."""

import dataclasses
import importlib
import json
import time
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import jax

from icljax import _checks
from icljax._machine import machine
from icljax.storage import write_atomically
from icljax.train._report import with_nulls

NAMES = (
    "ppd-depth",
    "ppd-spectrum",
    "ppd-context",
    "ppd-mixture",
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
    "linear-gd",
)
PRESETS = ("smoke", "cpu", "paper")
FORMAT, VERSION, SEED = "icljax-result", 1, 2026


def module(name: str) -> ModuleType:
    _checks.one_of("The experiment", name, NAMES)
    return importlib.import_module(f"{__package__}._{name.replace('-', '_')}")


def reproduce(name: str, preset: str, out: Path, seed: int) -> None:
    """Writes result.json, and then a figure of it."""
    from matplotlib.figure import Figure

    experiment, start = module(name), time.monotonic()
    config = experiment.PRESETS[preset]
    out.mkdir(parents=True, exist_ok=True)
    tables = experiment.run(jax.random.key(seed), config, out)
    result = {
        "format": FORMAT,
        "version": VERSION,
        "name": name,
        "preset": preset,
        "seed": seed,
        "config": dataclasses.asdict(config),
        "versions": {package: version(package) for package in ("icljax", "jax", "optax")},
        "hardware": machine(),
        "seconds": round(time.monotonic() - start),
        "tables": with_nulls(tables),
    }
    write_atomically(out / "result.json", (json.dumps(result, indent=1) + "\n").encode())
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    experiment.draw(tables, figure)
    figure.savefig(out / f"{name}.png", dpi=100)
    print(f"Saved {out / 'result.json'} and its figures.")

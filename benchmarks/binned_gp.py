"""Trains examples/binned-gp.toml from the command line, and compares it with the exact GP."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import _measure
import jax

import icljax as icl

CONFIG = Path(__file__).parents[1] / "examples" / "binned-gp.toml"
TASKS = 4096


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "icljax", "train", CONFIG, "--out", out], check=True)
        minutes = (time.perf_counter() - start) / 60
        icl.use_all_cores()
        model = icl.load(Path(out, "model.safetensors"))
    prior, gaps = icl.priors.GP(icl.kernels.RBF(0.8), 0.2, 2), {}
    for context in ((8, 64), 8, 64):
        ours, exact = (
            icl.evaluate(jax.random.key(2024), m, prior, TASKS, context)["log_loss"]
            for m in (model, prior.posterior)
        )
        gaps[str(context)] = str(ours - exact)
    _measure.report("binned_gp", {"minutes": round(minutes, 1), "log_loss_above_exact": gaps})


if __name__ == "__main__":
    main()

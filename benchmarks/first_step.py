"""The wait for a first training step, beside an earlier release, and the use of a CPU's cores.

Each figure comes from a fresh process with no cache. Name one of `PARTS` to run only that.
"""

import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import jax

import icljax as icl

RELEASE, ROOT = "3c87dab", Path(__file__).parents[1]
DIM, ROUNDS, STEPS, TASKS = 8, 3, 12, 256


def first_step(optimizer: str, depth: str) -> float:
    """Seconds from before `init` until `pretrain` has taken one step and returned."""
    import optax

    key, prior = jax.random.key(0), icl.priors.Linear(DIM, noise=0.1)
    began = time.perf_counter()
    model = icl.init(key, DIM, depth=int(depth))
    chosen = optax.adamw(1e-4) if optimizer == "adamw" else None
    jax.block_until_ready(icl.pretrain(key, model, prior, steps=1, optimizer=chosen))
    return time.perf_counter() - began


def steady(devices: str) -> dict:
    """The milliseconds of each step after the first, and of some evaluations after the first."""
    if devices == "use_all_cores":
        icl.use_all_cores()
    key, prior = jax.random.key(0), icl.priors.Linear(DIM, noise=0.1)
    where = {"devices": jax.devices()} if devices != "defaults" else {}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        run = icl.pretrain(key, icl.init(key, DIM), prior, 1 + STEPS, log=log, log_every=1, **where)
        steps = [json.loads(line)["seconds"] for line in log.read_text().splitlines()]
    scores = []
    for _ in range(4):
        jax.block_until_ready(icl.evaluate(key, run.model, prior, TASKS, **where))
        scores.append(time.perf_counter())
    ends = {"pretrain": steps, "evaluate": scores}
    return {name: [1e3 * (b - a) for a, b in itertools.pairwise(t)] for name, t in ends.items()}


def fresh(source: Path, *arguments: object) -> object:
    """Runs this script with the package that is in `source`."""
    environment = os.environ | {"PYTHONPATH": str(source), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def summary(times: list[float], digits: int) -> dict:
    low, middle, high = (round(f(times), digits) for f in (min, statistics.median, max))
    return {"median": middle, "range": [low, high]}


def waits() -> dict:
    archive = subprocess.check_output(["git", "archive", RELEASE, "icljax"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as release, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(release, filter="data")
        cases = {
            "release": (release, "first_step", "default", 6),
            "defaults": (ROOT, "first_step", "default", 6),
            "adamw_6": (ROOT, "first_step", "adamw", 6),
            "adamw_60": (ROOT, "first_step", "adamw", 60),
        }
        rounds = [{name: fresh(*case) for name, case in cases.items()} for _ in range(ROUNDS)]
    return {"seconds": {name: summary([each[name] for each in rounds], 1) for name in cases}}


def cores() -> dict:
    found = {name: fresh(ROOT, "steady", name) for name in ("defaults", "use_all_cores", "one")}
    return {"ms": {n: {k: summary(t, 0) for k, t in each.items()} for n, each in found.items()}}


PARTS = {"waits": waits, "cores": cores}

if __name__ == "__main__":
    if len(sys.argv) > 2:
        print(json.dumps({"first_step": first_step, "steady": steady}[sys.argv[1]](*sys.argv[2:])))
    else:
        import _measure  # the release could not import it

        for part in sys.argv[1:] or PARTS:
            _measure.report(f"first_step_{part}", PARTS[part]())

"""Runs the tests and benchmarks on an accelerator, from a bare checkout: no install, no network.

It needs JAX, Flax, optax, Orbax, PyTorch and pytest. A test that needs anything more is skipped.
The benchmarks come first, and each part is stopped after nine and a half minutes. Its figures go to
PART-BACKEND.json in the output folder, and how it ended to accelerator.json.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT, SECONDS = HERE.parents[1], 570
PYTEST = ["-m", "pytest", "-q", "-rfEs", "-m", "not slow", "-p", "accelerator.skip_missing"]
PYTEST += ["--ignore=tests/shapes.py"]  # a slow test's script, which doctest would import
PYTEST += ["-n", "auto", "--maxprocesses", "8"] if find_spec("xdist") else []
OTHERS = ("accelerator", "construct", "model", "train")
PARTS = {
    "step": [HERE / "step.py"],
    "solvers": [HERE / "solvers.py"],
    "recurrent": [ROOT / "benchmarks/recurrent.py"],
    "kernels": [*PYTEST, "tests/accelerator/test_kernels.py"],
    "constructions": [*PYTEST, "tests/construct"],
    "models": [*PYTEST, "tests/model"],
    "training": [*PYTEST, "tests/train"],
    "others": [*PYTEST, "tests", *(f"--ignore=tests/{folder}" for folder in OTHERS)],
    "h100": [HERE / "h100.py"],
}


def run(part: str, out: Path, small: bool) -> dict:
    paths = [ROOT, ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
    paths += [] if find_spec("jaxtyping") else [HERE / "stand_ins"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",  # so that a part which is stopped has printed what it found
        "ICLJAX_RESULTS": str(out),
        "ICLJAX_SMALL": "1" * small,
        "JAX": "accelerator",  # so that the tests leave the compiler's settings alone
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # PyTorch and other workers need memory too
    }
    if "cpu" not in (platforms := os.environ.get("JAX_PLATFORMS") or "cpu"):
        environment["JAX_PLATFORMS"] = f"{platforms},cpu"  # the exact answers are computed there
    command, began = [sys.executable, *map(str, PARTS[part])], time.monotonic()
    try:
        ended = subprocess.run(command, cwd=ROOT, env=environment, timeout=SECONDS).returncode
        outcome = "failed" if ended else "passed"
    except subprocess.TimeoutExpired:
        outcome = "timed out"
    return {"outcome": outcome, "seconds": round(time.monotonic() - began)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    text = f"any of {', '.join(PARTS)} (default: all but h100, which only compiles)"
    parser.add_argument("parts", nargs="*", metavar="PART", help=text)
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results")
    parser.add_argument("--small", action="store_true", help="tiny benchmarks, to try the script")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}. Choose from {', '.join(PARTS)}")
    out, parts = options.out.resolve(), options.parts or list(PARTS)[:-1]
    out.mkdir(parents=True, exist_ok=True)
    record = out / "accelerator.json"
    outcomes = json.loads(record.read_text()) if record.exists() else {}
    for part in parts:
        outcomes[part] = run(part, out, options.small)
        record.write_text(json.dumps(outcomes, indent=2) + "\n")
        print(part, outcomes[part], flush=True)
    return any(outcomes[part]["outcome"] != "passed" for part in parts)


if __name__ == "__main__":
    sys.exit(main())

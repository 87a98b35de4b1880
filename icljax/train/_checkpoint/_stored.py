"""One checkpoint: an Orbax folder with a run's arrays, its JSON, and checksums of both."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from icljax.storage import digest
from icljax.train import _devices

FORMAT, VERSION = "icljax-checkpoint", 2
_VERSION_1_KEYS = {"format", "version", "config", "structure", "evaluations"}


class Damaged(ValueError):
    """A checkpoint cannot be read, or does not hold what was written."""


def write(folder: Path, run: dict, arrays: Mapping[str, jax.Array | np.ndarray]) -> None:
    """The folder appears whole or not at all. Every process must call it."""
    import orbax.checkpoint as ocp

    # Of whole arrays, so that the checksums hold on any devices; and of one at a time.
    sums = {name: digest("", {name: _devices.whole(a)}) for name, a in arrays.items()}
    run = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **run, "arrays": sums}))
    run["sha256"] = _checksum(run)
    items = ocp.args.Composite(run=ocp.args.JsonSave(run), state=ocp.args.StandardSave(arrays))
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(folder, args=items)


def read(folder: Path) -> tuple[dict, dict[str, np.ndarray]]:
    """The JSON and the arrays, verified. It waits for no other process."""
    import orbax.checkpoint as ocp
    from etils import epath

    with _reading(folder):
        run = json.loads((folder / "run" / "metadata").read_bytes())
        if run["format"] != FORMAT:
            raise ValueError(f"its format is {run['format']!r}")
        newer = run["version"] > VERSION
    if newer:
        raise ValueError(
            f"{folder} has checkpoint version {run['version']}, and this icljax reads up to "
            f"{VERSION}. Upgrade icljax. If no newer one wrote it, it is damaged: move it away."
        )
    # Version 1 has no checksums. Damage to the version alone, or to a key, must not pass for it.
    verify = run["version"] != 1 or run.keys() != _VERSION_1_KEYS
    with _reading(folder):
        if verify and run.get("sha256") != _checksum(run):
            raise ValueError("its settings do not match their checksum")
        handler, state = ocp.StandardCheckpointHandler(), epath.Path(folder, "state")
        like = {name: np.empty(a.shape, a.dtype) for name, a in handler.metadata(state).items()}
        found = handler.restore(state, args=ocp.args.StandardRestore(like))
        arrays = {name: np.asarray(array) for name, array in found.items()}
        if verify:
            sums = {name: digest("", {name: array}) for name, array in arrays.items()}
            if wrong := sums.items() ^ run["arrays"].items():
                raise ValueError(f"{min(wrong)[0]} does not match its checksum")
    return run, arrays


def _checksum(run: dict) -> str:
    return digest(json.dumps({k: v for k, v in run.items() if k != "sha256"}, sort_keys=True), {})


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise Damaged(f"{folder} is damaged, or icljax did not write it ({reason}).") from error

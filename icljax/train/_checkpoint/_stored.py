"""One checkpoint: an Orbax folder with a run's arrays, its JSON, and checksums of both."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from icljax.storage import digest
from icljax.train._checkpoint import _checksum

FORMAT, VERSION = "icljax-checkpoint", 4
_VERSION_1_KEYS = {"format", "version", "config", "structure", "evaluations"}
# TensorStore holds the arrays. These are its codes for a request that failed.
_UNREACHED = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|RESOURCE_EXHAUSTED|PERMISSION_DENIED"
    r"|UNAUTHENTICATED|UNKNOWN|INTERNAL):"
)
_MISSING = FileNotFoundError, NotADirectoryError, IsADirectoryError
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, AssertionError, NotImplementedError


class Damaged(ValueError):
    """A checkpoint does not hold what was written."""


def write(folder: Path, run: dict, arrays: Mapping[str, jax.Array | np.ndarray]) -> Callable:
    """Starts to write a checkpoint in the background. Returns a function that waits for the end.

    The checkpoint appears whole or not at all. Every process must call both functions.
    """
    import orbax.checkpoint as ocp

    sums = {name: _checksum.of_array(array) for name, array in arrays.items()}
    run = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **run, "arrays": sums}))
    run["sha256"] = _sha256(run)
    items = ocp.args.Composite(run=ocp.args.JsonSave(run), state=ocp.args.StandardSave(arrays))
    checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
    checkpointer.save(folder, args=items)
    return checkpointer.close


def record(folder: Path) -> dict:
    """Reads a checkpoint's JSON, and verifies its checksum."""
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
    with _reading(folder):
        if _has_checksums(run) and run.get("sha256") != _sha256(run):
            raise ValueError("its settings do not match their checksum")
    return run


def read(folder: Path) -> tuple[dict, dict[str, np.ndarray]]:
    """Reads and verifies the JSON and the arrays. Each process does so on its own."""
    import orbax.checkpoint as ocp
    from etils import epath

    run = record(folder)
    with _reading(folder):
        handler, state = ocp.StandardCheckpointHandler(), epath.Path(folder, "state")
        like = {name: np.empty(a.shape, a.dtype) for name, a in handler.metadata(state).items()}
        found = handler.restore(state, args=ocp.args.StandardRestore(like))
        arrays = {name: np.asarray(array) for name, array in found.items()}
        if _has_checksums(run):
            sums = {name: _checksum.of_array(array) for name, array in arrays.items()}
            if wrong := sums.items() ^ run["arrays"].items():
                raise ValueError(f"{min(wrong)[0]} does not match its checksum")
    return run, arrays


def read_twice(folder: Path) -> tuple[dict, dict[str, np.ndarray]]:
    """Tries again after a failure, since Orbax may report a lost request as a missing file."""
    try:
        return read(folder)
    except (Damaged, OSError):
        return read(folder)


def _has_checksums(run: dict) -> bool:
    """Version 1 has none. Its keys are checked too, so that damage cannot turn checking off."""
    return run["version"] != 1 or run.keys() != _VERSION_1_KEYS


def _sha256(run: dict) -> str:
    return digest(json.dumps({k: v for k, v in run.items() if k != "sha256"}, sort_keys=True), {})


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turns a missing or malformed file into `Damaged`, and any other failure into `OSError`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = " ".join(str(cause).split())[:200]
        if isinstance(cause, _MISSING + _MALFORMED) and not _UNREACHED.search(str(cause)):
            text = f"{folder} is damaged, or icljax did not write it ({reason})."
            raise Damaged(text) from error
        raise OSError(f"Could not read {folder} ({reason}). It may be sound: try again.") from error

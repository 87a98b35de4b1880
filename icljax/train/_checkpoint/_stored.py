"""One checkpoint: an Orbax folder with a run's arrays, its JSON, and checksums of both."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from icljax._core import spread
from icljax._core.types import PyTree
from icljax.storage import digest

FORMAT, VERSION = "icljax-checkpoint", 4
_VERSION_1_KEYS = {"format", "version", "config", "structure", "evaluations"}
# How TensorStore, which holds the arrays, says that it could not get at them.
_UNREACHED = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|RESOURCE_EXHAUSTED|PERMISSION_DENIED"
    r"|UNAUTHENTICATED|UNKNOWN|INTERNAL):"
)
_MISSING = FileNotFoundError, NotADirectoryError, IsADirectoryError
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, AssertionError, NotImplementedError
_Words = TypeVar("_Words", jax.Array, np.ndarray)


class Damaged(ValueError):
    """A checkpoint does not hold what was written."""


def write(folder: Path, run: dict, arrays: Mapping[str, jax.Array | np.ndarray]) -> Callable:
    """Copies each process's slices to its host, and returns the function that waits for the rest.

    The checkpoint appears whole or not at all. Every process must call both.
    """
    import orbax.checkpoint as ocp

    sums = {name: _array_checksum(array) for name, array in arrays.items()}
    run = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **run, "arrays": sums}))
    run["sha256"] = _checksum(run)
    items = ocp.args.Composite(run=ocp.args.JsonSave(run), state=ocp.args.StandardSave(arrays))
    checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
    checkpointer.save(folder, args=items)
    return checkpointer.close


def record(folder: Path) -> dict:
    """The JSON, verified."""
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
        if _has_checksums(run) and run.get("sha256") != _checksum(run):
            raise ValueError("its settings do not match their checksum")
    return run


def read(folder: Path) -> tuple[dict, dict[str, np.ndarray]]:
    """The JSON and the arrays, verified. It waits for no other process."""
    import orbax.checkpoint as ocp
    from etils import epath

    run = record(folder)
    with _reading(folder):
        handler, state = ocp.StandardCheckpointHandler(), epath.Path(folder, "state")
        like = {name: np.empty(a.shape, a.dtype) for name, a in handler.metadata(state).items()}
        found = handler.restore(state, args=ocp.args.StandardRestore(like))
        arrays = {name: np.asarray(array) for name, array in found.items()}
        if _has_checksums(run):
            sums = {name: _array_checksum(array) for name, array in arrays.items()}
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
    """Version 1 has none. Damage to the version alone, or to a key, must not pass for it."""
    return run["version"] != 1 or run.keys() != _VERSION_1_KEYS


def _checksum(run: dict) -> str:
    return digest(json.dumps({k: v for k, v in run.items() if k != "sha256"}, sort_keys=True), {})


def _array_checksum(array: jax.Array | np.ndarray) -> str:
    """A sum over scrambled words, so each device can take a slice, in any layout."""
    if isinstance(array, jax.Array):
        total = _sum_on_devices(array)
    else:
        words = array.ravel().view(f"uint{8 * min(array.itemsize, 4)}").astype(np.uint32)
        total = _scrambled(words, np.arange(words.size, dtype=np.uint32)).sum(dtype=np.uint32)
    return f"{array.dtype}{list(array.shape)}:{int(total):08x}"


@jax.jit
def tree_checksum(tree: PyTree) -> jax.Array:
    """One word for all the arrays, taken on the devices that hold them."""
    sums = jnp.stack([_sum_on_devices(leaf) for leaf in jax.tree.leaves(tree)])
    return _sum_on_devices(sums)


@jax.jit
def _sum_on_devices(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * min(array.itemsize, 4)}")
    index = spread.flat_index(words.shape)
    return _scrambled(words.astype(jnp.uint32), index).sum(dtype=jnp.uint32)


def _scrambled(words: _Words, index: _Words) -> _Words:
    """MurmurHash3's finaliser. It is one to one, so a change to a single word always shows."""
    x = words ^ (index * np.uint32(0x9E3779B1))
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """A missing or malformed file is damage. Any other failure says nothing about the files."""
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

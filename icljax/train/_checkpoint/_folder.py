"""A training run's folder of checkpoints: which to resume from, and which to keep."""

import concurrent.futures
import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import assert_equal, broadcast_one_to_all

from icljax import _codec
from icljax._core import spread
from icljax._core.paths import absolute
from icljax._core.pytree import leaf_name
from icljax._core.types import PyTree
from icljax.train._checkpoint import _files, _stored
from icljax.train._checkpoint._files import saved, step_of
from icljax.train._checkpoint._fingerprint import difference
from icljax.train._step import State

_KEPT = 2
_WRITING: set[concurrent.futures.Future] = set()  # this process's saves in the background


@dataclasses.dataclass
class History:
    """What a checkpoint holds besides the state.

    Attributes:
        losses: One for each step taken.
        batches: The checksum of each step's batch. There are none for a prior, or before version 4.
        evaluations: The held-out scores.
    """

    losses: list[float] = dataclasses.field(default_factory=list)
    batches: list[int] = dataclasses.field(default_factory=list)
    evaluations: list[dict] = dataclasses.field(default_factory=list)


class Checkpoints:
    """The `step_N` folders of one run. One at a time is written while the run goes on."""

    def __init__(self, directory: Path, fingerprint: dict):
        self._directory, self._fingerprint = directory, fingerprint
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._writing: concurrent.futures.Future | None = None
        self._damaged: dict[Path, ValueError] = {}
        self.latest: Path | None = None

    @property
    def name(self) -> str:
        """Marks this run's records in a log. It is the same on each attempt."""
        text = json.dumps([os.fspath(self._directory), self._fingerprint["settings"]])
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    @property
    def _step(self) -> int:
        return step_of(self.latest) if self.latest else 0

    def save(self, state: State, history: History) -> None:
        self.wait()
        if (step := len(history.losses)) == self._step:
            return
        try:
            structure = _codec.encode(state.params)[0]
        except ValueError:  # a user's own pytree, which only the user's code can rebuild
            structure = None
        run = {
            "config": self._fingerprint,
            "structure": structure,
            "evaluations": history.evaluations,
        }
        arrays = _named(state) | {"losses": np.array(history.losses)}
        if history.batches:
            arrays["batches"] = np.array(history.batches[:step], np.uint32)
        with self._saving(step):
            folder = self._directory / f"step_{step}"
            attempt = _files.claim(folder) if jax.process_index() == 0 else 0
            folder = _files.spelling(folder, int(broadcast_one_to_all(np.int32(attempt))))
            finish = _stored.write(folder, run, arrays)
        self._writing = self._thread.submit(self._finish, folder, finish)
        _WRITING.add(self._writing)
        self._writing.add_done_callback(_WRITING.discard)

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def resume(self, like: State, steps: int) -> tuple[State, History] | None:
        """Reads the latest checkpoint that is not damaged, if there is one. No file changes."""
        for folder in reversed(saved(self._directory)):
            try:
                run, arrays = _stored.read_twice(folder)
                break
            except _stored.Damaged as error:
                self._damaged[folder] = error
        else:
            if not self._damaged:
                return None
            reasons = " ".join(map(str, self._damaged.values()))
            raise _stored.Damaged(f"{reasons} No checkpoint is sound. Start again in a new folder.")
        if reason := difference(run["config"], self._fingerprint):
            raise different_run(folder, reason)
        if step_of(folder) > steps:
            raise ValueError(f"{folder} is already beyond steps={steps}.")
        batches = arrays.pop("batches", np.zeros(0))
        state, self.latest = _restored(folder, arrays, like), folder
        return state, History(arrays["losses"].tolist(), batches.tolist(), run["evaluations"])

    def begin(self) -> None:
        """Readies the folder for saving, once the run is known to be the one that it holds."""
        assert_equal(np.int32(self._step), "The processes read different checkpoints.")
        for problem in self._damaged.values():
            message = f"{problem} It is kept under another name. Resuming from step_{self._step}."
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        if jax.process_index() == 0:
            for folder in self._damaged:
                _files.set_aside(folder)
            _files.claim(self._directory / "step_0")  # fail now, not at the first save
        self._tidy()

    def end(self) -> None:
        self.wait()
        if error := self._tidy():
            text = f"An old checkpoint in {self._directory} could not be deleted: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=5)

    def _finish(self, folder: Path, finish: Callable) -> None:
        with self._saving(step_of(folder)):
            finish()
        self.latest = folder
        self._tidy()

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._tidy()
            text = f"Could not save step {step} in {self._directory}: {_cause(error)}"
            raise OSError(text) from error

    def _tidy(self) -> Exception | None:
        """Deletes this run's unfinished and old checkpoints. What fails is tried the next time."""
        if jax.process_index() > 0:
            return None
        try:
            own = list(filter(self._is_own, _files.named(self._directory)))
            usable = [f for f in own if _files.is_finished(f) and step_of(f) <= self._step]
            for folder in own:
                if not _files.is_finished(folder) or folder in usable[:-_KEPT]:
                    _files.remove(folder)
            _files.settle_claims(self._directory)
        except Exception as error:  # a bucket's client has errors of its own
            return error
        return None

    def _is_own(self, folder: Path) -> bool:
        """False for another run's checkpoint that the user has put here, and for a damaged one."""
        try:
            return not difference(_stored.record(folder)["config"], self._fingerprint)
        except ValueError:
            return False


def different_run(folder: Path | None, reason: str) -> ValueError:
    return ValueError(
        f"{folder} belongs to a different run: {reason}. Restore the old settings to resume it, "
        "or choose another folder."
    )


@contextlib.contextmanager
def checkpoints(directory: str | os.PathLike, fingerprint: dict) -> Iterator[Checkpoints]:
    path = absolute(directory)
    try:
        os.fspath(path).encode()
    except UnicodeEncodeError:  # Orbax would fail only at the first save
        raise ValueError(
            f"Checkpoints need a path that Python reads as UTF-8, and {path} is not one. Set "
            "PYTHONUTF8=1, or choose another folder."
        ) from None
    with _files.only_writer(path):
        found = Checkpoints(path, fingerprint)
        try:
            yield found
        finally:
            found.wait()


def load_checkpoint(directory: str | os.PathLike, *, functions: _codec.Functions = None) -> PyTree:
    """The weights in a run's latest checkpoint, or in one `step_N` folder.

    They are the model, or the argument of `build`. A pytree with types of your own comes back as a
    dict from names to arrays. `functions` is as in `icljax.load`. A damaged checkpoint raises
    `ValueError`. If this process is still writing a checkpoint, the call waits for it.
    """
    concurrent.futures.wait(_WRITING.copy())
    path = absolute(directory)
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a folder.")
    if not (folders := saved(path) or [path] * (step_of(path) > 0)):
        raise ValueError(f"{path} holds no checkpoint. Give the run's checkpoint_dir.")
    try:
        run, arrays = _stored.read(folders[-1])
    except _stored.Damaged as error:
        advice = f" The one before it is {folders[-2]}." if len(folders) > 1 else ""
        raise ValueError(f"{error}{advice}") from error
    weights = {
        k.removeprefix("params").removeprefix("."): v
        for k, v in arrays.items()
        if k.startswith("params")
    }
    if any(a.dtype == np.float64 for a in weights.values()) and not jax.enable_x64.value:
        raise ValueError(f"{path} holds float64 weights. Turn on JAX's 64-bit mode to read them.")
    weights, structure = jax.tree.map(jnp.asarray, weights), run["structure"]
    return weights if structure is None else _codec.decode(structure, weights, functions)


def _cause(error: Exception) -> str:
    """The error's text, or just its cause for a full disk, about which Orbax writes a page."""
    text, full = str(error), map(os.strerror, (errno.ENOSPC, errno.EDQUOT))
    return next((f"{cause}." for cause in full if cause in text), text)


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _named(state: State) -> dict[str, jax.Array | np.ndarray]:
    leaves = jax.tree.leaves_with_path(state)
    return {leaf_name(p): jax.random.key_data(a) if _is_key(a) else a for p, a in leaves if a.size}


def _restored(folder: Path, arrays: dict, like: State) -> State:
    """The state that the arrays hold, with the structure and the layout of `like`."""
    # Checkpoints before version 4 have no ranges, so those that this attempt has measured stay.
    fresh = _named(like)
    arrays = {name: a for name, a in fresh.items() if name.endswith("embedding.ranges")} | arrays
    wanted = {name: a.shape for name, a in fresh.items()} | {"losses": (step_of(folder),)}
    if wrong := wanted.items() ^ {name: a.shape for name, a in arrays.items()}.items():
        raise ValueError(
            f"{folder} does not hold this run's arrays: {min(wrong)[0]} differs. Was it renamed, "
            "or written with another optimiser or version of optax?"
        )

    def stored(path: tuple, leaf: jax.Array) -> jax.Array | np.ndarray:
        if not leaf.size:
            return leaf
        array = arrays[leaf_name(path)]
        if _is_key(leaf):
            return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(leaf))
        return array.astype(leaf.dtype, copy=False)

    layout = jax.tree.map(lambda leaf: leaf.sharding, like)
    return spread.place(jax.tree.map_with_path(stored, like), layout)

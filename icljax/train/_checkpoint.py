"""Orbax checkpoints of a training run."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from icljax import _codec
from icljax._pytree import leaf_name
from icljax.train._fingerprint import differences
from icljax.train._step import State

FORMAT, VERSION = "icljax-checkpoint", 1
_KEPT = 2


class Checkpoints:
    """The `step_N` folders of one run. Each appears whole or not at all."""

    def __init__(self, manager: Any, config: dict):
        self._manager, self._config = manager, config

    @property
    def latest(self) -> Path | None:
        step = self._manager.latest_step()
        return None if step is None else Path(self._manager.directory) / f"step_{step}"

    def save(self, state: State, losses: np.ndarray, evaluations: list[dict]) -> None:
        import orbax.checkpoint as ocp

        if len(losses) in (0, self._manager.latest_step()):
            return
        try:
            structure = _codec.encode(state.params)[0]
        except ValueError:  # a user's own pytree, which only the user's code can rebuild
            structure = None
        run = {"format": FORMAT, "version": VERSION, "config": self._config}
        run |= {"structure": structure, "evaluations": evaluations}
        arrays = _named(state) | {"losses": losses}
        items = ocp.args.Composite(run=ocp.args.JsonSave(run), state=ocp.args.StandardSave(arrays))
        try:
            self._manager.save(len(losses), args=items, force=True)
        except Exception as error:
            raise OSError(
                f"Could not save step {len(losses)} in {self._manager.directory}: {error}"
            ) from error

    def resume(self, like: State, steps: int) -> tuple[State, np.ndarray, list[dict]] | None:
        """The latest checkpoint, laid out as `like` is, or None if there is none."""
        if (step := self._manager.latest_step()) is None:
            return None
        run = _read_run(self._manager, step)
        if changes := differences(run["config"], self._config):
            listed = "; ".join(changes[:5]) + ("; and more" if len(changes) > 5 else "")
            raise ValueError(
                f"{self.latest} belongs to a different run: {listed}. Restore the old settings "
                "to resume it, or choose another checkpoint_dir."
            )
        if step > steps:
            raise ValueError(f"{self.latest} is already beyond steps={steps}.")
        wanted = {
            name: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding)
            for name, a in _named(like).items()
        }
        arrays = _read_arrays(self._manager, step, wanted | {"losses": np.zeros(step)})
        state = jax.tree.map_with_path(lambda path, a: arrays.get(leaf_name(path), a), like)
        return state, np.asarray(arrays["losses"]), run["evaluations"]


@contextlib.contextmanager
def checkpoints(directory: str | os.PathLike, config: dict) -> Iterator[Checkpoints]:
    path = Path(directory).resolve()
    path.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path).close()  # fail now, not at the first save
    with _only_writer(path), _manager(path, writing=True) as manager:
        yield Checkpoints(manager, config)


def load_checkpoint(directory: str | os.PathLike, *, attention: Callable | None = None) -> Any:
    """The weights in a run's latest checkpoint, or in one `step_N` folder.

    They are the model, or the argument of `build`.
    A pytree with types of your own comes back as a dict from names to arrays. `attention` is as
    in `icljax.load`.
    """
    path = Path(directory).resolve()
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a folder.")
    one = re.fullmatch(r"step_(\d+)", path.name) if (path / "run").is_dir() else None
    with _manager(path.parent if one else path, writing=False) as manager:
        if (step := int(one[1]) if one else manager.latest_step()) is None:
            raise ValueError(f"{path} holds no checkpoint. Give the run's checkpoint_dir.")
        structure = _read_run(manager, step)["structure"]
        stored = manager.item_metadata(step)["state"].tree
        arrays = _read_arrays(
            manager, step, {k: np.zeros(v.shape, v.dtype) for k, v in stored.items()}
        )
    weights = {
        k.removeprefix("params").removeprefix("."): v
        for k, v in arrays.items()
        if k.startswith("params")
    }
    if any(a.dtype == np.float64 for a in weights.values()) and not jax.enable_x64.value:
        raise ValueError(f"{path} holds float64 weights. Turn on JAX's 64-bit mode to read them.")
    weights = jax.tree.map(jnp.asarray, weights)
    return weights if structure is None else _codec.decode(structure, weights, attention)


def _manager(path: Path, writing: bool) -> Any:
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
        step_prefix="step",
        max_to_keep=_KEPT if writing else None,
        cleanup_tmp_directories=writing,
        enable_async_checkpointing=False,
        create=writing,
    )
    handlers = {"run": ocp.JsonCheckpointHandler(), "state": ocp.StandardCheckpointHandler()}
    return ocp.CheckpointManager(path, options=options, item_handlers=handlers)


@contextlib.contextmanager
def _only_writer(path: Path) -> Iterator[None]:
    """Keeps a second run from deleting this one's checkpoints. The lock dies with the process."""
    if os.name != "posix" or jax.process_index() > 0:
        yield
        return
    import fcntl

    with (path / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is training in {path}.") from None
        except OSError:  # some network file systems have no locks
            pass
        yield


def _named(state: State) -> dict[str, jax.Array]:
    return {leaf_name(path): a for path, a in jax.tree.leaves_with_path(state) if a.size}


def _read_run(manager: Any, step: int) -> dict:
    import orbax.checkpoint as ocp

    with _reading(manager, step):
        run = manager.restore(step, args=ocp.args.Composite(run=ocp.args.JsonRestore()))["run"]
        if run["format"] != FORMAT:
            raise ValueError(f"its format is {run['format']!r}")
    if run["version"] > VERSION:
        raise ValueError(
            f"{manager.directory} has checkpoint version {run['version']}, and this icljax reads "
            f"up to {VERSION}. Upgrade icljax."
        )
    return run


def _read_arrays(manager: Any, step: int, wanted: dict) -> dict:
    import orbax.checkpoint as ocp

    with _reading(manager, step):
        items = ocp.args.Composite(state=ocp.args.StandardRestore(wanted))
        return manager.restore(step, args=items)["state"]


@contextlib.contextmanager
def _reading(manager: Any, step: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"{manager.directory}/step_{step} is damaged, or icljax did not write it "
            f"({str(error)[:200]}). Move it away to resume from the checkpoint before."
        ) from error

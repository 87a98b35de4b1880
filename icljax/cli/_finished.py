"""Keeping `icljax train` from overwriting a different job's results, or a user's own files.

A folder's checkpoints show which job it belongs to. If the user has deleted them, the record in
`icljax-job.json` does.
"""

import contextlib
import hashlib
import json
import re
from pathlib import Path

import jax
import numpy as np

from icljax._core import outputs
from icljax._core.paths import absolute, content, in_bucket, write_atomically
from icljax._core.pytree import leaf_name
from icljax.cli._parts import model_file
from icljax.model import Transformer
from icljax.storage import load, save
from icljax.train import changed_settings, load_checkpoint, saved

FORMAT, VERSION = "icljax-job", 1
MODEL, LOG, CHECKPOINTS = "model.safetensors", "metrics.jsonl", "checkpoints"
RECORD = "icljax-job.json"
_FREE = {  # settings that may change between attempts at one job
    "steps",
    "micro_batch",
    "steps_per_dispatch",
    "remat",
    "shard",
    "checkpoint_every",
    "evaluate_every",
    "evaluate_tasks",
    "log_every",
}


def describe(config: dict, folder: Path, out: Path) -> dict:
    """The record of the job that a config describes. `folder` is where the config lies."""
    steps = config["train"]["steps"]
    tables = config | {"train": {k: v for k, v in config["train"].items() if k not in _FREE}}
    tables["optimizer"] = {"type": "default", "steps": steps} | config.get("optimizer", {})
    if config["model"]["type"] == "load":
        source = model_file(folder, config["model"]["path"])
        if (out / MODEL).exists() and _same_file(source, out / MODEL):
            raise ValueError(f"This job would overwrite {source}, which it loads. Choose --out.")
        tables["model"] = {"type": "load", "file": hashlib.sha256(source.read_bytes()).hexdigest()}
    settings = {leaf_name(path): value for path, value in jax.tree.leaves_with_path(tables)}
    return {"format": FORMAT, "version": VERSION, "steps": steps, "settings": settings}


def protect(out: Path, job: dict) -> bool:
    """Raises if the job would write over anything in `out` but its own earlier results.

    Returns whether the folder has a finished model, which is then known to be this job's.
    """
    if (out / LOG).exists() and not _is_log(content(out / LOG)):
        raise outputs.foreign(out / LOG)
    if (out / CHECKPOINTS).exists() and not (out / CHECKPOINTS).is_dir():
        raise outputs.foreign(out / CHECKPOINTS)
    old, resumable = _read_record(out / RECORD), bool(saved(out / CHECKPOINTS))
    outputs.check(out, [MODEL], trusted=True)
    if not (out / MODEL).exists():
        return False
    if old is None:  # the first release kept no record
        if not (resumable and _is_latest(out)):
            raise outputs.foreign(out / MODEL)
    elif old["steps"] > job["steps"]:
        raise _refusal(out, f"it ran {old['steps']} steps, beyond steps={job['steps']}")
    elif not resumable and (changes := _changes(old["settings"], job["settings"])):
        raise _refusal(out, changes)  # with checkpoints, pretrain compares the two
    return True


def finish(out: Path, job: dict, model: Transformer, replacing: bool) -> None:
    """Writes the model and its record. It checks again for files that appeared during training."""
    _read_record(out / RECORD)
    with outputs.writing(out, [MODEL], trusted=replacing):
        write_atomically(out / RECORD, (json.dumps(job, indent=1) + "\n").encode())
        save(out / MODEL, model)


def _changes(before: dict, now: dict) -> str:
    absent = dict.fromkeys(before | now, "not given")
    return changed_settings(absent | before, absent | now)


def _same_file(a: Path, b: Path) -> bool:
    return absolute(a) == absolute(b) if in_bucket(a) or in_bucket(b) else a.samefile(b)


def _is_latest(out: Path) -> bool:
    """Whether the model file holds the very weights of the latest checkpoint."""
    a, b = map(jax.tree.leaves, (load(out / MODEL), load_checkpoint(out / CHECKPOINTS)))
    return len(a) == len(b) and all(map(np.array_equal, a, b))


def _is_log(text: bytes | None) -> bool:
    """Whether it is empty, or begins with one of `pretrain`'s records."""
    return text is not None and bool(re.match(rb'\Z|{"run": "[0-9a-f]{8}", "step": ', text))


def _read_record(path: Path) -> dict | None:
    if not path.exists():
        return None
    with contextlib.suppress(ValueError):
        match found := json.loads(content(path) or b""):
            case {"format": kind, "version": version, "steps": int(), "settings": dict()}:
                if (kind, version) == (FORMAT, VERSION):
                    return found
    raise outputs.foreign(path)


def _refusal(out: Path, reason: str) -> ValueError:
    return ValueError(
        f"{out} holds the model of a different job: {reason}. Choose another --out, or move that "
        "folder away."
    )

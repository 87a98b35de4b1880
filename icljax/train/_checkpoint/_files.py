"""Telling a run's checkpoints from the user's own files, in a folder that may hold both.

A folder counts as a checkpoint only if its contents say so, and even then only the files that Orbax
writes are ever moved or deleted. Orbax's `CheckpointManager` is not used because it deletes whole
folders, with any file that the user has put in them, and finds half-written ones by name alone.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from icljax._core.paths import content, in_bucket, write_atomically

_TEMPORARY = ".orbax-checkpoint-tmp"  # what Orbax adds to a folder's name while it writes
_COMMITTED = "commit_success.txt"  # in a bucket, which cannot rename, it adds this file instead
_NAME = re.compile(rf"step_([1-9][0-9]*)(?:\.icljax-([0-9]+))?({re.escape(_TEMPORARY)})?")
_LAYOUT = re.compile(
    r"""_CHECKPOINT_METADATA | run | state | run/metadata | (run/|state/)?commit_success\.txt
    | state/(_METADATA | _sharding | array_metadatas(/process_\d+)? | ocdbt\.process_\d+)
    | state/(ocdbt\.process_\d+/)?(manifest\.ocdbt | d | d/[0-9a-f]{32})""",
    re.VERBOSE,
)
_CLAIM, _CLAIM_TEXT = ".icljax-saving", b"icljax is writing the checkpoint of this name.\n"


def step_of(folder: Path) -> int:
    """The step in a folder's name, or 0 if no checkpoint could have that name."""
    return int(match[1]) if (match := _NAME.fullmatch(folder.name)) else 0


def saved(directory: Path) -> list[Path]:
    """The finished checkpoints, sound or damaged, the oldest first."""
    return [folder for folder in named(directory) if is_finished(folder) and _is_ours(folder)]


def named(directory: Path) -> list[Path]:
    """Everything with the name of a checkpoint, in the order of the steps."""
    matches = filter(None, (_NAME.fullmatch(path.name) for path in directory.glob("step_*")))
    return [directory / m[0] for m in sorted(matches, key=lambda m: (int(m[1]), int(m[2] or 0)))]


def is_finished(folder: Path) -> bool:
    if in_bucket(folder):
        return content(folder / _COMMITTED) is not None
    return not folder.name.endswith(_TEMPORARY)


def spelling(path: Path, attempt: int) -> Path:
    """The path itself for attempt 0, and after that other names to use if it is taken."""
    return path.with_name(f"{path.name}.icljax-{attempt}") if attempt else path


def claim(folder: Path) -> int:
    """Returns the first attempt whose `spelling` is free, and leaves a note that a save has begun.

    If the process is killed, the note proves that the half-written folder is ours to delete.
    """
    taken = _taken(folder.parent)

    def is_free(name: str) -> bool:
        return taken.isdisjoint({name, name + _TEMPORARY, f".{name}{_CLAIM}"})

    attempt = next(i for i in itertools.count() if is_free(spelling(folder, i).name))
    write_atomically(folder.with_name(f".{spelling(folder, attempt).name}{_CLAIM}"), _CLAIM_TEXT)
    return attempt


def settle_claims(directory: Path) -> None:
    """Deletes what each claimed save left unfinished, and then its note."""
    for note in directory.glob(f".step_*{_CLAIM}"):
        if content(note) == _CLAIM_TEXT:
            name = note.name[1:].removesuffix(_CLAIM)
            for folder in (directory / name, directory / (name + _TEMPORARY)):
                if not is_finished(folder):
                    remove(folder)
            note.unlink()


def remove(folder: Path, to: Path | None = None) -> None:
    """Deletes a checkpoint's own files, or moves them `to` another folder. Any others stay.

    Its record goes last, so that a removal that was cut short is recognised and tried again.
    """
    paths = list(_written(folder, folder))
    files = [path for path in paths if not path.is_dir()]
    for file in sorted(files, key=lambda file: file.name == "metadata"):
        if to is None:
            file.unlink(missing_ok=True)
        else:
            target = to.joinpath(*file.parts[len(folder.parts) :])
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
    for path in paths:
        if path.is_dir() and not any(path.glob("*")):
            path.rmdir()


def set_aside(folder: Path) -> None:
    taken, names = _taken(folder.parent), (f"damaged_{i}_{folder.name}" for i in itertools.count(1))
    remove(folder, to=folder.with_name(next(name for name in names if name not in taken)))


@contextlib.contextmanager
def only_writer(path: Path) -> Iterator[None]:
    """Keeps a second run from deleting this one's checkpoints. The lock dies with the process."""
    if os.name != "posix" or in_bucket(path) or jax.process_index() > 0:
        yield
        return
    import fcntl

    path.mkdir(parents=True, exist_ok=True)
    names = (spelling(path / ".lock", attempt) for attempt in itertools.count())
    # Nothing is written to it, so a file of the user's with that name serves as well.
    with next(name for name in names if not name.is_dir()).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is training in {path}.") from None
        except OSError:  # some network file systems have no locks
            pass
        yield


def _taken(directory: Path) -> set[str]:
    return {path.name.lower() for path in directory.glob("*")}  # some disks ignore case


def _is_ours(folder: Path) -> bool:
    """Whether icljax wrote it. If its record is damaged, Orbax's own metadata can tell."""

    def holds(name: str, pattern: bytes) -> bool:
        return bool(re.search(pattern, content(folder / name) or b""))

    return holds("run/metadata", rb'^\{\s*"format":\s*"icljax-checkpoint"') or (
        holds("_CHECKPOINT_METADATA", rb'"run":\s*"orbax\.')
        and holds("state/_METADATA", rb"\('losses',\)")
    )


def _written(path: Path, folder: Path) -> Iterator[Path]:
    """The paths that Orbax wrote, each folder after its contents. A link is never Orbax's."""
    name = "/".join(path.parts[len(folder.parts) :])
    name = name.replace(_TEMPORARY, "").removesuffix(".__lock")  # as they are while being written
    ours = _LAYOUT.fullmatch(name) if name else path.is_dir()
    if ours and (in_bucket(path) or not path.is_symlink()):
        for child in path.glob("*") if path.is_dir() else ():
            yield from _written(child, folder) if child != path else ()
        yield path

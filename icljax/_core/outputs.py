"""Stops a command from overwriting a file that it did not write.

A hidden list in the output folder holds the SHA-256 of each file as the command left it. While
files are being written their entries are null, so that a command that was killed can run again.
"""

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path

from icljax._core.paths import content, write_atomically

LIST, FORMAT, VERSION = ".icljax-files.json", "icljax-files", 1


def check(folder: Path, names: Collection[str], trusted: bool = False) -> dict[str, str | None]:
    """Raises if writing any of these names would lose a file. Returns the folder's list.

    Earlier releases kept no list. With `trusted`, the files in such a folder count as ours.
    """
    listed = _read(folder / LIST)
    if listed is None and trusted:
        return {}
    for path in (folder / name for name in names):
        if path.exists() and (listed or {}).get(path.name, "") not in (None, _sha256(path)):
            raise foreign(path)
    return listed or {}


@contextlib.contextmanager
def writing(folder: Path, names: Collection[str], trusted: bool = False) -> Iterator[None]:
    """Checks the names, and lists the files that the block leaves under them."""
    others = {k: v for k, v in check(folder, names, trusted).items() if k not in names}

    def write(files: dict) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, "files": others | files}, indent=1)
        write_atomically(folder / LIST, f"{text}\n".encode())

    write(dict.fromkeys(names))
    try:
        yield
    finally:
        write({name: _sha256(folder / name) for name in names if (folder / name).exists()})


def foreign(path: Path) -> ValueError:
    return ValueError(
        f"{path} is in the way: this icljax did not write it, or it has changed since. Move it "
        "away, or choose another --out."
    )


def _read(path: Path) -> dict | None:
    if not path.exists():
        return None
    with contextlib.suppress(ValueError):
        match json.loads(content(path) or b""):
            case {"format": kind, "version": version, "files": dict(files)}:
                if (kind, version) == (FORMAT, VERSION):
                    return files
    raise foreign(path)


def _sha256(path: Path) -> str:
    return hashlib.sha256(content(path) or b"").hexdigest()

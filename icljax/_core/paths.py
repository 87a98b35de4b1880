"""Files on a disk or in a bucket, behind the interface of `pathlib`."""

import os
import uuid
from pathlib import Path
from typing import cast


def as_path(location: str | os.PathLike) -> Path:
    text = os.fspath(location)
    if text.startswith("gs://"):
        from etils import epath

        return cast(Path, epath.Path(text))
    if "://" in text or text.startswith(("gs:/", "s3:/")):
        raise ValueError(
            f"{text} is neither a local path nor a gs://bucket/name. Give a bucket's URL as a "
            "string, since pathlib drops one of its slashes. Mount any other store as a folder."
        )
    return Path(text)


def in_bucket(path: Path) -> bool:
    return os.fspath(path).startswith("gs://")


def absolute(location: str | os.PathLike) -> Path:
    return path if in_bucket(path := as_path(location)) else path.resolve()


def content(path: Path) -> bytes | None:
    """A file's bytes, or None if there is no file. A failed request to a bucket still raises."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash at any moment, the path holds either its old content or all of the new."""
    if in_bucket(path):  # an object appears only when its upload ends
        path.write_bytes(data)
        return
    path = path.resolve()  # write through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)

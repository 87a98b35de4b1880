"""Telling the user how a run is going: a progress bar and a JSON-lines file."""

import contextlib
import io
import itertools
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from icljax._core.paths import as_path, content, in_bucket
from icljax._core.types import Json

_UPLOAD_SECONDS = 5


@contextlib.contextmanager
def progress_bar(show: bool | None, total: int) -> Iterator[Callable[[int, float], None]]:
    """Yields a function of (step, loss). By default the bar appears only on a terminal."""
    if jax.process_index() > 0 or not (sys.stderr.isatty() if show is None else show):
        yield lambda step, loss: None
        return
    from rich import progress
    from rich.console import Console

    columns: tuple = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        "{task.description}",
    )
    with progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task("compiling", total=total, start=False)

        def update(step: int, loss: float) -> None:
            if not bar.tasks[0].started:  # neither compiling nor resumed steps count in the speed
                bar.reset(task, completed=step)
            bar.update(task, completed=step, description=f"loss {loss:.4g}")

        yield update


@contextlib.contextmanager
def json_lines(
    path: str | os.PathLike | None, run: str | None, resumed: int
) -> Iterator[Callable[[dict], None]]:
    """Yields a function that appends a record. A run that can resume adds its name to each."""
    if path is None or jax.process_index() > 0:
        yield lambda record: None
        return
    path, signature = as_path(path), {} if run is None else {"run": run}
    if in_bucket(path) or path.is_file():
        _drop_repeats(path, run, resumed)
    with (_uploading if in_bucket(path) else _appending)(path) as append:
        yield lambda record: append(json.dumps(signature | with_nulls(record)) + "\n")


@contextlib.contextmanager
def _appending(path: Path) -> Iterator[Callable[[str], None]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        yield lambda line: print(line, end="", file=file, flush=True)


@contextlib.contextmanager
def _uploading(path: Path) -> Iterator[Callable[[str], None]]:
    """A file in a bucket cannot be appended to, so a thread rewrites it every few seconds."""
    lines, ended = list[bytes](), threading.Event()

    def add(text: bytes) -> None:  # it reads again each time, since others may have added to it
        path.write_bytes((content(path) or b"") + text)

    def upload() -> None:
        sent, last = 0, False
        while not last:
            last = ended.wait(_UPLOAD_SECONDS)
            if new := lines[sent:]:
                add(b"".join(new))
                sent += len(new)

    add(b"")  # fail now, not at the first record

    def append(line: str) -> None:
        if uploads.done():
            uploads.result()
        lines.append(line.encode())

    with ThreadPoolExecutor(1) as pool:
        uploads = pool.submit(upload)
        try:
            yield append
        finally:
            ended.set()
        uploads.result()


def _drop_repeats(path: Path, run: str | None, resumed: int) -> None:
    """Removes this run's records after its checkpoint, which it will write again.

    Every other byte stays. A last line that has no end is given one.
    """

    def repeated(line: bytes) -> bool:
        if run is None or not line.startswith(f'{{"run": "{run}", "step": '.encode()):
            return False
        try:
            return "gradient_norm" in (record := json.loads(line)) and record["step"] > resumed
        except ValueError:  # it was cut short
            return True

    before = content(path) or b""
    lines = [line.removesuffix(b"\n") + b"\n" for line in io.BytesIO(before)]
    if (after := b"".join(line for line in lines if not repeated(line))) == before:
        return
    if in_bucket(path):
        path.write_bytes(after)
        return
    with path.open("r+b") as file:  # in place, since another run may have it open to append
        same = file.seek(sum(map(len, itertools.takewhile(lambda x: not repeated(x), lines[:-1]))))
        file.write(after[same:])
        file.truncate()


def with_nulls(value: Json) -> Json:
    """Replaces NaN and infinity, which JSON lacks, by None."""
    if isinstance(value, list):
        return [with_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Telling the user how a run is going: a progress bar and a JSON-lines file."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from icljax.storage import write_atomically


@contextlib.contextmanager
def progress_bar(
    show: bool | None, done: int, total: int
) -> Iterator[Callable[[int, float], None]]:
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
        task = bar.add_task("compiling", total=total, completed=done)
        yield lambda step, loss: bar.update(task, completed=step, description=f"loss {loss:.4g}")


@contextlib.contextmanager
def json_lines(path: str | os.PathLike | None, resumed: int) -> Iterator[Callable[[dict], None]]:
    """Yields a function that appends a record. Numbers that are not finite become null."""
    if path is None or jax.process_index() > 0:
        yield lambda record: None
        return
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file():
        _drop_repeats(path, resumed)
    with path.open("a", encoding="utf-8") as file:
        yield lambda record: print(json.dumps(with_nulls(record)), file=file, flush=True)


def _drop_repeats(path: Path, resumed: int) -> None:
    """Removes the records after the checkpoint, which this run will write again."""
    before = path.read_bytes()
    lines = before.splitlines(keepends=True)
    if lines and not lines[-1].endswith(b"\n"):
        torn = resumed and lines[-1].startswith(b'{"step"'[: len(lines[-1])])
        lines[-1:] = [] if torn else [lines[-1] + b"\n"]
    while resumed and lines and _step(lines[-1]) > resumed:
        lines.pop()
    if (after := b"".join(lines)) != before:
        write_atomically(path, after)


def _step(line: bytes) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0


def with_nulls(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, list):
        return [with_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value

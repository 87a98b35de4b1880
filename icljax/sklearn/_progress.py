"""A line on the terminal that says what a long job is doing. A short job shows nothing."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 3
_SAY = contextvars.ContextVar[Callable[[str], None] | None]("say", default=None)


@contextlib.contextmanager
def shown(job: str) -> Iterator[None]:
    """Shows the job, its last `note` and its time, once it has run for a few seconds."""
    if _SAY.get() or not (sys.stderr and sys.stderr.isatty()):  # one line serves nested jobs
        yield
        return
    from rich import progress
    from rich.console import Console

    columns: tuple = progress.SpinnerColumn(), progress.TimeElapsedColumn(), "{task.description}"
    options: dict = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    line = progress.Progress(*columns, console=Console(stderr=True), **options)
    task, timer = line.add_task(job), threading.Timer(_QUIET_SECONDS, line.start)
    token = _SAY.set(lambda text: line.update(task, description=f"{job}: {text}"))
    timer.start()
    try:
        yield
    finally:
        _SAY.reset(token)
        timer.cancel()
        timer.join()
        if line.live.is_started:
            line.stop()


def note(text: str) -> None:
    if say := _SAY.get():
        say(text)

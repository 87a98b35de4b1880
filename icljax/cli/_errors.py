"""One line on stderr for each failure and warning."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

from icljax.train import Damaged

_LONGEST = 300  # characters of a message that icljax did not write


def say(text: object) -> None:
    print("icljax:", *str(text).split(), file=sys.stderr)


@contextlib.contextmanager
def terse() -> Iterator[None]:
    """Shortens warnings, and mutes the libraries' logs, which repeat each error at length."""
    with contextlib.ExitStack() as unmute:
        unmute.enter_context(warnings.catch_warnings())
        unmute.callback(logging.disable, logging.root.manager.disable)
        unmute.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        logging.disable()
        sys.unraisablehook = lambda _: None
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            yield
        except (OSError, Damaged) as error:
            # The threads of a failed save or read go on complaining until the process ends.
            if isinstance(error, Damaged) or error.__cause__ is not None:
                warnings.simplefilter("ignore")
                unmute.pop_all()
            raise


def report(error: Exception) -> int:
    """Says what went wrong, and returns the exit code."""
    where = "".join(f"{note} " for note in getattr(error, "__notes__", ()) if note[:4] == "In [")
    text = str(error)[:_LONGEST].rstrip(".")
    if isinstance(error, OSError | FloatingPointError):
        say(error)
    elif isinstance(error, MemoryError) or "out of memory" in text.lower():
        say(f"{where}Out of memory ({text or 'MemoryError'}). Lower the job's sizes.")
    elif isinstance(error, ValueError):
        say(error)
        return 2
    elif isinstance(error, ImportError):
        say(f"A package is missing or broken: {text}. The README says how to install the extras.")
    else:
        say(f"{where}{type(error).__name__}: {text}. Run again with --traceback to see where.")
    return 1

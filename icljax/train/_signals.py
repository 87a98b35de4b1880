"""Holding back SIGTERM and Ctrl-C until a checkpoint is saved."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather, reached_preemption_sync_point

_POLLS = itertools.count()  # JAX's preemption service wants them numbered in a row


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Yields a test for whether to stop, and delivers the signal on leaving.

    A second Ctrl-C interrupts at once. With several processes, all must call the test together,
    and a signal to one stops them all.
    """
    received: list[int] = []
    previous: dict[int, Callable | int | None] = {}

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def should_stop() -> bool:
        if _caught_by_jax():
            received.append(signal.SIGTERM)
        number = int(process_allgather(np.int32(max(received, default=0))).max())
        if number and not received:
            received.append(number)
        return number > 0

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                previous[number] = signal.signal(number, note)
    try:
        yield should_stop
    finally:
        for restored, handler in previous.items():
            signal.signal(restored, signal.SIG_DFL if handler is None else handler)
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # the old handler returned, but the run is unfinished


def _caught_by_jax() -> bool:
    """Whether JAX's preemption service caught a SIGTERM before our handler was installed."""
    is_on = jax.distributed.is_initialized() and jax.config.values["jax_enable_preemption_service"]
    return is_on and reached_preemption_sync_point(next(_POLLS))

"""Refusing a job that cannot finish, before any of it runs. docs/limits.md states the limits."""

import math
import os

import jax

_OVERRIDE = "ICLJAX_NO_LIMITS"


def check_memory(job: str, needed: float, advice: str) -> None:
    """Refuses a job whose arrays alone, `needed` bytes of them, are more than a device has."""
    if needed > (have := _memory()):
        _refuse(f"{job} needs about {_size(needed)}, and the device has {_size(have)}.", advice)


def check_count(job: str, count: float, unit: str, most: float, advice: str) -> None:
    """Refuses a job that would fit in memory, but run for days."""
    if count > most:
        _refuse(f"{job} takes {_count(count)} {unit}, and the limit is {_count(most)}.", advice)


def _refuse(reason: str, advice: str) -> None:
    if not os.environ.get(_OVERRIDE):
        raise ValueError(f"{reason} {advice} To try anyway, set {_OVERRIDE}=1.")


def _memory() -> int:
    have = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if have is None and hasattr(os, "sysconf"):
        have = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return have or 2**36


def _size(size: float) -> str:
    return f"{_count(size // 10**9)} GB" if size >= 10**10 else f"{size / 10**9:.2g} GB"


def _count(count: float) -> str:
    return f"{int(count):,}" if count < 10**15 else f"1e{math.log10(count):.0f}"

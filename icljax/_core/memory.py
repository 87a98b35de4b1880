"""How much of the host's memory this process may use."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def available() -> int:
    """The host's bytes, or what is left under a cap from `ulimit`, a container or a scheduler."""
    whole = psutil.virtual_memory().total
    if sys.platform != "linux":
        return whole
    process = psutil.Process()
    used = process.memory_info()
    caps = [
        (process.rlimit(psutil.RLIMIT_AS)[0], used.vms),
        (process.rlimit(psutil.RLIMIT_DATA)[0], used.data),
        *((cap, used.rss) for cap in _group_caps(Path("/")) if cap < whole),
    ]
    left = (max(cap - taken, 0) for cap, taken in caps if cap != psutil.RLIM_INFINITY)
    return min([whole, *left])


@functools.cache
def _group_caps(root: Path) -> list[int]:
    texts = (path.read_text().strip() for path in _cap_files(root) if os.access(path, os.R_OK))
    return [int(text) for text in texts if text != "max"]


def _cap_files(root: Path) -> Iterator[Path]:
    """The files that cap the memory of this process's cgroup (v1 or v2) and those above it.

    The top level matters because a container often mounts its own group there.
    """
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / level / "memory.limit_in_bytes"

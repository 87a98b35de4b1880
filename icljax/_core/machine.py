"""What a measurement ran on."""

import os
import platform
from pathlib import Path

import jax

from icljax._core import cores


def machine() -> dict:
    """The kind and count of JAX's devices. A CPU's count is that of the cores in use."""
    device, cpus = jax.devices()[0], Path("/proc/cpuinfo")
    kind = device.device_kind
    if device.platform == "cpu" and cpus.exists() and "model name" in (text := cpus.read_text()):
        kind = text.split("model name")[1].splitlines()[0].strip("\t :")
    count = len(cores.for_tasks(cores.count(), 0)) or jax.device_count()
    found = {"device": kind, "count": count, "python": platform.python_version()}
    return found | ({"xla_flags": flags} if (flags := os.environ.get("XLA_FLAGS")) else {})

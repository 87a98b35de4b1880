"""What a measurement ran on."""

import os
import platform
from pathlib import Path

import jax


def machine() -> dict:
    """The kind and count of JAX's devices. A CPU counts as one, unless `use_all_cores` ran."""
    device, cpus = jax.devices()[0], Path("/proc/cpuinfo")
    kind = device.device_kind
    if device.platform == "cpu" and cpus.exists() and "model name" in (text := cpus.read_text()):
        kind = text.split("model name")[1].splitlines()[0].strip("\t :")
    found = {"device": kind, "count": jax.device_count(), "python": platform.python_version()}
    return found | ({"xla_flags": flags} if (flags := os.environ.get("XLA_FLAGS")) else {})

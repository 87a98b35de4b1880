"""How much memory a process may use under ulimit, in a container or under a scheduler."""

import subprocess
import sys

import psutil
import pytest

from icljax._core import memory

CAPPED = """
import resource, sys, psutil, jax.numpy as jnp, icljax as icl
def zeros(n):
    return icl.Prompt(jnp.zeros((n, 1)), jnp.zeros(n), jnp.zeros((1, 1)))
def exact(n):
    return icl.reference.gp(icl.kernels.RBF(), 0.2, zeros(n))
def wide(n):
    model = icl.construct.gp(icl.kernels.RBF(), 0.2, 1, 4, n, solver="newton_schulz")
    return icl.predict(model, zeros(n))
zeros(1)
for limit, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (getattr(psutil.Process().memory_info(), field) + 10**9, before[1]))
    for job in (exact, wide):
        try:
            job(9500)
        except ValueError as error:
            print(error)
    resource.setrlimit(limit, before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
def test_ulimit_counts_less_what_is_mapped_already(monkeypatch):
    """Each job needs more than the gigabyte that is left, and the first less than the whole cap."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], capture_output=True, text=True, timeout=120
    )
    refusals = done.stdout.splitlines()
    assert len(refusals) == 4, done.stderr
    assert all("9,500 points" in line and " is available" in line for line in refusals)


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/", {"memory.max": 2**20}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 2**20}),
        ("5:cpu:/a\n4:memory:/b:c\n0::/", {"memory/b:c/memory.limit_in_bytes": 2**20}),
        ("4:memory:/docker/0f3a", {"memory/memory.limit_in_bytes": 2**20}),
    ],
    ids=["container", "scheduler", "version-1", "version-1-container"],
)
def test_a_control_groups_cap_is_found(listing, files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": cap for name, cap in files.items()}
    for name, text in (
        files | {"proc/self/cgroup": listing, "sys/fs/cgroup/a/memory.max": 1}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory._group_caps(tmp_path) == [2**20]
    assert memory._group_caps(tmp_path / "no-groups") == []


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
def test_a_containers_cap_counts_less_what_the_process_holds(monkeypatch):
    held = psutil.Process().memory_info().rss
    monkeypatch.setattr(memory, "_group_caps", lambda _: [2**63, held + 10**8])
    assert memory.available() == pytest.approx(10**8, rel=0.1)

import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from icljax._core import compiling

cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about a CPU")


@cpu
def test_options_give_way_to_the_users_flags_and_to_a_transformation(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    assert "xla_backend_optimization_level" in compiling.options(small=True)
    square = compiling.small(jnp.square)
    assert square(3.0) == jax.jit(square)(3.0) == jax.grad(square)(4.5) == 9
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=2")
    assert "xla_backend_optimization_level" not in compiling.options(small=True)


def test_maps_that_clearing_does_not_free_are_not_cleared_for_again(monkeypatch):
    cleared, room, clock = [], compiling.Room(900), itertools.count(10**12, 2)
    monkeypatch.setattr(compiling.time, "monotonic", lambda: next(clock))
    monkeypatch.setattr(compiling.gc, "collect", lambda: None)
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(maps))
    monkeypatch.setattr(compiling, "_count_maps", lambda: maps)
    for maps in (500, 650, 700, 850):  # noqa: B007
        room("backend_compile_duration")
    assert cleared == [650, 850]


@cpu
@pytest.mark.slow
def test_a_process_that_is_short_of_memory_maps_goes_on_compiling():
    """Most of its maps are taken, as after hundreds of programs. The rest hold about 30 more."""
    if not compiling._MOST_MAPS.exists() or int(compiling._MOST_MAPS.read_text()) > 10**5:
        pytest.skip("needs Linux's usual limit")
    script = """
import mmap, jax, numpy as np, icljax
from icljax._core import compiling
sines = jax.jit(lambda arrays: [jax.numpy.sin(array) for array in arrays])
def compile_new_shapes(n):
    sines([np.zeros((n, size)) for size in range(1, 21)])
compile_new_shapes(1)
most = int(compiling._MOST_MAPS.read_text())
taken = [mmap.mmap(-1, 1) for _ in range(most - compiling._count_maps() - 2000)]
for n in range(2, 45):
    compile_new_shapes(n)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]

"""Settings that the tests and the examples in the docs share."""

import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import icljax

# These have no examples, and import what `make test` does not install.
collect_ignore_glob = ["icljax/export/_torch*.py", "docs/site"]
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share a GPU
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # and cores, on which its threads would spin
# Nearly all of the tests' time goes to compiling tiny programs, and these flags halve it.
_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
if os.environ.get("JAX", "jax") == "jax":  # leave an accelerator's compiler as users have it
    _FLAGS += " --xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parent / ".pytest_cache")  # for the command
gc.set_threshold(100_000)  # tracing makes many objects that live long
jax.config.update("jax_include_full_tracebacks_in_locations", False)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".pytest_cache/jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def _examples(doctest_namespace, tmp_path, monkeypatch):
    doctest_namespace.update(icl=icljax, jax=jax, jnp=jnp)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Both types, with 64-bit mode on, so that a stray float64 in float32 code shows."""
    with jax.enable_x64(True):
        yield jnp.dtype(request.param)


def pytest_sessionfinish():
    jax.clear_caches()  # at exit this takes so long that xdist interrupts the worker
    gc.collect()

"""A bfloat16 training step on one accelerator, beside compiled PyTorch with fused attention."""

import os
from collections.abc import Iterator

import _measure
import _step
import jax

SMALL = bool(os.environ.get("ICLJAX_SMALL"))
SIZES = {
    "19M": _step.Size(512, 6, 8, 2048, tasks=64, context=512, queries=64, bfloat16=True),
    "151M": _step.Size(1024, 12, 16, 4096, tasks=16, context=1024, queries=64, bfloat16=True),
}
if SMALL:
    SIZES = {"tiny": _step.Size(16, 2, 2, 16, tasks=2, context=128, queries=8, bfloat16=True)}
# Dense bfloat16 operations a second, from NVIDIA's data sheets for the SXM cards.
PEAKS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100-SXM": 312e12}


def measure(size: _step.Size, peak: float) -> Iterator[dict]:
    """icljax alone, and then beside PyTorch, which may take minutes to compile."""
    ours = {"icljax": _step.ours(size, devices=jax.devices()[:1])}
    alone = _measure.race(ours, rounds=5)
    yield figures(size, peak, alone)
    if jax.default_backend() != "tpu":
        peer = _step.peer(size, compiled=not SMALL, trimmed=True)
        times = _measure.race(ours | {"torch": peer}, rounds=5)
        times["icljax"]["compile_s"] = alone["icljax"]["compile_s"]
        yield figures(size, peak, times)


def figures(size: _step.Size, peak: float, times: dict) -> dict:
    ms = times["icljax"]["ms"]
    return {
        "size": size._asdict(),
        "times": times,
        "speedup": {name: round(time["ms"] / ms, 2) for name, time in times.items()},
        "fraction_of_peak": round(1e3 * size.flops / ms / peak, 3),
    }


if __name__ == "__main__":
    product = _step.best_rate(256 if SMALL else 8192, bfloat16=True)
    kind = jax.devices()[0].device_kind
    stated = next((peak for name, peak in PEAKS.items() if name in kind), None)
    result: dict = {"stated_peak": stated, "best_product": round(product), "cases": {}}
    for name, size in SIZES.items():
        for found in measure(size, stated or product):  # reported at once, in case time runs out
            result["cases"][name] = found
            _measure.report("step", result)
